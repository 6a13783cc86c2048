"""From a bare machine to the first step: `python -m benchmarks.remote start|pull|cuts`. Needs Docker and a network.

The machine is a container with the image's system layer and a real sshd, and no Python. For `pull` it is a second
engine, which `make test-release` installs.
"""

import argparse
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import uv

from tests.support.commands import CHECKOUT, call, docker
from tests.support.engines import containerd_store
from tests.support.registry import registry
from torchkiln.clients.registry import Crane
from torchkiln.clients.store import Store
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import LayerFile, LayerStack
from torchkiln.image.oci import BlobCache, Compression
from torchkiln.image.push import Pusher
from torchkiln.matrix.project import Project, host_platform

NAME = "torchkiln-benchmark-host"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
SETUP = f"""set -e
cp /mnt/ca.crt {CERTIFICATES}
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends openssh-server curl rsync
cp /mnt/ca.crt {CERTIFICATES}
mkdir -p /run/sshd && useradd -m -p '*' user
for home in /root /home/user; do mkdir -p $home/.ssh && cp /mnt/key.pub $home/.ssh/authorized_keys; done
"""
SCRIPT = """import torch, torchvision
model = torchvision.models.resnet18()
optimizer = torch.optim.AdamW(model.parameters())
model(torch.rand(8, 3, 32, 32)).sum().backward()
optimizer.step()
print("first step", flush=True)
"""


def link(mbit: int) -> str:
    return f"{mbit} Mbit/s" if mbit else "no limit"


