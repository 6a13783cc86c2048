"""Starting a container with the matrix's run settings: here with `docker run`, or elsewhere from a job spec.

The `docker` or `podman` command starts it, not the SDK: it owns the terminal, the signals and the exit status.
"""

import csv
import io
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import yaml

from torchkiln.clients import daemon
from torchkiln.clients.daemon import Engine
from torchkiln.errors import InputError, MachineError
from torchkiln.files import read_text
from torchkiln.matrix.model import Mount, RunSettings

Launcher = Literal["docker", "podman", "compose", "kubernetes", "slurm", "scnet"]
WORKSPACE = "/workspace"
IMAGE_VARIABLE = "TORCHKILN_IMAGE"
"""Tells a run the name of its image, which the image cannot know."""
BUCKET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED"),
)
"""Object storage variables to pass on. Those that name a file are omitted: the container lacks the file."""
NO_SELINUX = "label=disable"
"""Without this, a Podman container can open neither the GPUs nor the user's folders unless they are relabeled."""
# Passed by name, so that no value shows in the process list.
_FORWARDED_VARIABLES = ("KILN_", "HF_ENDPOINT", "HF_TOKEN", "HF_HUB_OFFLINE", "WANDB_", "CUDA_VISIBLE_DEVICES")
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "KILN_STAGING": "kiln/staged"}
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-ctk", "nvidia-container-toolkit")
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_SCNET_RESERVED = r"/root(/(private|public|group)_data(/.*)?)?|/(bin|etc|usr)(/.*)?"
_GPU_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/nvidia-smi")


