"""Checkpoints: counters, and model and optimizer state by parameter name, whatever wraps or shards them.

Each is written as safetensors and JSON, atomically, with its checksum, off the training thread.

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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.checkpoints import STATE, SUMS, CheckpointDir, digest_of
from kiln.console import phase
from kiln.data.batch import random_state, set_random_state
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

_MACHINE_SPECIFIC = {"params", "param_names", "fused", "foreach", "capturable"}

_REST = "rest-of-state"
"""The hyphen keeps it from clashing with an object's name, which is a keyword argument."""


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


@dataclass(kw_only=True)
class TrainState:
    """Covers the whole run, across resumes. A checkpoint holds it as JSON."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    seconds_before_tokens: float = 0.0
    """The part of `train_seconds` that `tokens` does not cover, since older checkpoints hold no token count."""
    data_wait_seconds: float = 0.0
    unreadable: dict[str, str] = field(default_factory=dict)
    """The samples that failed when they were read, and why."""
    validated_step: int = 0
    validated_seconds: float = 0.0
    """`train_seconds` at that step."""
    metrics: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None
    """The one that selects the best weights."""
    best_score: list[float] | None = None
    validations_since_best: int = 0
    first_answers: dict[str, str] = field(default_factory=dict)
    """The task's `sample_answers` before training."""

    def __post_init__(self) -> None:
        if not self.tokens:
            self.seconds_before_tokens = self.train_seconds


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        (model,) = model.children()
    return model


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP keeps a gathered copy, which would miss any change."""
    for module in model.modules():
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()  # type: ignore[operator]


def checkpoint_bytes(model: nn.Module, *, frozen: bool = True) -> int:
    """The weights, and Adam's two moments."""
    return 3 * sum(tensor.numel() * tensor.element_size() for tensor in saved_tensors(model, frozen=frozen).values())


