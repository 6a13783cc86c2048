"""Running build steps, in parallel where they do not depend on each other."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln import digests, progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.image import context, instructions
from torchkiln.image.assembly import Assembly
from torchkiln.image.blobs import Blobs
from torchkiln.image.loading import load
from torchkiln.image.stage import LayerFile, run_stage
from torchkiln.image.step import Step
from torchkiln.matrix.model import Platform

# A step is mostly unpacking and hashing; past a few at once, the disk is the limit.
WORKERS = min(4, (os.cpu_count() or 1) + 1)


def run_steps(steps: Sequence[Step], tag: str, labels: Mapping[str, str], platform: Platform, store: Store) -> None:
    """`steps` come in dependency order. The last gets `tag`, and the kept ones stay under their own tags."""
    with store.scratch() as folder, ThreadPoolExecutor(WORKERS) as pool:
        run = _Run(steps[-1], tag, labels, platform, store, folder)
        waiting, running = list(steps), dict[Future[None], Step]()
        try:
            while waiting or running:
                unfinished = {*waiting, *running.values()}
                ready = [step for step in waiting if unfinished.isdisjoint(step.needs)]
                for step in ready[: WORKERS - len(running)]:
                    waiting.remove(step)
                    running[pool.submit(run.step, step)] = step
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    del running[future]
        finally:
            run.cancelled.set()


@dataclass
class _Run:
    last: Step
    tag: str
    labels: Mapping[str, str]
    platform: Platform
    store: Store
    folder: Path
    cancelled: threading.Event = field(default_factory=threading.Event)
    layers: dict[str, LayerFile] = field(default_factory=dict)

    def step(self, step: Step) -> None:
        parsed = instructions.read(step.dockerfile, step.arguments)
        if parsed.command:
            name = step.name.removesuffix("-stage")
            with progress.task(f"build {name}"):
                layer = self.layers[step.tag] = self._stage(step, parsed, parsed.command)
                # Compress the layer while it is on disk: exporting it from the engine later is far slower.
                Blobs(self.store).add(name, layer.path, layer.diff_id, self.cancelled)
        else:
            self._stack(step, parsed)

    def _stage(self, step: Step, parsed: instructions.Instructions, command: list[str]) -> LayerFile:
        with self.store.scratch() as scratch:
            files = context.gather(step, self.store, scratch)
            if isinstance(seed := files.get(parsed.seed or ""), Path):
                layer = LayerFile(seed, digests.of_file(seed))
                load(Assembly(self.platform).with_layer("seed", layer), step.tag, self.store)
            try:
                start, to = parsed.start or step.tag, self.folder / step.digest
                return run_stage(step.name, start, command, parsed.volumes, files, to, self.cancelled)
            finally:
                daemon.remove(step.tag)

    def _stack(self, step: Step, parsed: instructions.Instructions) -> None:
        below = Assembly.starting_at(parsed.start, self.platform)
        if step is self.last:
            parsed.labels.update(self.labels)
        image = below.with_layer(step.name, self.layers.pop(step.arguments["STAGE"])).with_settings(parsed)
        load(image, self.tag if step is self.last else step.tag, self.store)
        for file in image.files:
            file.unlink()
        for need in step.needs:
            if not need.keep:
                daemon.remove(need.tag)