def _bind_option(source: Path | str, target: str, *, read_only: bool = False) -> str:
    """Docker reads this value as a CSV row, so a path may hold commas, colons and quotes."""
    row = io.StringIO()
    fields = ["type=bind", f"source={source}", f"target={target}", *(["readonly"] if read_only else [])]
    csv.writer(row, lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"


def _limit_options(settings: RunSettings) -> list[str]:
    ulimits = [f"--ulimit={name}={value}" for name, value in settings.ulimits.items()]
    return [f"--shm-size={settings.shm_bytes // 1024}k", *ulimits, f"--stop-timeout={settings.stop_timeout}"]


def _gpu_options(settings: RunSettings, *, podman: bool = False) -> list[str]:
    if not settings.gpus:
        return []
    # Podman before 5 accepts --gpus and ignores it.
    return [f"--device={name}" for name in _cdi_devices(settings)] if podman else [f"--gpus={settings.gpus}"]


def docker_options(settings: RunSettings) -> list[str]:
    return [*_gpu_options(settings), *_limit_options(settings)]


def _cdi_devices(settings: RunSettings) -> list[str]:
    return [f"nvidia.com/gpu={name}" for name in (["all"] if settings.gpus == "all" else range(settings.gpus))]


def _client_command() -> list[str]:
    """The command that talks to the engine that the builder talks to."""
    address = daemon.address()
    if daemon.engine().store == "podman" and (program := shutil.which("podman")):
        return [program, f"--url={address}"]
    if program := shutil.which("docker"):
        return [program, *([f"--host={address}"] if daemon.has_other_socket() else [])]
    name = daemon.engine().name
    raise MachineError(f"`run` needs the `{name.lower()}` command, which is not on PATH.", f"install {name}'s client.")


@dataclass(frozen=True)
class RunOptions:
    """Docker's options of the same names, as the user typed them."""

    volumes: Sequence[str] = ()
    env: Sequence[str] = ()
    env_files: Sequence[Path] = ()
    ports: Sequence[str] = ()

    def variables(self) -> dict[str, str]:
        """A name alone takes this shell's value. As for Docker, quotes in a file are part of the value."""
        lines = [
            line.lstrip() for file in self.env_files for line in read_text(file).removeprefix("\ufeff").split("\n")
        ]
        found = {}
        for text in (*(line for line in lines if line and not line.startswith("#")), *self.env):
            name, is_given, value = text.partition("=")
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or "\0" in value:
                shown = f"{name.split()[0]!r}…" if is_given and name.split() else "a line"
                raise InputError(f"{shown} of --env or --env-file is no variable.", "write NAME=VALUE, or NAME alone.")
            if is_given or name in os.environ:
                found[name] = value if is_given else os.environ[name]
        return found

    def volume_options(self) -> list[str]:
        found = []
        for text in self.volumes:
            if not (parts := re.fullmatch(r"(?:(.+?):)?(/[^:]*)(?::([\w,]+))?", text)):
                raise InputError(f"--volume cannot be {text!r}.", "write SOURCE:TARGET, such as /mnt/data:/data.")
            source, target, flags = parts[1], parts[2], parts[3]
            if source and (re.search(r"^[.~]|/", source) or Path(source).exists()):
                # Docker would make a missing folder, empty and owned by root.
                if not (path := Path(source).expanduser().resolve()).exists():
                    raise InputError(f"--volume names {path}, which does not exist.", "create it, or fix its path.")
                if flags in (None, "ro", "rw"):
                    found.append(_bind_option(path, target, read_only=flags == "ro"))
                    continue
                text = f"{path}:{target}:{flags}"
            found.append(f"--volume={text}")
        return found


def run_command(settings: RunSettings, command: Sequence[str], own: RunOptions) -> list[str]:
    """`docker run`, as the calling user and with the options that training needs. The image and `command` follow."""
    engine = daemon.engine()
    options = ["--rm", "--pull=never", "--interactive", *_limit_options(settings)]
    if sys.stdin.isatty() and sys.stdout.isatty():
        options.append("--tty")
    if not engine.rootless:
        options += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
    if engine.store == "podman":
        options.append(f"--security-opt={NO_SELINUX}")
    if settings.gpus and any(Path(path).exists() for path in _GPU_FILES):
        _require_toolkit(engine)
        options += _gpu_options(settings, podman=engine.store == "podman")
    if not any(re.search(rf":{WORKSPACE}/?(:|$)", text) for text in own.volumes):
        options.append(_bind_option(Path.cwd(), WORKSPACE))
    options += [*_cache_options(), *_mount_options(settings), *own.volume_options()]
    options += [f"--publish={port}" for port in own.ports]
    names = [name for name in sorted(os.environ) if name.startswith(_FORWARDED_VARIABLES + BUCKET_VARIABLES)]
    given = own.variables()
    options += [f"--env={name}" for name in names if name not in _CACHES]
    options += metrics_options(command) if not own.ports else []
    options = [option for option in options if option.split("=")[:2] not in (["--env", name] for name in given)]
    return [*_client_command(), "run", *options]


def write_env_file(variables: Mapping[str, str]) -> Path:
    """With no name on any disk: a value must show neither there nor in the process list."""
    if name := next((name for name, value in variables.items() if "\n" in value), None):
        raise InputError(f"the value of {name} has a line break.", "put it in a file, and mount that with --volume.")
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode("".join(f"{name}={value}\n" for name, value in variables.items())))
        file.seek(0)
        os.set_inheritable(descriptor := os.dup(file.fileno()), True)
    return Path(f"/dev/fd/{descriptor}")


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
    port, address = (_train_setting(name, command) for name in ("metrics-port", "metrics-address"))
    if not port or not port.isdecimal():
        return []
    if address:  # the container listens where it was told to
        return [f"--publish={port}:{port}"] if address in ("0.0.0.0", "::") else []
    return [f"--publish=127.0.0.1:{port}:{port}", "--env=KILN_METRICS_ADDRESS=0.0.0.0"]


def _train_setting(flag: str, command: Sequence[str]) -> str | None:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = [value for name, value in pairwise(words) if name == f"--{flag}"]
    return given[-1] if given else os.environ.get(f"KILN_{flag.replace('-', '_').upper()}")


def _cache_options() -> list[str]:
    found = []
    for variable, name in _CACHES.items():
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", name)
        folder = Path(os.environ.get(variable) or default).expanduser().resolve()
        # Made here, since Docker would make it as root.
        folder.mkdir(parents=True, exist_ok=True)
        found += [_bind_option(folder, f"/cache/{name}"), f"--env={variable}=/cache/{name}"]
    return found


def _mount_options(settings: RunSettings) -> list[str]:
    found = []
    for mount in settings.mounts:
        source = Path(mount.source).expanduser().resolve()
        if not source.exists():
            raise InputError(f"the matrix mounts {source}, which does not exist.", "create it, or fix run.mounts.")
        found.append(_bind_option(source, mount.target, read_only=mount.read_only))
    return found


@dataclass(frozen=True)
class Job:
    name: str
    image: str
    command: tuple[str, ...]
    settings: RunSettings
    engine: Engine | None = None
    """This machine's engine. A Compose file, unlike a script, cannot detect it at run time."""

    @property
    def gpu_count(self) -> int:
        """Schedulers have no "all"."""
        return 1 if self.settings.gpus == "all" else self.settings.gpus

    @property
    def variables(self) -> list[str]:
        """The environment variables to pass into the container, by name only."""
        return list(BUCKET_VARIABLES) if any("s3://" in word for word in self.command) else []


