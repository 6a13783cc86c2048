"""The matrix's run settings, written for each platform."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import yaml

from torchkiln.clients.daemon import Engine
from torchkiln.errors import InputError
from torchkiln.launch import arguments
from torchkiln.launch.arguments import WORKSPACE
from torchkiln.matrix.run_settings import Mount, RunSettings

_SCNET_RESERVED = r"/root(/(private|public|group)_data(/.*)?)?|/(bin|etc|usr)(/.*)?"


class Site(StrEnum):
    DOCKER = "docker"
    PODMAN = "podman"
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"
    SLURM = "slurm"
    SCNET = "scnet"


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
        return list(arguments.BUCKET_VARIABLES) if any("s3://" in word for word in self.command) else []


def write(job: Job, site: Site) -> str:
    return _WRITERS[site](job)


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


def _docker(job: Job) -> str:
    return _run_script(job, "docker", "{{.SecurityOptions}}", "*rootless*", arguments.gpus(job.settings))


def _podman(job: Job) -> str:
    options = [f"--security-opt={arguments.NO_SELINUX}", *arguments.gpus(job.settings, podman=True)]
    return _run_script(job, "podman", "{{.Host.Security.Rootless}}", "true", options)


def _run_script(job: Job, program: str, question: str, rootless: str, options: list[str]) -> str:
    lines = [f'exec {program} run --rm --user "$user"', shlex.join([*options, *arguments.limits(job.settings)])]
    lines += [f"--env {name}" for name in job.variables]
    lines += [f"--volume {_volume(mount)}" for mount in _with_workspace(job.settings)]
    return "\n".join(
        [
            "#!/bin/sh",
            "# Under a rootless engine, the container's root is you.",
            f"case $({program} info --format '{question}') in",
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
    if job.variables:
        service["environment"] = job.variables
    if job.engine and job.engine.store == "podman":
        service |= {"security_opt": [arguments.NO_SELINUX], "devices": arguments.cdi_devices(settings)}
    elif settings.gpus:
        devices = [{"driver": "nvidia", "count": settings.gpus, "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    # Compose expands `$` everywhere.
    return _yaml({"services": {job.name: service}}).replace("$", "$$")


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
    notes = "# Kubernetes takes ulimits from the node's container runtime, not from a job.\n" * bool(settings.ulimits)
    notes += f"# Create the volume claim {job.name}-workspace first.\n" * (volumes[WORKSPACE][0] == "workspace")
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


_WRITERS: dict[Site, Callable[[Job], str]] = {
    Site.DOCKER: _docker,
    Site.PODMAN: _podman,
    Site.COMPOSE: _compose,
    Site.KUBERNETES: _kubernetes,
    Site.SLURM: _slurm,
    Site.SCNET: _scnet,
}
