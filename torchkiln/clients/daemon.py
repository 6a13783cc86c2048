"""The container engine, Docker or Podman, through Docker's SDK."""

import functools
import io
import os
import tarfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import docker
import requests

from torchkiln import progress
from torchkiln.errors import BuilderError, MachineError

# Loading a layer of gigabytes is silent for minutes on a slow disk.
_TIMEOUT_SECONDS = 3600
_DOCKER_SOCKET, _PODMAN_SOCKET = Path("/var/run/docker.sock"), Path("/run/podman/podman.sock")


@functools.cache
def connect() -> docker.APIClient:
    settings = _connection_settings()
    try:
        client = docker.APIClient(version="auto", timeout=20, **settings)
    except (docker.errors.DockerException, requests.RequestException) as error:
        if "Permission" in str(error):
            raise MachineError(
                "this user has no permission to use the Docker daemon.",
                "run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker.",
            ) from None
        raise MachineError(
            f"no Docker daemon responds at {settings.get('base_url', 'the default socket')}.",
            "start it (`sudo systemctl start docker`, or `systemctl --user start podman.socket` for Podman), "
            "or point DOCKER_HOST at a running one.",
        ) from None
    client.timeout = _TIMEOUT_SECONDS
    return client


@dataclass(frozen=True)
class Engine:
    store: Literal["classic", "containerd", "podman"]
    """The image store that it uses."""
    rootless: bool
    """A container's root is then the user who runs the engine."""

    @property
    def name(self) -> str:
        return "Podman" if self.store == "podman" else "Docker"


@functools.cache
def engine() -> Engine:
    info = connect().info()
    rootless = any("rootless" in option for option in info.get("SecurityOptions") or ())
    if any("Podman" in part["Name"] for part in connect().version().get("Components") or ()):
        return Engine("podman", rootless)
    return Engine("containerd" if "snapshotter" in str(info.get("DriverStatus")) else "classic", rootless)


def address() -> str:
    return str(_connection_settings().get("base_url", f"unix://{_DOCKER_SOCKET}"))


def has_other_socket() -> bool:
    """Whether the engine is at a non-default socket, which the `docker` command must be told."""
    return "DOCKER_HOST" not in os.environ and address() == f"unix://{_first_socket()}" != f"unix://{_DOCKER_SOCKET}"


def _connection_settings() -> dict[str, Any]:
    """DOCKER_HOST, the context that the `docker` command uses, or else the first of the usual sockets."""
    try:
        settings: dict[str, Any] = docker.utils.kwargs_from_env()
        name = os.environ.get("DOCKER_CONTEXT")
        context = docker.ContextAPI.get_context(name) if name else docker.ContextAPI.get_current_context()
    except docker.errors.DockerException as error:
        raise MachineError(f"Docker's settings cannot be used: {error}", "fix the DOCKER_* variables.") from None
    if "base_url" not in settings and context and context.name != "default":
        settings = {"base_url": context.Host, "tls": context.TLSConfig}
    if "base_url" not in settings and (socket := _first_socket()):
        settings = {"base_url": f"unix://{socket}"}
    if settings.get("base_url", "").startswith("ssh://"):
        raise MachineError(
            "torchkiln cannot use a Docker daemon over ssh://.",
            "run it on that machine, or forward the socket with `ssh -L` and point DOCKER_HOST at it.",
        )
    return settings


def _first_socket() -> Path | None:
    own = os.environ.get("XDG_RUNTIME_DIR")
    rootless = [Path(own, "docker.sock"), Path(own, "podman/podman.sock")] if own else []
    sockets = (_DOCKER_SOCKET, *rootless, _PODMAN_SOCKET)
    return next((socket for socket in sockets if os.access(socket, os.W_OK)), None)


def inspect(image: str) -> dict[str, Any] | None:
    try:
        details: dict[str, Any] = connect().inspect_image(image)
    except docker.errors.NotFound:
        return None
    return details | {"RepoTags": [tag.removeprefix("docker.io/library/") for tag in details["RepoTags"] or ()]}


def remove(image: str) -> None:
    """Remove an image, or only its tag, if it is there and nothing uses it."""
    with suppress(docker.errors.APIError):
        connect().remove_image(image)


def full_name(tag: str) -> str:
    """The fully qualified name, as Docker expands it. Podman would put a short name under `localhost`."""
    return tag if "/" in tag else f"docker.io/library/{tag}"


def inspect_or_pull(image: str) -> dict[str, Any]:
    """Inspect a third-party image, pulling it first if needed."""
    if details := inspect(image):
        return details
    try:
        with progress.task(f"pull {image}"):
            connect().pull(image)
        return dict(connect().inspect_image(image))
    except docker.errors.APIError as error:
        raise BuilderError(
            f"cannot pull {image}: {error.explanation}", "check its name and `docker login`, or `docker load` it."
        ) from None


@contextmanager
def container(image: str, command: list[str] | None = None, **options: Any) -> Iterator[str]:
    """A created container that is removed afterwards."""
    client = connect()
    created: str = client.create_container(image, command or ["true"], use_config_proxy=False, **options)["Id"]
    try:
        yield created
    finally:
        client.remove_container(created, force=True, v=True)


@contextmanager
def killed_when(cancelled: threading.Event, container: str) -> Iterator[None]:
    """Lets one thread kill the container that another is waiting for."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.2):
            if cancelled.is_set():
                with suppress(docker.errors.APIError):
                    connect().kill(container)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def run(image: str, command: list[str], *, host: dict[str, Any], **options: Any) -> tuple[int, str]:
    """The exit status and output of `command`."""
    client = connect()
    with container(image, command, host_config=client.create_host_config(**host), **options) as created:
        client.start(created)
        status: int = client.wait(created)["StatusCode"]
        return status, client.logs(created).decode(errors="replace")


def read_files(image: str, *paths: str) -> dict[str, bytes]:
    """The regular files at or under `paths`, by absolute path. Nothing is run."""
    found = {}
    with container(image) as created:
        for path in paths:
            try:
                chunks, _ = connect().get_archive(created, path)
            except docker.errors.NotFound:
                continue
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
                for member in archive:
                    if member.isfile() and (file := archive.extractfile(member)):
                        found[f"{path.rpartition('/')[0]}/{member.name}"] = file.read()
    return found
