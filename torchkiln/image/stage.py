"""Running a stage in a container with no network, and taking what it leaves in /out as a layer."""

import hashlib
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from torchkiln.clients import daemon
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.image import context
from torchkiln.image.step import EPOCH

# A context unpacks to at most about four times its size, and four stages may run at once.
_MEMORY_PER_CONTEXT_BYTE = 16
# The locked system's own tar writes the layer, so that its bytes do not depend on the host.
_THEN_PACK = (
    'umask 022 && "$@" >&2 && cd /out && exec tar --create --file=- --format=gnu --blocking-factor=128 --sort=name '
    f"--numeric-owner --mtime=@{EPOCH} $(LC_ALL=C ls -A)"
)


@dataclass(frozen=True)
class LayerFile:
    path: Path
    sha256: str

    @property
    def diff_id(self) -> str:
        return f"sha256:{self.sha256}"


def run_stage(
    name: str,
    image: str,
    command: list[str],
    volumes: list[str],
    files: dict[str, bytes | Path],
    to: Path,
    cancelled: threading.Event,
) -> LayerFile:
    client = daemon.connect()
    # Not the container's own file system: writing through an overlay is many times slower.
    fits = _MEMORY_PER_CONTEXT_BYTE * sum(map(context.size_of, files.values())) < client.info()["MemTotal"]
    in_memory = {"/out": "exec,suid"} if fits else {}
    volumes = [path for path in ("/context", "/out", *volumes) if path not in in_memory]
    host = client.create_host_config(network_mode="none", log_config={"type": "none"}, tmpfs=in_memory, init=False)
    options = {"entrypoint": ["/bin/sh", "-c", _THEN_PACK, "sh"], "user": "0", "hostname": "torchkiln"}
    digest, log = hashlib.sha256(), deque[bytes](maxlen=500)
    with daemon.container(image, command, volumes=volumes, host_config=host, **options) as container:
        inside = {path.removeprefix("context/"): file for path, file in files.items() if path.startswith("context/")}
        client.put_archive(container, "/context", context.stream(inside))
        output = client.attach(container, stream=True, demux=True)
        with daemon.killed_when(cancelled, container), to.open("wb") as layer:
            client.start(container)
            for data, message in output:
                if message:
                    log.append(message)
                else:
                    digest.update(data)
                    layer.write(data)
        if client.wait(container)["StatusCode"]:
            raise _failure(name, b"".join(log).decode(errors="replace"))
    return LayerFile(to, digest.hexdigest())


def _failure(name: str, log: str) -> BuilderError:
    raise_if_disk_full(log, f"Docker built {name}")
    tail = "".join(f"\n  {line}" for line in log.strip().splitlines()[-15:])
    return BuilderError(f"{name} failed:{tail}", "fix the cause above and build again; finished layers are kept.")
