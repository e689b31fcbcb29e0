"""The Helm chart and the example pods, against a real API server.

The definitions of PodMonitor and PrometheusRule are stand-ins. Outside this suite, the chart's two
objects pass the schemas of @kubernetes-models/prometheus-operator 6. That check was without the
fields for TLS and the read token.
"""

import base64
import json
import re
import shutil

import pytest
import yaml

import perfd
from perfd.cli import _build_parser
from perfd.devices.peaks import load_peaks_file, name_key
from perfd.server.settings import read_settings
from tests.support.kubernetes import api_server
from tests.support.processes import ROOT, contents, require, run
from tests.support.prometheus import RULES

CHART = ROOT / "deploy/helm/perfd"
IMAGE = "--set=image.repository=example.org/perfd"
RELEASED = ROOT / "tests/compatibility"
ODD_DEVICE = 'Future "X1" <模型>'
EVERYTHING = {
    "port": 9000,
    "hostNetwork": True,
    "listenHost": "[::]",
    "token": {"namespaces": ["training", "default"]},
    "readToken": {"enabled": True},
    "tls": {"existingSecret": "certificate", "serverName": "perfd.example.org"},
    "restartOnNvmlLoss": True,
    "args": ["--stall-after=60"],
    "peaks": {ODD_DEVICE: {"bf16": 1200, "fp8": 2400.5}},
    "runtimeClassName": "nvidia",
    "nodeSelector": {"nvidia.com/gpu.present": True},
    "imagePullSecrets": [{"name": "pull"}],
    "podAnnotations": {"prometheus.io/scrape": True},
    "env": [{"name": "LD_LIBRARY_PATH", "value": "/driver"}],
    "volumes": [{"name": "driver", "hostPath": {"path": "/driver"}}],
    "volumeMounts": [{"name": "driver", "mountPath": "/driver"}],
    **{
        part: {"enabled": True, "labels": {"release": "monitoring"}}
        for part in ("podMonitor", "prometheusRule", "rulesConfigMap", "dashboards")
    },
}


def succeed(*command, env=None, **options):
    require(command[0])
    result = run(command, env, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def operator_resource(kind):
    """A stand-in for the Prometheus Operator's definition, which takes any fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as env:

        def command(*words, **options):
            return succeed(*words, env=env, **options)

        resources = yaml.safe_dump_all(map(operator_resource, ("PodMonitor", "PrometheusRule")))
        command("kubectl", "apply", "-f", "-", input=resources)
        command("kubectl", "wait", "--for=condition=established", "crd", "--all")
        command("kubectl", "create", "namespace", "training")
        command.get = lambda *what: json.loads(command("kubectl", "get", *what, "-o", "json"))
        command.env = env
        yield command


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    path = tmp_path_factory.mktemp("values") / "values.yaml"
    path.write_text(yaml.safe_dump(EVERYTHING))
    return f"--values={path}"


@pytest.fixture
def copy(tmp_path):
    """A copy of the chart, as `cp -r` makes it."""
    return shutil.copytree(CHART, tmp_path / "elsewhere", symlinks=True)


def render(*flags, chart=CHART):
    return succeed("helm", "template", "perfd", chart, IMAGE, "--namespace=default", *flags)


def by_name(manifests):
    documents = filter(None, yaml.safe_load_all(manifests))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def pod_of(manifests):
    """The DaemonSet's pod, and its one container."""
    pod = manifests["DaemonSet", "perfd"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    return pod, container


def dashboards_in(manifests):
    configs = (each for (_, name), each in manifests.items() if "-dashboard-" in name)
    return {name: json.loads(text) for each in configs for name, text in each["data"].items()}


def accept(cluster, manifests):
    flags = ("--dry-run=server", "--validate=strict", "-f", "-")
    return run(["kubectl", "apply", *flags], cluster.env, input=manifests)


def test_the_chart_is_clean_and_of_this_version(everything):
    for flags in ([], [everything]):
        succeed("helm", "lint", "--strict", CHART, IMAGE, *flags)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == perfd.__version__


def test_the_example_pods_name_the_image_of_this_version():
    pods = "".join(path.read_text() for path in (ROOT / "deploy/kubernetes").iterdir())
    assert set(re.findall(r"image: \S+/perfd:(\S+)", pods)) == {perfd.__version__}


def test_the_api_server_accepts_every_manifest_and_not_a_wrong_one(cluster, everything):
    pods = [path.read_text() for path in (ROOT / "deploy/kubernetes").iterdir()]
    for manifests in (render(), render(everything), render("--set=token.existingSecret=x"), *pods):
        result = accept(cluster, manifests)
        assert result.returncode == 0, result.stderr
    assert "hostPrt" in accept(cluster, render().replace("hostPort", "hostPrt")).stderr


def test_the_token_is_random_shared_and_kept_over_an_upgrade(cluster, everything):
    def tokens():
        secrets = (cluster.get("secret", "perfd-token", "-n", n) for n in ("default", "training"))
        return {base64.b64decode(secret["data"]["token"]).decode() for secret in secrets}

    cluster("helm", "install", "perfd", CHART, IMAGE, everything)
    (token,) = tokens()
    assert re.fullmatch(r"\w{32}", token)
    read_token = cluster.get("secret", "perfd-read-token")["data"]["token"]
    assert re.fullmatch(rf"(?!{token})\w{{32}}", base64.b64decode(read_token).decode())
    cluster("helm", "upgrade", "perfd", CHART, IMAGE, everything, "--set=image.tag=next")
    assert tokens() == {token}
    assert cluster.get("secret", "perfd-read-token")["data"]["token"] == read_token
    cluster("helm", "uninstall", "perfd")


def test_the_daemon_takes_the_charts_arguments_and_peaks(everything, tmp_path):
    manifests = by_name(render(everything))
    (container,) = manifests["DaemonSet", "perfd"]["spec"]["template"]["spec"]["containers"]
    arguments = _build_parser().parse_args(container["args"])
    assert (arguments.listen, arguments.stall_after) == ("[::]:9000", "60")
    path = tmp_path / "peaks.toml"
    path.write_text(manifests["ConfigMap", "perfd-peaks"]["data"][path.name])
    assert load_peaks_file(path)[name_key(ODD_DEVICE)].tflops == {"bf16": 1200, "fp8": 2400.5}


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ([], 256 * 2**20),
        (["--set=resources.limits.memory=2Gi"], 2 * 2**30),
        (["--set-json=resources.limits.memory=500000000"], 500_000_000),
        (["--set=resources.limits=null"], None),
        (["--set=resources=null"], None),
    ],
)
def test_the_daemon_is_told_the_charts_memory_limit(flags, size):
    daemon_set = by_name(render(*flags))["DaemonSet", "perfd"]
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    assert read_settings({}, variables).max_memory == size