def limit(device: str, mbit: int, inside: Sequence[str] = ()) -> None:
    call(*inside, *f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 2mb latency 200ms".split()).ok()


@dataclass
class Lab:
    folder: Path
    python_image: str

    def ssh(self, user: str = "root") -> list[str]:
        return ["ssh", "-F", str(self.folder / "config"), f"{user}@{NAME}"]

    def run(self, *command: str, user: str = "root") -> list[str]:
        return [sys.executable, str(CHECKOUT / "build.py"), "run", "--host", " ".join(self.ssh(user)), "--", *command]

    def project(self, name: str) -> Path:
        (folder := self.folder / name).mkdir()
        (folder / "train.py").write_text(SCRIPT)
        return folder

    @contextmanager
    def machine(self, *, mbit: int = 0, network: str = NAME) -> Iterator[None]:
        options = ["--network", network, "--volume=/root", "--volume=/home/user", "--cap-add=NET_ADMIN", "--init"]
        docker("run", "--detach", "--name", NAME, *options, "--entrypoint=sleep", NAME, "infinity").ok()
        try:
            if mbit:  # on the host's end of the container's own link
                index = docker("exec", NAME, "cat", "/sys/class/net/eth0/iflink").ok().out.strip()
                (device,) = (
                    each.parent.name
                    for each in Path("/sys/class/net").glob("*/ifindex")
                    if each.read_text().strip() == index
                )
                limit(device, mbit)
            yield
        finally:
            docker("rm", "--force", "--volumes", NAME)


@contextmanager
def laboratory() -> Iterator[Lab]:
    project = Project.load(CHECKOUT)
    builder = Builder(project, project.mirrors(), Store())
    builder.build(recipe := builder.recipe(project.matrix.cell()))
    images = {step.name: step.tag for step in recipe.final_step.build_order()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key").ok()
        shutil.copyfile(CERTIFICATES, folder / "ca.crt")
        settings = [f"ProxyCommand docker exec -i {NAME} /usr/sbin/sshd -i", f"IdentityFile {folder}/key"]
        settings += [f"UserKnownHostsFile {folder}/known", "StrictHostKeyChecking accept-new", "LogLevel ERROR"]
        (folder / "config").write_text("\n".join(settings))
        docker("network", "create", NAME).ok()
        try:
            options = ["--name", NAME, "--network", NAME, f"--volume={folder}:/mnt", "--entrypoint=sh"]
            docker("run", *options, images["system"], "-c", SETUP).ok()
            docker("commit", NAME, NAME).ok()
            docker("rm", NAME)
            yield Lab(folder, images["python"])
        finally:
            for words in (["rm", "--force", NAME], ["rmi", NAME], ["network", "rm", NAME]):
                docker(*words)


def seconds_to_first_step(*commands: list[str], cwd: Path) -> float:
    start, seconds = time.monotonic(), None
    for command in commands:
        with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            lines = []
            for line in process.stdout or ():
                lines.append(line)
                seconds = seconds or (time.monotonic() - start if "first step" in line else None)
        assert not process.returncode, "".join(lines)
    assert seconds
    return seconds


def start(lab: Lab, mbit: int) -> None:
    folder, ours = lab.project(f"start-{mbit}"), lab.run("train", "train.py")
    with lab.machine(mbit=mbit):
        first, again = (seconds_to_first_step(ours, cwd=folder) for _ in range(2))
        typed = seconds_to_first_step(
            [*lab.ssh(), ". torchkiln/envs/*/bin/activate && cd torchkiln/projects/*/start-* && train train.py"],
            cwd=folder,
        )
    with lab.machine(mbit=mbit):
        # The peer finds Python and uv in place.
        copy = f"docker run --rm --entrypoint tar {lab.python_image} -c /opt/conda | docker exec -i {NAME} tar -x -C /"
        call("sh", "-c", copy).ok()
        docker("cp", uv.find_uv_bin(), f"{NAME}:/usr/local/bin/uv").ok()
        lock = CHECKOUT / "lockfiles" / Project.load(CHECKOUT).matrix.cell().name / f"runtime-{host_platform()}.txt"
        install = f"uv venv -q -p /opt/conda/bin/python env && uv pip install -q -p env --system-certs -r {lock.name}"
        scp = ["scp", "-F", str(lab.folder / "config"), str(lock), "train.py", f"root@{NAME}:"]
        peer = seconds_to_first_step(scp, [*lab.ssh(), f"{install} && env/bin/python train.py"], cwd=folder)
    print(link(mbit))
    print(f"first: {first:.1f} s against {peer:.1f} s, {first / peer:.2f}×; again: {again:.1f} s against {typed:.1f} s")


def push_three_ways(folder: Path) -> dict[str, str]:
    """The digests in a registry that keeps its files in `folder`. The peer is the same files in one gzip layer."""
    project, digests = Project.load(CHECKOUT), {}
    builder = Builder(project, project.mirrors(), Store())
    image = LayerStack.starting_at(builder.build(builder.recipe(project.matrix.cell())).image_id, host_platform())
    crane = Crane(builder.tool("crane"))
    with registry(folder) as address, tempfile.TemporaryDirectory() as scratch:
        for kind in Compression:
            digests[kind.value] = Pusher(crane, BlobCache(builder.store, kind)).upload(image, f"{address}/kiln:{kind}")
        call(crane.program, "export", f"{address}/kiln:zstd", files := Path(scratch, "files.tar"), timeout=600).ok()
        flat = LayerStack(host_platform()).with_layer("all", LayerFile.of(files))
        digests["one layer"] = Pusher(crane, BlobCache(Store(Path(scratch)))).upload(flat, f"{address}/kiln:flat")
    return digests


def pull(limits: Sequence[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        digests = push_three_ways(Path(name))
        for mbit in limits:
            seconds = {}
            for kind, digest in digests.items():
                with containerd_store() as engine, registry(Path(name), inside=engine.inside) as address:
                    if mbit:
                        limit("lo", mbit, engine.inside)
                    os.sync()
                    begun = time.monotonic()
                    engine.pull(image := f"{address}/kiln@{digest}")
                    pulled = time.monotonic() - begun
                    command = ["docker", "run", "--rm", "--network=none", image, "/opt/conda/bin/python", "-c", SCRIPT]
                    call(*command, env=engine.env).ok()
                    seconds[kind] = time.monotonic() - begun
                    print(f"{kind}: {seconds[kind]:.1f} s, of which the pull took {pulled:.1f}", flush=True)
            ratios = (f"{kind} {seconds[kind] / seconds['one layer']:.2f}×" for kind in Compression)
            print(f"{link(mbit)}: {', '.join(ratios)}", flush=True)


def cut_connection() -> None:
    """Kills the `docker exec` that carries it."""
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [])[:4] == ["docker", "exec", "-i", NAME]:
            os.kill(process.pid, signal.SIGKILL)


def run_with_cuts(command: list[str], folder: Path, left: dict[str, int], rng: random.Random) -> None:
    """Until it succeeds. Each cut comes soon after a line that marks its phase."""
    while True:
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                if "done" not in line and (
                    phase := next((it for it in left if line.startswith(it) and left[it]), None)
                ):
                    left[phase] -= 1
                    time.sleep(rng.random() * (0.02 if "result" in phase else 0.3))
                    cut_connection()
        if not process.returncode:
            return
        assert "the same command again" in line, line


def cuts(lab: Lab) -> None:
    rng, digests = random.Random(0), set()
    phases = ["upload:", "upload what", "install Python", "install the", "download 1", "step ", "download the result"]
    for user, network in (("user", NAME), ("root", "none")):
        command = lab.run("train", "--deterministic", "--epochs=60", "--threads=1", "--out=runs/a", user=user)
        with lab.machine(network=network):
            for count in (3, 0):
                folder, left = lab.project(f"{user}-{count}"), dict.fromkeys(phases, count)
                (folder / "ballast").write_bytes(os.urandom(200_000_000))
                run_with_cuts(command, folder, left, rng)
                digests.add(hashlib.sha256((folder / "runs/a/model.safetensors").read_bytes()).hexdigest())
                made = {phase.strip(): count - rest for phase, rest in left.items() if rest < count}
                print(f"{user}, network {network}: {sum(made.values())} cuts {made}", flush=True)
    print("the weights are", "the same" if len(digests) == 1 else "DIFFERENT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["start", "pull", "cuts"])
    parser.add_argument("--mbit", type=int, nargs="+", default=[0], help="limits of the link; 0 is none")
    arguments = parser.parse_args()
    if arguments.part == "pull":
        pull(arguments.mbit)
        return
    with laboratory() as lab:
        if arguments.part == "cuts":
            cuts(lab)
        else:
            for mbit in arguments.mbit:
                start(lab, mbit)


if __name__ == "__main__":
    main()
