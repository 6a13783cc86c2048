"""Kubernetes' API server, etcd and Job controller, in a network of their own. No kubelet runs, so no pod starts."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.faults.runs import wait_until
from tests.platforms.hosts import TOOLS
from tests.support.commands import CHECKOUT, call


@contextmanager
def control_plane(folder):
    """Yields a function that runs a shell script with `kubectl` and `torchkiln`."""
    token, key = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    call("openssl", "genrsa", "-out", key, "2048").ok()
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
    config["clusters"] = [{"name": "test", "cluster": cluster}]
    config["users"] = [{"name": "test", "user": {"token": token}}]
    config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
    (folder / "config").write_text(json.dumps(config))
    path = [CHECKOUT / ".venv/conda/bin", Path(sys.executable).parent, os.environ["PATH"]]
    env = {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder), "PATH": ":".join(map(str, path))}

    with ExitStack() as held, (folder / "log").open("w") as log:
        servers = []

        def start(*command):
            servers.append(subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log))
            held.callback(servers[-1].wait)
            held.callback(servers[-1].kill)

        def wait_for(condition, what):
            wait_until(lambda: condition() or any(server.poll() for server in servers), what, every=0.2)
            assert not any(server.poll() for server in servers), (folder / "log").read_text()

        def shell(script, **options):
            return call(*inside, "bash", "-euo", "pipefail", "-c", script, env=env, **{"cwd": folder} | options)

        start("unshare", "--net", "sh", "-c", f"ip link set lo up && exec {TOOLS}/bin/etcd --data-dir=etcd")
        inside = ["nsenter", f"--target={servers[0].pid}", "--net"]
        wait_for((folder / "etcd").exists, "etcd")
        start(
            *inside,
            TOOLS / "bin/kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--cert-dir={folder}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_for(lambda: (folder / "apiserver.crt").exists() and not shell("kubectl get --raw /readyz").status, "it")
        controllers = "--controllers=job,serviceaccount,garbagecollector"
        options = "--kubeconfig=config", "--leader-elect=false", "--secure-port=0"
        start(*inside, TOOLS / "bin/kube-controller-manager", controllers, *options)
        wait_for(lambda: not shell("kubectl get serviceaccount default").status, "the controllers")
        yield shell