def test_the_charts_files_are_plain_copies_of_the_generated_ones():
    assert [path for path in CHART.rglob("*") if path.is_symlink()] == []
    generated = contents(ROOT / "grafana")
    unused = ("alertmanager", "provisioning")
    expected = {path: data for path, data in generated.items() if path.parts[0] not in unused}
    copies = contents(CHART / "grafana")
    stale = [path for path in expected | copies if expected.get(path) != copies.get(path)]
    assert stale == [], "run `make chart-files`"


def test_the_rules_and_dashboards_arrive_unchanged_from_a_copy_of_the_chart(everything, copy):
    manifests, rules = by_name(render(everything, chart=copy)), yaml.safe_load(RULES.read_text())
    assert manifests["PrometheusRule", "perfd"]["spec"] == rules
    assert yaml.safe_load(manifests["ConfigMap", "perfd-rules"]["data"]["perfd.yaml"]) == rules
    boards = (ROOT / "grafana/dashboards-with-rules").glob("*.json")
    assert dashboards_in(manifests) == {path.name: json.loads(path.read_text()) for path in boards}
    config = manifests["ConfigMap", "perfd-dashboard-fleet"]
    assert config["metadata"]["labels"]["grafana_dashboard"] == "1"


@pytest.mark.parametrize(
    ("setting", "folder"),
    [
        ("podMonitor.enabled=true", "dashboards"),
        ("prometheusRule.enabled=true", "dashboards-with-rules"),
        ("rulesConfigMap.enabled=true", "dashboards-with-rules"),
        ("dashboards.useRules=true", "dashboards-with-rules"),
        ("dashboards.useRules=false,rulesConfigMap.enabled=true", "dashboards"),
    ],
)
def test_the_dashboards_use_the_rules_if_the_chart_installs_those(copy, setting, folder):
    for path in copy.glob("grafana/*/*.json"):
        path.write_text(json.dumps(path.parent.name))
    manifests = by_name(render(f"--set=dashboards.enabled=true,{setting}", chart=copy))
    assert set(dashboards_in(manifests).values()) == {folder}


