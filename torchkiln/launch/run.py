"""`docker run`, as the calling user and with the options that training needs.

The `docker` or `podman` command does this part, not the SDK: it owns the terminal, the signals and the exit status.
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
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def client() -> list[str]:
    """The command that talks to the engine that the builder talks to."""
    address = daemon.address()
    if daemon.engine().store == "podman" and (program := shutil.which("podman")):
        return [program, f"--url={address}"]
    if program := shutil.which("docker"):
        return [program, *([f"--host={address}"] if daemon.is_found_by_socket() else [])]
    name = daemon.engine().name
    raise MachineError(f"`run` needs the `{name.lower()}` command, which is not on PATH.", f"install {name}'s client.")


def has_gpu() -> bool:
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/nvidia-smi"))


def options(settings: RunSettings) -> list[str]:
    """Everything between `docker run` and the image."""
    engine = daemon.engine()
    is_podman = engine.store == "podman"
    found = ["--rm", "--pull=never", "--interactive"]
    found += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
    if not engine.rootless:
        found += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
    found += [f"--security-opt={arguments.NO_SELINUX}"] if is_podman else []
    found += arguments.limits(settings)
    if settings.gpus and has_gpu():
        _require_toolkit(engine)
        found += arguments.gpus(settings, podman=is_podman)
    found += [arguments.bind(Path.cwd(), arguments.WORKSPACE), *_caches(), *_mounts(settings)]
    names = [name for name in sorted(os.environ) if name.startswith(_PASSED_ON + arguments.BUCKET_VARIABLES)]
    return found + [f"--env={name}" for name in names if name not in _CACHES]


def _require_toolkit(engine: daemon.Engine) -> None:
    if engine.store == "podman":
        files = (file for folder in _CDI_FOLDERS for file in Path(folder).glob("*.*"))
        if any(b"nvidia.com/gpu" in file.read_bytes() for file in files if os.access(file, os.R_OK)):
            return
        fix = "and run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
    elif "nvidia" in daemon.connect().info().get("Runtimes", {}) or any(map(shutil.which, _TOOLKIT_PROGRAMS)):
        return
    else:
        fix = "and restart Docker"
    raise MachineError(
        f"this machine has an NVIDIA GPU, but {engine.name} cannot pass it into a container.",
        f"install NVIDIA's container toolkit {fix}, or set run.gpus = 0 in the matrix.",
    )


def metrics_options(command: Sequence[str]) -> list[str]:
    """Publish --metrics-port on the requested host address, since the container has its own loopback."""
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
            raise InputError(f"the matrix mounts {source}, which does not exist.", "create it, or fix run.mounts.")
        found.append(arguments.bind(source, mount.target, read_only=mount.read_only))
    return found


def replace_process(client: Sequence[str], options: Sequence[str], image: str, command: Sequence[str]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(client[0], [*client, "run", *options, image, *command])
