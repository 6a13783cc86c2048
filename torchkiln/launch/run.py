"""`docker run`, as the caller and with all that training needs.

The `docker` command does this part, not the SDK: it owns the terminal, the signals and the exit status.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from torchkiln.clients import daemon
from torchkiln.errors import InputError, MachineError
from torchkiln.launch import arguments
from torchkiln.matrix.run_settings import RunSettings

# Passed by name, so that no value shows in the process list.
_PASSED_ON = ("KILN_", "HF_ENDPOINT", "HF_TOKEN", "HF_HUB_OFFLINE", "WANDB_", "CUDA_VISIBLE_DEVICES")
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "KILN_STAGING": "kiln/staged"}
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-ctk", "nvidia-container-toolkit")


def docker_program() -> str:
    if program := shutil.which("docker"):
        return program
    raise MachineError("`run` needs the `docker` command, which is not on PATH.", "install Docker's client.")


def has_gpu() -> bool:
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/nvidia-smi"))


def options(settings: RunSettings) -> list[str]:
    """Everything between `docker run` and the image."""
    info = daemon.connect().info()
    found = ["--rm", "--pull=never", "--interactive"]
    found += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
    # Under rootless Docker, the container's root is the caller.
    rootless = "name=rootless" in (info.get("SecurityOptions") or [])
    if not rootless:
        found += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
    found += arguments.limits(settings)
    if settings.gpus and has_gpu():
        if "nvidia" not in info.get("Runtimes", {}) and not any(map(shutil.which, _TOOLKIT_PROGRAMS)):
            raise MachineError(
                "this machine has an NVIDIA GPU, but Docker cannot pass it into a container.",
                "install NVIDIA's container toolkit and restart Docker, or set run.gpus = 0 in the matrix.",
            )
        found += arguments.gpus(settings)
    found += [arguments.bind(Path.cwd(), arguments.WORKSPACE), *_caches(), *_mounts(settings)]
    names = [name for name in sorted(os.environ) if name.startswith(_PASSED_ON + arguments.BUCKET_VARIABLES)]
    return found + [f"--env={name}" for name in names if name not in _CACHES]


def metrics_options(command: Sequence[str]) -> list[str]:
    """The container's loopback is not the caller's, so the port is published on the address that was meant."""
    port, address = (_setting(name, command) for name in ("metrics-port", "metrics-address"))
    if not port or not port.isdecimal():
        return []
    if address:  # the container listens where it was told to
        return [f"--publish={port}:{port}"] if address in ("0.0.0.0", "::") else []
    return [f"--publish=127.0.0.1:{port}:{port}", "--env=KILN_METRICS_ADDRESS=0.0.0.0"]


def _setting(flag: str, command: Sequence[str]) -> str | None:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = [value for name, value in pairwise(words) if name == f"--{flag}"]
    return given[-1] if given else os.environ.get(f"KILN_{flag.replace('-', '_').upper()}")


def _caches() -> list[str]:
    found = []
    for variable, name in _CACHES.items():
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", name)
        folder = Path(os.environ.get(variable) or default).expanduser().resolve()
        # Made here, since Docker would make it as root.
        folder.mkdir(parents=True, exist_ok=True)
        found += [arguments.bind(folder, f"/cache/{name}"), f"--env={variable}=/cache/{name}"]
    return found


def _mounts(settings: RunSettings) -> list[str]:
    found = []
    for mount in settings.mounts:
        source = Path(mount.source).expanduser().resolve()
        if not source.exists():
            raise InputError(f"the matrix mounts {source}, which does not exist.", "create it, or mend run.mounts.")
        found.append(arguments.bind(source, mount.target, read_only=mount.read_only))
    return found


def replace_process(program: str, options: Sequence[str], image: str, command: Sequence[str]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(program, [program, "run", *options, image, *command])