def job_spec(job: Job, launcher: Launcher) -> str:
    writers = {"compose": _compose, "kubernetes": _kubernetes, "slurm": _slurm, "scnet": _scnet}
    return writers[launcher](job) if launcher in writers else _run_script(job, launcher)


def _shell_path(source: str, after: str) -> str:
    """One shell word. Only a leading `~` and the current folder are left for the shell to fill in."""
    if source.startswith("/"):
        return shlex.quote(source + after)
    start, rest = ('"$HOME"', source[1:]) if source.partition("/")[0] == "~" else ('"$PWD"', f"/{source}")
    rest = "" if rest == "/." else rest
    return start + shlex.quote(rest + after)


def _volume(mount: Mount) -> str:
    if re.search(r"[:,]", mount.source + mount.target):
        raise InputError(
            f"this platform cannot mount {mount.source}: its path has a colon or a comma.", "rename it, or link to it."
        )
    return _shell_path(mount.source, after=f":{mount.target}{':ro' if mount.read_only else ''}")


def _with_workspace(settings: RunSettings) -> list[Mount]:
    taken = any(mount.target == WORKSPACE for mount in settings.mounts)
    return [*([] if taken else [Mount(source=".", target=WORKSPACE)]), *settings.mounts]


def _run_script(job: Job, program: str) -> str:
    if program == "podman":
        options = [f"--security-opt={NO_SELINUX}", *_gpu_options(job.settings, podman=True)]
        info_format, rootless = "{{.Host.Security.Rootless}}", "true"
    else:
        options, info_format, rootless = _gpu_options(job.settings), "{{.SecurityOptions}}", "*rootless*"
    lines = [f'exec {program} run --rm --user "$user"', shlex.join([*options, *_limit_options(job.settings)])]
    lines += [f"--env {name}" for name in job.variables]
    lines.append(shlex.join(["--env", f"{IMAGE_VARIABLE}={job.image}"]))
    lines += [f"--volume {_volume(mount)}" for mount in _with_workspace(job.settings)]
    return "\n".join(
        [
            "#!/bin/sh",
            "# Under a rootless engine, the container's root is you.",
            f"case $({program} info --format '{info_format}') in",
            f"{rootless}) user=0:0 ;;",
            '*) user="$(id -u):$(id -g)" ;;',
            "esac",
            " \\\n  ".join([*lines, shlex.join([job.image, *job.command])]) + "\n",
        ]
    )