def saved_tensors(model: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    """The model's own tensors, tied ones once."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    tensors = unwrapped(model).state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        # A quantized weight has its scales under its own name.
        owner = tensors.get(name.partition(".weight.")[0] + ".weight", tensor) if ".weight." in name else tensor
        is_frozen = isinstance(owner, nn.Parameter) and not owner.requires_grad
        if isinstance(tensor, Tensor) and (frozen or not is_frozen):
            firsts.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
    return dict(firsts.values())


def copy_weights(model: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    return {name: on_cpu(tensor) for name, tensor in saved_tensors(model, frozen=frozen).items()}


def require_same_weights(model: nn.Module, weights: Mapping[str, Tensor], *, frozen: bool = True) -> None:
    own, needed = saved_tensors(model), saved_tensors(model, frozen=frozen)
    for name in [*needed, *weights]:
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, weights))
        if here != there:
            cause = f"the checkpoint is from another model: {name} is {there} in it, and {here} in this model."
            raise InputError(cause, "use the model that wrote it, or start over with --fresh.")


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    reshard(model)
    own = saved_tensors(model)
    for name, tensor in weights.items():
        copy_into(own[name], tensor)


@torch.no_grad()
def copy_into(own: Any, whole: Tensor) -> Tensor:
    """A tensor that FSDP has sharded takes only this rank's rows, so no rank reads or holds the others."""
    if (mesh := getattr(own, "device_mesh", None)) is not None:
        rows, rank = -(-len(whole) // mesh.size()), mesh.get_local_rank()
        own.to_local().copy_(whole[rank * rows : (rank + 1) * rows])
    else:
        own.copy_(whole)
    return own


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    document, names = optimizer.state_dict(), [name for name, _ in _named_parameters(optimizer, model)]
    return portable({names[place]: state for place, state in document["state"].items()}, document["param_groups"])


def portable(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    kept = [{key: value for key, value in group.items() if key not in _MACHINE_SPECIFIC} for group in groups]
    return {"state": state, "groups": kept}


def groups_with(saved: dict[str, Any], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(saved["groups"]) != len(groups):
        raise InputError(
            "the checkpoint is from another optimizer.", "use the optimizer that wrote it, or start over with --fresh."
        )
    return [own | theirs for own, theirs in zip(groups, saved["groups"], strict=True)]


def load_optimizer(optimizer: Optimizer, model: nn.Module, saved: dict[str, Any]) -> None:
    state = {
        place: {key: _like(parameter, value) for key, value in saved["state"][name].items()}
        for place, (name, parameter) in enumerate(_named_parameters(optimizer, model))
        if name in saved["state"]
    }
    groups = groups_with(saved, optimizer.state_dict()["param_groups"])
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _like(parameter: Tensor, value: Any) -> Any:
    """Fused optimizers read a weight and its moments in memory order, so their memory formats must match."""
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return copy_into(torch.zeros_like(parameter, dtype=value.dtype), value)
    return value


def _named_parameters(optimizer: Optimizer, model: nn.Module) -> list[tuple[str, Tensor]]:
    names = {id(tensor): name for name, tensor in saved_tensors(model).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [(names.get(id(parameter), f"#{place}"), parameter) for place, parameter in enumerate(parameters)]


class StatefulObjects:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, kept in objects.items():
            if not isinstance(kept, dict) and not hasattr(kept, "load_state_dict"):
                raise InputError(f"{name} has no state_dict, and cannot be saved.", "keep plain values in a dict.")
        self._models = {name: kept for name, kept in objects.items() if isinstance(kept, nn.Module)}
        self._others = {name: kept for name, kept in objects.items() if name not in self._models}
        self._named = nn.ModuleDict({name: unwrapped(model) for name, model in self._models.items()})
        self.size = checkpoint_bytes(self._named)
        pack({name: self._state_of(kept) for name, kept in self._others.items()}, {})  # fails before training

    def snapshot(self, step: int, position: dict[str, Any], *, ends_epoch: bool) -> Checkpoint:
        rest: dict[str, Tensor] = {}
        others = {name: self._state_of(kept) for name, kept in self._others.items()}
        # The loop may be in the middle of gradient accumulation.
        gradients = {name: weight.grad for name, weight in self._named.named_parameters() if weight.grad is not None}
        document = pack({"objects": others, "position": position, "gradients": gradients}, rest)
        files = {name: copy_weights(model) for name, model in self._models.items()} | {_REST: rest}
        return Checkpoint(step=step, tensors=files, state={"loop": document}, score=[] if ends_epoch else None)

    def restore(self, snapshot: Checkpoint) -> dict[str, Any]:
        """Returns the loop's position."""
        saved = unpack(snapshot.state["loop"], snapshot.tensors[_REST]) if "loop" in snapshot.state else {"objects": {}}
        names = sorted({*snapshot.tensors, *saved["objects"]} - {_REST})
        if "position" not in saved or names != sorted({*self._models, *self._others}):
            cause = f"the checkpoint is from a different loop, which saved {', '.join(names)}."
            raise InputError(cause, "pass the same objects under the same names, or use another folder.")
        for name, model in self._models.items():
            require_same_weights(model, snapshot.tensors[name])
            load_weights(model, snapshot.tensors[name])
        for name, kept in self._others.items():
            if isinstance(kept, Optimizer):
                load_optimizer(kept, self._named, saved["objects"][name])
            elif isinstance(kept, dict):
                kept.update(saved["objects"][name])
            elif saved["objects"][name]:  # a scaler that was off has none
                kept.load_state_dict(saved["objects"][name])
        for name, gradient in saved["gradients"].items():
            weight = self._named.get_parameter(name)
            weight.grad = torch.empty_like(weight).copy_(gradient)
        return saved["position"]

    def _state_of(self, kept: Any) -> Any:
        if isinstance(kept, Optimizer):
            return optimizer_state(kept, self._named)
        return kept if isinstance(kept, dict) else kept.state_dict()


def device_random_state() -> dict[str, Any]:
    return random_state() | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_device_random_state(saved: dict[str, Any]) -> None:
    set_random_state(saved)
    if "cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])