@pytest.mark.parametrize(
    ("part", "damaged", "is_emptied", "named"),
    [
        ("prometheusRule", "*/*", False, "grafana/rules/perfd.yaml"),
        ("rulesConfigMap", "rules/*", True, "grafana/rules/perfd.yaml"),
        ("dashboards", "*/*", False, "grafana/dashboards/*.json"),
        ("dashboards", "dashboards/perfd-run.json", False, "grafana/dashboards/perfd-run.json"),
        ("dashboards", "dashboards/perfd-run.json", True, "grafana/dashboards/perfd-run.json"),
    ],
)
def test_a_missing_or_empty_file_fails_if_it_is_asked_for(copy, part, damaged, is_emptied, named):
    for path in (copy / "grafana").glob(damaged):
        path.write_text("\n") if is_emptied else path.unlink()
    require("helm")
    result = run(["helm", "template", copy, IMAGE, f"--set={part}.enabled=true"])
    assert (result.returncode, f"{named} is missing or empty" in result.stderr) == (1, True)
    assert "DaemonSet" in render(chart=copy)


def test_the_alerts_links_point_to_the_given_grafana(copy):
    (copy / "grafana/rules/perfd.yaml").write_text("links: [http://localhost:3000/d/perfd-run]")
    both = "--set=prometheusRule.enabled=true,rulesConfigMap.enabled=true"
    manifests = by_name(render(both, "--set=grafanaUrl=https://example.org:8/g/", chart=copy))
    rules = yaml.safe_load(manifests["ConfigMap", "perfd-rules"]["data"]["perfd.yaml"])
    assert rules == manifests["PrometheusRule", "perfd"]["spec"]
    assert rules == {"links": ["https://example.org:8/g/d/perfd-run"]}


def test_the_defaults_render_as_released_also_when_an_upgrade_reuses_old_values(cluster, copy):
    frozen = (RELEASED / "daemonset-12d2d85.yaml").read_text()
    released = by_name(frozen.replace("/perfd:0.1.0", f"/perfd:{perfd.__version__}"))
    assert pod_of(by_name(render())) == pod_of(released)
    shutil.copy(RELEASED / "chart-values-12d2d85.yaml", copy / "values.yaml")
    parts = ("podMonitor", "prometheusRule", "rulesConfigMap", "dashboards")
    cluster("helm", "install", "perfd", copy, IMAGE, *(f"--set={p}.enabled=true" for p in parts))
    cluster("helm", "upgrade", "perfd", CHART, "--reuse-values")
    assert pod_of(by_name(cluster("helm", "get", "manifest", "perfd"))) == pod_of(released)
    cluster("helm", "uninstall", "perfd")


@pytest.fixture
def platform(cluster):
    """Renders a values file, and returns its pod once the API server has accepted it."""

    def pod_for(name):
        manifests = render(f"--values={CHART}/values-{name}.yaml")
        result = accept(cluster, manifests)
        assert result.returncode == 0, result.stderr
        pod, container = pod_of(by_name(manifests))
        assert "nvidia.com/gpu" not in container["resources"]["limits"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        return pod, container

    return pod_for


@pytest.mark.parametrize("name", ["gpu-operator", "gpu-operator-nri"])
def test_the_gpu_operator_can_pause_the_pod_and_gives_it_the_gpus(platform, name):
    pod, container = platform(name)
    assert pod["spec"]["nodeSelector"]["nvidia.com/gpu.deploy.client"] == "true"
    device = pod["metadata"]["annotations"].get(f"nvidia.cdi.k8s.io/container.{container['name']}")
    expected = (None, "management.nvidia.com/gpu=all") if "nri" in name else ("nvidia", None)
    assert (pod["spec"].get("runtimeClassName"), device) == expected
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_on_gke_the_pod_is_privileged_and_finds_the_drivers_library(platform):
    pod, container = platform("gke")
    hosts = {each["name"]: each["hostPath"]["path"] for each in pod["spec"]["volumes"]}
    mounts = {hosts[each["name"]]: each["mountPath"] for each in container["volumeMounts"]}
    libraries = mounts["/home/kubernetes/bin/nvidia"] + "/lib64"
    assert {"name": "LD_LIBRARY_PATH", "value": libraries} in container["env"]
    assert (container["securityContext"]["privileged"], "/dev/nvidiactl" in mounts) == (True, True)
    assert "cloud.google.com/gke-accelerator" in str(pod["spec"]["affinity"])


def test_on_bottlerocket_the_pod_has_sys_admin_and_is_not_privileged(platform):
    context = platform("bottlerocket")[1]["securityContext"]
    assert context["capabilities"] == {"drop": ["ALL"], "add": ["SYS_ADMIN"]}
    assert "privileged" not in context


def test_the_probes_and_the_pod_monitor_follow_tls_and_the_read_token(everything):
    manifests = by_name(render(everything, "--set=dashboards.enabled=false"))
    pod, container = pod_of(manifests)
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("readiness", "liveness")]
    assert [(p["scheme"], p["path"]) for p in probes] == [
        ("HTTPS", "/healthz"),
        ("HTTPS", "/livez"),
    ]
    (volume,) = (each for each in pod["spec"]["volumes"] if "secret" in each)
    (folder,) = (m["mountPath"] for m in container["volumeMounts"] if m["name"] == volume["name"])
    arguments = _build_parser().parse_args(container["args"])
    assert (arguments.tls_cert, arguments.tls_key) == (f"{folder}/tls.crt", f"{folder}/tls.key")
    assert volume["secret"] == {"secretName": "certificate"}

    (endpoint,) = manifests["PodMonitor", "perfd"]["spec"]["podMetricsEndpoints"]
    authority = {"secret": {"name": "certificate", "key": "ca.crt"}}
    assert endpoint["scheme"] == "https"
    assert endpoint["tlsConfig"] == {"ca": authority, "serverName": "perfd.example.org"}
    (token,) = (each for each in container["env"] if each["name"] == "PERFD_READ_TOKEN")
    secret = token["valueFrom"]["secretKeyRef"]
    assert endpoint["authorization"]["credentials"] == secret
    assert secret["key"] in manifests["Secret", secret["name"]]["data"]


