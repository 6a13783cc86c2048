"""Running build steps: each stage in a container with no network, and independent ones in parallel."""

import hashlib
import os
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.files import Files
from torchkiln.image.layer_stack import Instructions, LayerFile, LayerStack, load_image, parse_dockerfile
from torchkiln.image.oci import BlobCache
from torchkiln.image.step import EPOCH, Step, context_files, size_of, tar_stream
from torchkiln.matrix.model import Platform

# A step is mostly unpacking and hashing; past a few at once, the disk is the limit.
_WORKERS = min(4, (os.cpu_count() or 1) + 1)
# Measured on the default cell: a download unpacks to about twice its size, and its layer compresses to about its size.
UNPACKED_RATIO, _COMPRESSED_RATIO = 2.2, 1.1
# A context unpacks to at most about four times its size, and four stages may run at once.
_MEMORY_PER_CONTEXT_BYTE = 16
# The locked system's own tar writes the layer, so that its bytes do not depend on the host.
_RUN_AND_TAR = (
    'umask 022 && "$@" >&2 && cd /out && exec tar --create --file=- --format=gnu --blocking-factor=128 --sort=name '
    f"--numeric-owner --mtime=@{EPOCH} $(LC_ALL=C ls -A)"
)


def run_stage(name: str, stage: Instructions, files: Files, to: Path, cancelled: threading.Event) -> LayerFile:
    """Run the stage's command, and take what it leaves in /out as a layer."""
    client = daemon.connect()
    # Not the container's own file system: writing through an overlay is many times slower.
    fits = _MEMORY_PER_CONTEXT_BYTE * sum(map(size_of, files.values())) < client.info()["MemTotal"]
    in_memory = {"/out": "exec,suid"} if fits else {}
    volumes = [path for path in ("/context", "/out", *stage.volumes) if path not in in_memory]
    host = client.create_host_config(network_mode="none", log_config={"type": "none"}, tmpfs=in_memory, init=False)
    options = {"entrypoint": ["/bin/sh", "-c", _RUN_AND_TAR, "sh"], "user": "0", "hostname": "torchkiln"}
    digest, log = hashlib.sha256(), deque[bytes](maxlen=500)
    with daemon.container(stage.start, stage.command, volumes=volumes, host_config=host, **options) as container:
        inside = {path.removeprefix("context/"): file for path, file in files.items() if path.startswith("context/")}
        client.put_archive(container, "/context", tar_stream(inside))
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
            text = b"".join(log).decode(errors="replace")
            raise_if_disk_full(text, f"Docker built {name}")
            tail = "".join(f"\n  {line}" for line in text.strip().splitlines()[-15:])
            raise BuilderError(f"{name} failed:{tail}", "fix that and build again; finished layers are kept.")
    return LayerFile(to, f"sha256:{digest.hexdigest()}")


def run_steps(steps: Sequence[Step], tag: str, labels: Mapping[str, str], platform: Platform, store: Store) -> None:
    """`steps` come in dependency order. The last gets `tag`, and the kept ones stay under their own tags."""
    cancelled, layers = threading.Event(), dict[str, LayerFile]()

    def run(step: Step) -> None:
        instructions = parse_dockerfile(step.dockerfile, step.arguments)
        if instructions.command:
            layers[step.tag] = _build_layer(step, instructions, platform, store, folder / step.digest, cancelled)
            return
        if step is steps[-1]:
            instructions.labels.update(labels)
        layer = layers.pop(step.arguments["STAGE"])
        image = LayerStack.starting_at(instructions.start, platform).with_layer(step.name, layer)
        load_image(image.with_settings(instructions), tag if step is steps[-1] else step.tag, store)
        layer.path.unlink()
        for used in step.dependencies:
            if not used.keep:
                daemon.remove(used.tag)

    with store.scratch() as folder, ThreadPoolExecutor(_WORKERS) as pool:
        waiting, running = list(steps), dict[Future[None], Step]()
        try:
            while waiting or running:
                unfinished = {*waiting, *running.values()}
                ready = [step for step in waiting if unfinished.isdisjoint(step.dependencies)]
                for step in ready[: _WORKERS - len(running)]:
                    waiting.remove(step)
                    running[pool.submit(run, step)] = step
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    del running[future]
        finally:
            cancelled.set()


def _build_layer(
    step: Step, stage: Instructions, platform: Platform, store: Store, to: Path, cancelled: threading.Event
) -> LayerFile:
    name = step.name.removesuffix("-stage")
    with progress.task(f"build {name}"):
        with store.scratch() as scratch:
            files = context_files(step, store, scratch)
            if isinstance(seed := files.get(stage.seed), Path):
                load_image(LayerStack(platform).with_layer("seed", LayerFile.of(seed)), step.tag, store)
                stage.start = step.tag
            try:
                layer = run_stage(step.name, stage, files, to, cancelled)
            finally:
                daemon.remove(step.tag)
        # Compress the layer while it is on disk: exporting it from the engine later is far slower.
        BlobCache(store).add(name, layer.path, layer.diff_id, cancelled)
    return layer


def disk_needed(steps: Sequence[Step], to_download: int, store: Store) -> dict[Path, int]:
    """An estimate of the bytes that a build needs, by folder."""
    sizes = sorted((sum(entry.size for entry in step.downloads) for step in steps), reverse=True)
    # A stage that runs holds its downloads and their files, and its layer waits on the host to be loaded.
    total, in_flight = sum(sizes), sum(sizes[:_WORKERS])
    found = Counter({store.folder("."): int(to_download + UNPACKED_RATIO * in_flight + _COMPRESSED_RATIO * total)})
    info, kind = daemon.connect().info(), daemon.engine().store
    root = Path(info["DockerRootDir"])
    # A daemon on another machine, or in a VM, has a disk that cannot be seen from here.
    if not daemon.address().startswith("unix://") or not root.is_dir():
        return found
    found[root] += int((1 + UNPACKED_RATIO) * in_flight)
    if kind == "containerd":
        # It keeps each blob beside its files, under Docker's root only if Docker started it.
        is_own = "/docker/" in (info.get("Containerd") or {}).get("Address", "")
        separate = Path("/var/lib/containerd")
        found[root if is_own or not separate.is_dir() else separate] += int(
            (UNPACKED_RATIO + _COMPRESSED_RATIO) * total
        )
    else:
        found[root] += int(UNPACKED_RATIO * total)
    if kind == "podman" and (temporary := Path(os.environ.get("TMPDIR", "/var/tmp"))).is_dir():
        # It copies a layer three times before it unpacks it.
        found[temporary] += int(3 * _COMPRESSED_RATIO * max(sizes, default=0))
    return found
