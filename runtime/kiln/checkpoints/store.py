"""Checkpoints as safetensors and JSON. Each is written atomically, with its checksum, off the training thread.

The library's own writer fills the page cache, and the file would have to be read again for its checksum. On a busy
machine that doubles what a checkpoint costs, and pushes the training data out of the cache.
"""

import errno
import hashlib
import json
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from kiln.checkpoints.directory import STATE, SUMS, CheckpointDir, digest_of
from kiln.console import phase
from kiln.errors import InputError, KilnError
from kiln.files import atomic_write
from kiln.observe.events import Checkpointed, Event, Warned
from kiln.run_files import FORMAT
from kiln.settings.value_types import seconds_of

_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_BYTES_BETWEEN_FLUSHES = 2**25

_PARTIAL = ".partial"
EMA = "ema"

_SLOW_DISK_BYTES_PER_SECOND = 100e6
_SECONDS_TO_EXIT = 2


def on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def pack(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Returns JSON data. Each tensor is added to `tensors`, and replaced by its key."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[path] = on_cpu(torch.as_tensor(value))
        return {"tensor" if isinstance(value, Tensor) else "array": path}
    if isinstance(value, Mapping):
        items = [[pack(key, {}, path), pack(item, tensors, f"{path}/{key}".lstrip("/"))] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        parts = [pack(item, tensors, f"{path}/{place}") for place, item in enumerate(value)]
        return {"tuple": parts} if isinstance(value, tuple) else parts
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    cause = f"cannot save {path}: a {type(value).__name__} is neither a tensor nor plain data."
    raise InputError(cause, "keep only tensors, numbers, strings, lists and dicts in a state_dict.")


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("tensor", "array"):
        tensor = tensors[content].clone()  # or it would keep a pruned file mapped
        return tensor if kind == "tensor" else tensor.numpy()
    if kind == "float":
        return float(content)
    if kind == "tuple":
        return tuple(unpack(content, tensors))
    items = {unpack(key, tensors): unpack(item, tensors) for key, item in content}
    return Counter(items) if kind == "counter" else items


def write_tensors(tensors: dict[str, Tensor], path: Path) -> str:
    """Returns its SHA-256. The tensors are contiguous, and on the CPU."""
    digest, unflushed = hashlib.sha256(), 0
    with path.open("wb") as file:
        for part in _parts(tensors):
            digest.update(part)
            unflushed += file.write(part)
            if unflushed > _BYTES_BETWEEN_FLUSHES:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                unflushed = 0
    return digest.hexdigest()


def _parts(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        kind, start, end = str(tensor.dtype).removeprefix("torch."), end, end + tensor.nbytes
        if kind not in _TYPES:
            raise InputError(f"cannot save {name}: safetensors has no {kind}.", "convert it to a supported dtype.")
        header[name] = {"dtype": _TYPES[kind], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        if tensor.numel():
            yield tensor.reshape(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    tensors: dict[str, dict[str, Tensor]]
    """By file and by key; on the CPU, and shared with nothing."""
    state: dict[str, Any]
    score: list[float] | None = None
    """The validation score at this step; higher is better."""

    @property
    def validated_weights(self) -> dict[str, Tensor]:
        """With --ema, these are the average."""
        return self.tensors["model"] | self.tensors.get(EMA, {})

    @property
    def name(self) -> str:
        return f"step-{self.step:010}" + ("" if self.score is None else "-validated")


class CheckpointStore(CheckpointDir):
    def read(self, name: str) -> Checkpoint:
        document = json.loads((self.folder / name / STATE).read_bytes())
        if document["format"] != FORMAT:
            cause = f"{self.folder / name} has format {document['format']}, and this version reads {FORMAT}."
            raise InputError(cause, "use a newer image.")
        tensors = {
            path.stem: safetensors.torch.load_file(path) for path in (self.folder / name).glob("[!.]*.safetensors")
        }
        return Checkpoint(step=document["step"], tensors=tensors, state=document["state"], score=document["score"])

    def write(self, snapshot: Checkpoint) -> None:
        with atomic_write(self.folder / snapshot.name, partial=_PARTIAL) as partial:
            partial.mkdir(parents=True)
            document = {"format": FORMAT, "step": snapshot.step, "score": snapshot.score, "state": snapshot.state}
            (partial / STATE).write_text(json.dumps(document))
            sums = {STATE: digest_of(partial / STATE)}
            for stem, tensors in snapshot.tensors.items():
                sums[f"{stem}.safetensors"] = write_tensors(tensors, partial / f"{stem}.safetensors")
            (partial / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())))

    def replace(self, snapshot: Checkpoint) -> None:
        """Replaces the checkpoints of its step, so that one is intact at every moment. `snapshot` has no score."""
        plain, validated = snapshot.name, f"{snapshot.name}-validated"
        if plain in self.names() and validated not in self.names():
            (self.folder / plain).rename(self.folder / validated)
        self._remove(plain)
        self.write(snapshot)
        self._remove(validated)

    def prune(self, keep: int) -> None:
        names = self.names()
        for name in set(names) - {*names[:keep], *self.by_score()[:1]}:
            self._remove(name)

    def _remove(self, name: str) -> None:
        if (self.folder / name).exists():
            shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)
            # Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
            shutil.rmtree((self.folder / name).rename(self.folder / _PARTIAL))


class CheckpointWriter:
    """One at a time, so that memory holds one snapshot. A failure is a warning, and keeps the older checkpoints."""

    def __init__(
        self, store: CheckpointStore, *, every: int | str, keep: int, step: int, tell: Callable[[Event], None]
    ) -> None:
        self.store = store
        self.saved_step = step
        self._every, self._keep, self._tell = every, keep, tell
        self._thread = ThreadPoolExecutor(1, "kiln-checkpoints")
        self._writing: Future[Checkpointed] | None = None
        self._failure: OSError | None = None
        self._seconds: float | None = None
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if isinstance(self._every, int):
            return step % self._every == 0
        return time.monotonic() - self._since >= seconds_of(self._every)

    def seconds_to_stop(self, step_seconds: float, size: int) -> float:
        """Allows for two steps (the next, and a slower one) and two checkpoints (one in progress, and the last)."""
        save_seconds = size / _SLOW_DISK_BYTES_PER_SECOND if self._seconds is None else self._seconds
        return 2 * (step_seconds + save_seconds) + _SECONDS_TO_EXIT

    def begin(self, snapshot: Checkpoint) -> None:
        self.wait()
        self._since = time.monotonic()
        self._writing = self._thread.submit(self._write, snapshot)

    def has_saved(self, step: int) -> bool:
        """Whether that step is on disk, and nothing else is being written. For any thread."""
        if (writing := self._writing) is None:
            return self.saved_step == step and not self._failure
        return writing.done() and not writing.exception() and writing.result().step == step

    def poll(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if (writing := self._writing) is None:
            return
        with phase("writing a checkpoint"):
            writing.exception()  # waits
        self._writing = None
        try:
            written = writing.result()
        except OSError as error:
            if not self._failure:
                self._tell(
                    Warned(cause=self._cause(error), fix="training continues; free some space for the next one.")
                )
            self._failure = error
        else:
            self.saved_step, self._seconds, self._failure = written.step, written.seconds, None
            self._tell(written)

    def require_saved(self) -> None:
        self.wait()
        if self._failure:
            fix = "free some space, or move the run folder to a larger disk; then run the same command again."
            raise KilnError(self._cause(self._failure), fix)

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def _write(self, snapshot: Checkpoint) -> Checkpointed:
        start = time.monotonic()
        if snapshot.name not in self.store.names():
            self.store.write(snapshot)
        self.store.prune(self._keep)
        return Checkpointed(step=snapshot.step, folder=snapshot.name, seconds=round(time.monotonic() - start, 3))

    def _cause(self, error: OSError) -> str:
        kept = f"the one from step {self.saved_step} is kept" if self.saved_step else "there is no earlier one"
        why = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        return f"cannot write a checkpoint in {self.store.folder}: {why}; {kept}."