def _compose(job: Job) -> str:
    settings = job.settings
    service: dict[str, Any] = {
        "image": job.image,
        "command": list(job.command),
        "user": "0:0" if job.engine and job.engine.rootless else f"{os.getuid()}:{os.getgid()}",
        "shm_size": settings.shm_bytes,
        "ulimits": {name: {"soft": value, "hard": value} for name, value in settings.ulimits.items()},
        "stop_grace_period": f"{settings.stop_timeout}s",
        "volumes": [{"type": "bind", **mount.model_dump()} for mount in _with_workspace(settings)],
    }
    service["environment"], note = [*job.variables, f"{IMAGE_VARIABLE}={job.image}"], ""
    if job.engine and job.engine.store == "podman":
        service |= {"security_opt": [NO_SELINUX], "devices": _cdi_devices(settings)}
        if settings.gpus:
            service["environment"].append("KILN_DEVICE=cuda")  # so that a run with no GPU fails
            note = "# Docker Compose on Podman 4 drops the GPUs in silence. There, use podman-compose.\n"
    elif settings.gpus:
        devices = [{"driver": "nvidia", "count": settings.gpus, "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    # Compose expands `$` everywhere.
    return note + _yaml({"services": {job.name: service}}).replace("$", "$$")


def _kubernetes(job: Job) -> str:
    settings = job.settings
    for mount in settings.mounts:
        if not mount.source.startswith("/"):
            raise InputError(
                f"Kubernetes cannot mount the relative path {mount.source}.",
                "give the mount an absolute source in the matrix.",
            )
    volumes: dict[str, tuple[str, dict[str, Any]]] = {
        "/dev/shm": ("shm", {"emptyDir": {"medium": "Memory", "sizeLimit": f"{settings.shm_bytes // 1024}Ki"}}),
        WORKSPACE: ("workspace", {"persistentVolumeClaim": {"claimName": f"{job.name}-workspace"}}),
    }
    for number, mount in enumerate(settings.mounts, 1):
        volumes[mount.target] = (f"mount-{number}", {"hostPath": {"path": mount.source}})
    read_only = {mount.target for mount in settings.mounts if mount.read_only}
    container = {
        "name": "main",
        "image": job.image,
        "args": [word.replace("$", "$$") for word in job.command],  # Kubernetes expands $(NAME) here
        "env": [{"name": IMAGE_VARIABLE, "value": job.image}],
        "envFrom": [{"secretRef": {"name": f"{job.name}-env", "optional": True}}],
        "resources": {"limits": {"nvidia.com/gpu": job.gpu_count} if job.gpu_count else {}},
        "volumeMounts": [
            {"name": name, "mountPath": target, "readOnly": target in read_only}
            for target, (name, _) in volumes.items()
        ],
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": settings.stop_timeout,
        "containers": [container],
        "volumes": [{"name": name, **source} for name, source in volumes.values()],
    }
    # A preempted or evicted pod is replaced, and resumes. Any other failure is final.
    disruption = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    spec = {"backoffLimit": 0, "podFailurePolicy": {"rules": [disruption]}, "template": {"spec": pod}}
    notes = ""
    if settings.ulimits:
        notes += "# Kubernetes takes ulimits from the node's container runtime, not from a job.\n"
    if volumes[WORKSPACE][0] == "workspace":
        notes += f"# Create the volume claim {job.name}-workspace first.\n"
    name = job.name[:63].rstrip("-")  # it becomes a label of the pod
    return notes + _yaml({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote ambiguous strings, since YAML parsers differ: to Go's, 1e-4 and 0o7 are numbers, and y is true."""
        is_plain = re.fullmatch(r"(-{1,2}|/)?[A-Za-z][\w./:@= -]+", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def _slurm(job: Job) -> str:
    settings = job.settings
    header = [f"--job-name={job.name}", "--nodes=1", "--ntasks=1", f"--signal=B:USR1@{settings.stop_timeout}"]
    header += [f"--gres=gpu:{job.gpu_count}"] if job.gpu_count else []
    limits = [f"--{name}={'unlimited' if value < 0 else value}" for name, value in settings.ulimits.items()]
    lines = ["srun apptainer exec" + (" --nv" if job.gpu_count else "") + f" --pwd {WORKSPACE}"]
    lines += [f"--bind {_volume(mount)}" for mount in _with_workspace(settings)]
    lines.append(shlex.join([f"docker://{job.image}", *job.command]))
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {option}" for option in header),
            "# Apptainer shares the node's /dev/shm. srun passes these limits on, as far as the cluster allows them.",
            *(f"prlimit --pid $$ {limit} || true" for limit in limits),
            "export PYTHONNOUSERSITE=1  # Apptainer mounts your home, and ~/.local's packages would hide the image's",
            f"export {IMAGE_VARIABLE}={shlex.quote(job.image)}",
            "# Before the time limit, stop only the task: Slurm would also stop the process that mounts the image.",
            """task() { scontrol listpids "$SLURM_JOB_ID" | awk '$3 ~ /^[0-9]+$/ && $4 == 0 {print $1}'; }""",
            "trap 'task | xargs -r kill' USR1",
            " \\\n  ".join(lines) + " &",
            "wait $! || { status=$?; [ $status = 138 ] || exit $status; wait $!; }  # USR1 interrupts the first wait\n",
        ]
    )


def _scnet(job: Job) -> str:
    for mount in job.settings.mounts:
        target = os.path.normpath("/" + mount.target.lstrip("/"))
        if not mount.source.startswith("/") or re.fullmatch(_SCNET_RESERVED, target):
            raise InputError(
                f"SCNet cannot mount {mount.source} at {target}.",
                "give an absolute source, and a target other than /root, /bin, /etc, /usr and SCNet's data folders.",
            )
    fields = {
        "image": job.image,
        # The only folder there that outlives the job.
        "start command": f"cd /root/private_data && {shlex.join(job.command)}",
        "accelerator cards": job.gpu_count,
        "mounts": [mount.model_dump() for mount in job.settings.mounts],
    }
    note = "# For the job form in SCNet's console, which sets shared memory, ulimits and the stop timeout itself.\n"
    return note + _yaml(fields)
