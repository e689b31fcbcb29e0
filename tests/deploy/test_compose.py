"""The compose file as Compose reads it, and the files that it mounts.

Outside this suite, both profiles have run on Compose 5.5 and podman. That was without Grafana,
Alertmanager, the GPU request, `host-gateway` and the volume for records.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from perfd.cli import _build_parser
from tests.support.processes import ROOT, require, run


def services(*flags):
    require("docker-compose")
    file = ROOT / "deploy/compose.yaml"
    result = run(["docker-compose", "-f", file, *flags, "config", "--format=json"])
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    binds = (volume for volume in service["volumes"] if volume["type"] == "bind")
    return {volume["target"]: Path(volume["source"]) for volume in binds}


def test_only_the_default_profile_asks_for_a_gpu():
    assert set(services()) == {"perfd", "prometheus", "alertmanager", "grafana"}
    simulated = services("--profile=simulate")
    assert set(simulated) == {
        *("simulator", "simulator-history", "simulator-prometheus", "simulator-grafana"),
        "alertmanager",
    }
    assert "nvidia" not in json.dumps(simulated)
    for name in ("simulator", "simulator-history"):
        assert _build_parser().parse_args(simulated[name]["command"]).nodes == 4  # one per target


def test_the_daemon_has_a_memory_limit():
    assert services()["perfd"]["environment"]["PERFD_MAX_MEMORY"] == "512Mi"


def test_the_daemon_keeps_its_records_in_a_volume_that_its_user_owns():
    daemon = services()["perfd"]
    (volume,) = daemon["volumes"]
    assert (volume["type"], volume["target"]) == ("volume", daemon["environment"]["PERFD_RECORDS"])
    assert f"-o 65534 -g 65534 {volume['target']}\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("profile", "name", "targets"),
    [("gpu", "prometheus", 1), ("simulate", "simulator-prometheus", 4)],
)
def test_prometheus_finds_its_rules_and_targets(profile, name, targets, tmp_path):
    require("promtool")
    for target, source in mounts(services(f"--profile={profile}")[name]).items():
        copy = shutil.copytree if source.is_dir() else shutil.copy
        copy(source, tmp_path / Path(target).relative_to("/etc/perfd"))
    result = run(["promtool", "check", "config", tmp_path / "prometheus.yaml"])
    assert (result.returncode, "1 rule files found" in result.stdout) == (0, True), result.stderr
    assert "WARNING" not in result.stdout
    (listed,) = (tmp_path / "targets").iterdir()
    assert len(yaml.safe_load(listed.read_text())) == targets


def test_prometheus_sends_its_alerts_to_an_alertmanager_with_the_bundled_configuration():
    require("amtool")
    alertmanager = services()["alertmanager"]
    ((target, source),) = mounts(alertmanager).items()
    assert f"--config.file={target}" in alertmanager["command"]
    assert source == ROOT / "grafana/alertmanager/perfd.yaml"
    assert run(["amtool", "check-config", source]).returncode == 0
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yaml").read_text())
    (static,) = config["alerting"]["alertmanagers"][0]["static_configs"]
    assert static["targets"] == [f"alertmanager:{alertmanager['ports'][0]['target']}"]


@pytest.mark.parametrize(
    ("profile", "name", "folder"),
    [("gpu", "grafana", "dashboards-with-rules"), ("simulate", "simulator-grafana", "dashboards")],
)
def test_grafanas_provisioning_points_at_what_is_mounted(profile, name, folder):
    grafana = services(f"--profile={profile}")[name]
    assert mounts(grafana)["/etc/perfd/dashboards"] == ROOT / "grafana" / folder
    mounted, environment = mounts(grafana), grafana["environment"]

    def provisioned(kind):
        return yaml.safe_load(
            (mounted[f"/etc/grafana/provisioning/{kind}"] / "perfd.yaml").read_text()
        )

    (provider,) = provisioned("dashboards")["providers"]
    home = Path(environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (
        mounted[provider["options"]["path"]] / home.relative_to(provider["options"]["path"])
    ).is_file()
    (source,) = provisioned("datasources")["datasources"]
    assert environment[source["url"].removeprefix("$")] == "http://prometheus:9090"
