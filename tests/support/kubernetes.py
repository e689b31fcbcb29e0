"""A real kube-apiserver over a real etcd, on loopback. It has no nodes, so no pod runs."""

import contextlib
import json
import subprocess

from tests.support.processes import free_port, require, run, wait_for

TOKEN = "for-tests"


def _start(stack, log, *command):
    process = subprocess.Popen(command, stdout=log, stderr=log)
    stack.callback(process.wait)
    stack.callback(process.kill)


@contextlib.contextmanager
def api_server(folder):
    """Yields the environment in which kubectl and helm talk to it."""
    for program in ("etcd", "kube-apiserver", "kubectl", "openssl"):
        require(program)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, tokens = free_port(), folder / "key.pem", folder / "tokens.csv"
    assert run(["openssl", "genrsa", "-out", key, "2048"]).returncode == 0
    tokens.write_text(f"{TOKEN},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    (folder / "config").chmod(0o600)
    env = {"KUBECONFIG": folder / "config", "KUBECACHEDIR": folder / "cache"}

    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        _start(
            *(stack, log, "etcd", f"--data-dir={folder / 'etcd'}"),
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        )
        _start(
            *(stack, log, "kube-apiserver", f"--etcd-servers={clients}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=https://127.0.0.1", f"--token-auth-file={tokens}"),
            "--endpoint-reconciler-type=none",
            "--allow-privileged=true",  # as on GKE, whose values file needs it
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the accounts
        )
        wait_for(lambda: run(["kubectl", "get", "namespace", "default"], env).returncode == 0, 90)
        yield env