def test_your_own_read_secret_tls_config_and_security_contexts_are_used():
    values = (
        "podMonitor.enabled=true,podMonitor.tlsConfig.insecureSkipVerify=true,tls.existingSecret=c",
        "readToken.enabled=true,readToken.existingSecret=mine",
        "podSecurityContext.seccompProfile=null,securityContext.runAsUser=7",
    )
    manifests = by_name(render(*(f"--set={each}" for each in values)))
    (endpoint,) = manifests["PodMonitor", "perfd"]["spec"]["podMetricsEndpoints"]
    assert endpoint["tlsConfig"] == {"insecureSkipVerify": True}
    assert endpoint["authorization"]["credentials"]["name"] == "mine"
    assert ("Secret", "perfd-read-token") not in manifests
    pod, container = pod_of(manifests)
    assert pod["spec"]["securityContext"] == {"runAsNonRoot": True}
    assert container["securityContext"].keys() >= {"runAsUser", "readOnlyRootFilesystem"}


def test_the_example_trainer_finds_the_default_chart():
    manifests = by_name(render())
    (daemon,) = manifests["DaemonSet", "perfd"]["spec"]["template"]["spec"]["containers"]
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/trainer.yaml").read_text())
    env = {each["name"]: each for each in pod["spec"]["containers"][0]["env"]}
    assert env["HOST_IP"]["valueFrom"]["fieldRef"]["fieldPath"] == "status.hostIP"
    assert env["PERFD_URL"]["value"] == f"http://$(HOST_IP):{daemon['ports'][0]['hostPort']}"
    secret = env["PERFD_TOKEN"]["valueFrom"]["secretKeyRef"]
    assert secret["key"] in manifests["Secret", secret["name"]]["data"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("image.repository=", "set image.repository"),
        ("image.tag=20250101", "tag"),
        ("podMonitr.enabled=true", "podMonitr"),
        ("peaks.X1.bf61=5", "bf61"),
        ("token.existingSecret=x,token.value=y", "cannot be used together"),
        ("readToken.value=x", "need readToken.enabled"),
        ("readToken.enabled=true,readToken.value=x,token.value=x", "must differ"),
        ("readToken.enabled=true,readToken.existingSecret=x,token.existingSecret=x", "must differ"),
        ("tls.existingSecret=x,podMonitor.enabled=true", "set tls.serverName"),
        ("tls.serverName=x", "needs tls.existingSecret"),
        ("grafanaUrl=grafana.example.org", "grafanaUrl"),
        ("grafanaUrl=https://example.org/?a='b'", "grafanaUrl"),
    ],
)
def test_a_wrong_value_is_named(setting, cause):
    require("helm")
    result = run(["helm", "template", CHART, IMAGE, f"--set={setting}"])
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
