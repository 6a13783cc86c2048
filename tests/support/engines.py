"""More container engines, each with its own folders, mounts and network, so that the machine's daemon never sees it.

`python -m tests.support.engines FOLDER` unpacks Debian forky's Docker there. Podman comes from conda-forge.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
import requests

from tests.support.commands import CHECKOUT, call
from torchkiln.clients import apt
from torchkiln.lock.locker import archive_url
from torchkiln.matrix.project import Project, host_platform

CONDA, MOBY = CHECKOUT / ".venv/conda", CHECKOUT / ".venv/moby"
_PACKAGES = ("docker.io", "containerd")
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Engine:
    env: dict
    """Points `torchkiln` and `docker` at it."""
    inside: list
    """Starts a command in its network."""
    program: str
    certificates: Path
    """What it sees as /etc/docker/certs.d."""

    def pull(self, reference):
        """From a registry on its loopback, which Docker takes without TLS and Podman only when told."""
        options = ["--tls-verify=false"] if self.program == "podman" else []
        call(self.program, "pull", *options, reference, env=self.env).ok()


@contextmanager
def containerd_store():
    def start(folder):
        settings = {"data-root": f"{folder}/data", "exec-root": f"{folder}/exec", "pidfile": f"{folder}/pid"}
        settings |= {"bridge": "none", "iptables": False, "ip6tables": False, "hosts": [f"unix://{folder}/socket"]}
        (folder / "daemon.json").write_text(json.dumps(settings | {"features": {"containerd-snapshotter": True}}))
        command = ["dockerd", f"--config-file={folder}/daemon.json"]
        return command, {"PATH": f"{MOBY}/usr/sbin:{MOBY}/usr/bin:{_SYSTEM_PATH}"}

    with _engine(start) as engine:
        yield engine


@contextmanager
def podman():
    def start(folder):
        files = {
            "containers.conf": f'[containers]\ndefault_ulimits = []\nnetns = "none"\n[engine]\n'
            f'cgroup_manager = "cgroupfs"\nevents_logger = "file"\ntmp_dir = "{folder}/run"\nlock_type = "file"\n'
            f'image_copy_tmp_dir = "{folder}"\nruntime = "runc"\nconmon_path = ["{CONDA}/bin/conmon"]\n'
            f'helper_binaries_dir = ["{CONDA}/lib/podman", "{CONDA}/libexec/podman", "{CONDA}/bin"]\n'
            f'[network]\nnetwork_config_dir = "{folder}/networks"\n',
            "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "{folder}/state"\n',
            ".config/containers/policy.json": json.dumps({"default": [{"type": "insecureAcceptAnything"}]}),
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        env = {
            "HOME": str(folder),
            "PATH": f"{CONDA}/bin:{_SYSTEM_PATH}",
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        }
        return ["podman", "system", "service", "--time=0", f"unix://{folder}/socket"], env

    with _engine(start) as engine:
        yield engine


@contextmanager
def _engine(start):
    # A socket's path is short, so not under pytest's folder.
    with tempfile.TemporaryDirectory(prefix="engine") as name, Path(name, "log").open("w") as log:
        command, env = start(Path(name))
        private = "ip link set lo up && mount -t tmpfs none /run && mount -t tmpfs none /var/lib"
        # An overlay, so that the machine's /etc gets no folder to mount on.
        certificates = Path(name, "etc/docker/certs.d")
        certificates.mkdir(parents=True)
        private += f" && mount -t overlay -o lowerdir={name}/etc:/etc none /etc"
        private += f" && mount --bind {certificates} /etc/docker/certs.d"
        process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", f"{private} && exec {shlex.join(command)}"],
            env=env,
            stdout=log,
            stderr=log,
        )
        try:
            address = f"unix://{name}/socket"
            _wait_for(address, process, Path(log.name))
            program = command[0].removesuffix("d")
            client = {"DOCKER_HOST": address, "CONTAINER_HOST": address, "PATH": f"{os.environ['PATH']}:{CONDA}/bin"}
            yield Engine(client, ["nsenter", f"--target={process.pid}", "--net"], program, certificates)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def _wait_for(address, process, log):
    for _ in range(600):
        assert process.poll() is None, log.read_text()
        try:
            return docker.APIClient(address, version="auto").info()
        except (docker.errors.DockerException, requests.RequestException):
            time.sleep(0.1)
    raise TimeoutError(log.read_text())


def _unpack_moby(to):
    named = Project.find().mirrors([os.environ.get("TORCHKILN_MIRROR", "")]).addresses("apt")[0]
    address = archive_url("apt", named, None)
    with tempfile.TemporaryDirectory() as name:
        resolver = apt.Resolver(
            Path(name),
            addresses={"apt": address},
            suite="forky",
            platform=host_platform(),
            keys_from=apt.debian_distribution(),
        )
        packages = [package for package in resolver.resolve(_PACKAGES) if package.name in _PACKAGES]
        apt.download(address, packages, Path(name))
        for package in packages:
            call("dpkg", "-x", Path(name, package.sha256), to).ok()


if __name__ == "__main__":
    _unpack_moby(Path(sys.argv[1]))
