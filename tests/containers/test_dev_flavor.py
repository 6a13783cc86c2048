"""The real dev image, as root and as a nameless user on a read-only root."""

import time
from contextlib import contextmanager

import pytest
import requests

from tests.support.commands import call, docker, torchkiln

pytestmark = pytest.mark.release

NAMELESS = ["--user=12345", "--read-only"]
either_user = pytest.mark.parametrize("options", [[], NAMELESS], ids=["root", "nameless, read-only"])


@pytest.fixture(scope="module")
def dev(image):
    return torchkiln("build", "--flavor", "dev", "--json").json()[0]["tag"]


@contextmanager
def serving(dev, options, port, command, ready):
    """Yields the container and its port on loopback, once its log has the words `ready`."""
    container = docker("run", "--detach", f"--publish=127.0.0.1::{port}", *options, dev, *command).ok().out.strip()
    try:
        for _ in range(240):
            if ready in (log := docker("logs", container).err):
                break
            assert docker("inspect", "--format={{.State.Running}}", container).out.strip() == "true", log
            time.sleep(0.5)
        yield container, docker("port", container, str(port)).ok().out.strip().rpartition(":")[2]
    finally:
        docker("rm", "--force", container)


def test_the_tools_are_there_and_no_host_key_is(dev):
    script = """
        git --version; tmux -V; sudo -n true; mamba list | grep -q ' python '
        python -c 'import cv2, matplotlib.pyplot as plot; plot.savefig("a.png"); assert cv2.imread("a.png").any()'
        bash -lc 'command -v train'; bash -ic 'complete -p -D'
        zsh -ic '(( $+functions[compdef] && $+functions[_zsh_highlight] ))'
        [ -z "$(find /etc/ssh -name 'ssh_host_*')" ]"""
    assert "/opt/conda/bin/train" in docker("run", "--rm", "--network=none", dev, "sh", "-ec", script).ok().out


def test_nvcc_builds_a_torch_extension_with_no_gpu(dev):
    assert torchkiln("verify", "--flavor", "dev", "--check=nvcc", "--json").json()["checks"][0]["result"] == "ok"


@either_user
def test_sshd_takes_keys_only_and_gives_the_environment_of_docker_exec(dev, options, tmp_path):
    call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key").ok()
    variables = [f"--env=SSH_AUTHORIZED_KEYS={(tmp_path / 'key.pub').read_text().strip()}", "--env=ODD=a 'b' $c\nd"]
    with serving(dev, [*options, *variables], 22, ["start-sshd"], "listening") as (container, port):
        ssh = ["ssh", "-F/dev/null", f"-p{port}", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
        ssh += ["-oBatchMode=yes", "-oIdentitiesOnly=yes", f"{'user' if options else 'root'}@127.0.0.1"]
        assert "Permission denied (publickey)" in call(*ssh, "true").err
        ssh.insert(1, f"-i{tmp_path / 'key'}")
        expected = {pair for pair in docker("exec", container, "env", "-0").ok().out.split("\0") if pair != "HOME=/"}
        assert expected <= set(call(*ssh, "env -0").ok().out.split("\0"))
        path = next(pair for pair in expected if pair.startswith("PATH="))
        assert f"[{path}]" in call(*ssh[:-1], "-tt", ssh[-1], stdin='echo "[PATH=$PATH]"; exit\n').ok().out


@either_user
def test_jupyter_wants_its_token_and_runs_a_kernel(dev, options):
    # An empty token would switch authentication off.
    with serving(dev, [*options, "--env=JUPYTER_TOKEN="], 8888, ["jupyter", "lab"], "is running at") as (
        container,
        port,
    ):
        kernels = f"http://127.0.0.1:{port}/api/kernels"
        assert requests.post(kernels, timeout=60).status_code == 403
        token = docker("logs", container).err.split("token=")[1].split()[0]
        assert requests.post(kernels, params={"token": token}, timeout=60).json()["name"] == "python3"
