"""Attaches the watcher and the tuner to torch and the training libraries, as a script imports them.

This runs within the script's own imports, so it must not import any module of ours that imports torch.
"""

import atexit
import os
import time
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing
from functools import wraps
from itertools import count
from pathlib import PurePath
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, dataloader

from kiln.integrations.callback import OF_VALIDATION, never_failing
from kiln.launch.rank import SWITCHES, TUNING, script_hooks
from kiln.observe.events import REPORT_TO
from kiln.scripts.models import ModelFinder, first_tensor, keep_replicas_plain
from kiln.scripts.watcher import ShapeWatcher, Watcher

if TYPE_CHECKING:
    from kiln.scripts.tuner import Tuner


class Hooks:
    """Passes on what the script does. Each part is None unless it was asked for."""

    def __init__(self) -> None:
        self.watcher = Watcher() if os.environ.get(REPORT_TO) else None
        self.shapes = ShapeWatcher() if "watch-shapes" in os.environ.get(SWITCHES, "").split() else None
        self.models = ModelFinder(self.model_called, keeps_watching=bool(os.environ.get(TUNING)))
        self.needs_eager_backward = False
        """The script differentiates a graph twice, which a compiled one does not allow."""
        self._tuner: Tuner | None = None
        self._has_loader = False

    @property
    def tuner(self) -> "Tuner | None":
        if self._tuner is None and (asked := os.environ.get(TUNING)):
            from kiln.scripts.tuner import Tuner

            self._tuner = Tuner(asked, self.models, lambda: self.needs_eager_backward)
        return self._tuner

    def before_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self.watcher:
            self.watcher.before_step(optimizer)
        if self.tuner:
            self.tuner.before_step(optimizer, has_closure=any((*arguments[1:], options.get("closure"))))

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        models = self.models.after_step(optimizer, is_needed=not self._has_loader)
        if self.watcher:
            self.watcher.after_step(optimizer, models)
        if self.tuner:
            self.tuner.after_step(optimizer)

    def before_backward(self, tensors: Any, gradients: Any = None, *_: object, **options: Any) -> None:
        is_plain = gradients is None and options.get("grad_tensors") is None
        if self.watcher and is_plain and isinstance(tensors, Tensor) and tensors.numel() == 1:
            self.watcher.add_loss(tensors)

    def batch_read(self, source: object, batch: Any, seconds: float, *, samples: int, first_of: Any) -> None:
        """`samples` is 0 if only the batch can tell. `first_of` is the dataset, in the first batch of an epoch."""
        tensor = first_tensor(batch)
        if self.shapes:
            self.shapes.see(tensor)
        if torch.is_grad_enabled():
            self._has_loader = True
            if self.watcher:
                self.watcher.add_batch(source, samples or _length(tensor), seconds, first_of=first_of)

    def model_called(self, inputs: Any) -> None:
        """Without a data loader, the model's input stands for the batch."""
        if not self._has_loader:
            tensor = first_tensor(inputs)
            if self.shapes:
                self.shapes.see(tensor)
            if self.watcher:
                self.watcher.add_batch(None, _length(tensor), 0)


def _length(tensor: Tensor | None) -> int:
    return 0 if tensor is None else len(tensor)


_installed: list[Hooks] = []


def watcher() -> Watcher | None:
    return _installed[0].watcher if _installed else None


def watched(batches: Generator[tuple[int, Any], None, None], dataset: Any) -> Iterator[Any]:
    """For `kiln.loader`, which gives each batch with its number of samples."""
    hook = _as_hook(_installed[0].batch_read) if _installed else None
    with closing(batches):
        for number in count():
            began = time.perf_counter()
            with script_hooks.paused():
                samples, batch = next(batches, (None, None))
            if samples is None:
                return
            if hook:
                hook(batches, batch, time.perf_counter() - began, samples=samples, first_of=None if number else dataset)
            yield batch


def after_import(module: ModuleType) -> None:
    if module is torch:
        _attach_to_torch(Hooks())
    elif found := watcher():
        if module.__name__.endswith(".writer"):
            _attach_to_tensorboard(module.FileWriter, found)
        elif module.__name__.startswith("transformers"):
            _call_before(module.Trainer, "train", _add_transformers_callback)
        else:
            _call_before(module.Trainer, "fit", _add_lightning_callback)


def _as_hook(function: Callable[..., Any]) -> Callable[..., None]:
    """It is skipped within our own steps, and where the script's code is traced and not run."""
    guarded = never_failing(function)

    def hook(*arguments: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or not script_hooks.are_on:
            return
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            guarded(*arguments, **options)

    return hook


def _call_before(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """For what has no public hook."""
    original, hook = getattr(owner, name), _as_hook(function)

    @wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        hook(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def _attach_to_torch(hooks: Hooks) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    _installed.append(hooks)
    register_optimizer_step_pre_hook(_as_hook(hooks.before_step))
    register_optimizer_step_post_hook(_as_hook(hooks.after_step))
    keep_replicas_plain(nn.Module)
    _attach_to_loaders(hooks)
    if hooks.watcher:
        _call_before(torch.autograd, "backward", hooks.before_backward)
        _attach_to_scaler(torch.amp.GradScaler, hooks.watcher)
        atexit.register(never_failing(hooks.watcher.close))
    if os.environ.get(TUNING):

        def note_reuse(*arguments: Any, **options: Any) -> None:
            is_kept = any(each is True for each in arguments) or options.get("retain_graph")
            hooks.needs_eager_backward |= bool(is_kept or options.get("create_graph"))

        def note_workers(loader: Any, *arguments: Any, **options: Any) -> None:
            from kiln.scripts.loaders import note_arguments

            note_arguments(loader, arguments, options)

        _call_before(torch.autograd, "backward", note_reuse)
        _call_before(torch.autograd, "grad", note_reuse)
        _keep_gradients_contiguous()
        _call_before(dataloader.DataLoader, "__init__", note_workers)
        _call_before(
            dataloader._BaseDataLoaderIter, "__init__", lambda *both: hooks.tuner and hooks.tuner.tune_loader(*both)
        )


def _keep_gradients_contiguous() -> None:
    """`autograd.grad` returns them in the layout of the activations, and the script may call `view()` on them."""
    original = torch.autograd.grad

    def contiguous(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided  # and not one that a compiler traces
        return tensor.contiguous() if is_plain and tensor.ndim == 4 else tensor

    @wraps(original)
    def grad(*arguments: Any, **options: Any) -> Any:
        gradients = original(*arguments, **options)
        is_the_scripts = not torch.compiler.is_compiling() and script_hooks.are_on
        return tree_map_only(Tensor, contiguous, gradients) if is_the_scripts else gradients

    torch.autograd.grad = grad


def _samples_in_batch(iterator: Any) -> int:
    """The first dimension may be of channels, time steps or a graph's nodes, so the sampler is asked where it knows."""
    sampler = iterator._index_sampler
    if type(sampler) is not BatchSampler or not isinstance(sampler.sampler, Sized):
        return 0
    return max(0, min(sampler.batch_size, len(sampler.sampler) - sampler.batch_size * (iterator._num_yielded - 1)))


def _attach_to_loaders(hooks: Hooks) -> None:
    original = dataloader._BaseDataLoaderIter.__next__

    @_as_hook
    def hook(iterator: Any, batch: Any, seconds: float) -> None:
        dataset = iterator._dataset if iterator._num_yielded == 1 else None
        hooks.batch_read(iterator, batch, seconds, samples=_samples_in_batch(iterator), first_of=dataset)

    @wraps(original)
    def timed(iterator: Any) -> Any:
        began = time.perf_counter()
        batch = original(iterator)
        hook(iterator, batch, time.perf_counter() - began)
        return batch

    dataloader._BaseDataLoaderIter.__next__ = timed  # type: ignore[method-assign, assignment]


def _attach_to_scaler(scaler: Any, found: Watcher) -> None:
    original, hook = scaler.scale, _as_hook(found.note_scaling)

    @wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        hook(outputs, scaled)
        return scaled

    scaler.scale = scale
    _call_before(scaler, "update", lambda *_, **__: found.drop_losses())  # of a step that it has skipped


def _attach_to_tensorboard(file_writer: Any, found: Watcher) -> None:
    """Each value is taken on its way to the file, which may be anywhere and is flushed only every two minutes."""

    def take(writer: Any, summary: Any, *_: object, **__: object) -> None:
        values = getattr(summary, "value", ())
        scalars = {each.tag: each.simple_value for each in values if each.HasField("simple_value")}
        scalars |= {each.tag: each.tensor.float_val[0] for each in values if len(each.tensor.float_val) == 1}
        if scalars:
            folder = PurePath(writer.get_logdir()).name
            found.log({_full_tag(tag, folder): value for tag, value in scalars.items()}, is_from_tensorboard=True)

    _call_before(file_writer, "add_summary", take)


def _full_tag(tag: str, folder: str) -> str:
    """`add_scalars`, and a writer for each split, tell curves of one tag apart by their folders alone."""
    if (split := folder.removeprefix(f"{tag.replace('/', '_')}_")) != folder:
        return f"{tag}/{split}"
    is_held_out = folder.lower() in ("val", "valid", "validation", "eval", "test")
    return f"{folder}/{tag}" if is_held_out and not OF_VALIDATION.search(tag) else tag


def _add_transformers_callback(trainer: Any, *_: object, **__: object) -> None:
    from kiln.integrations.transformers import KilnCallback

    if not any(isinstance(each, KilnCallback) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(KilnCallback(metrics_only=True))


def _add_lightning_callback(trainer: Any, *_: object, **__: object) -> None:
    from kiln.integrations import lightning

    is_known = isinstance(trainer, vars(lightning)["pl"].Trainer)  # a script may import both of its packages
    if is_known and not any(isinstance(each, lightning.KilnCallback) for each in trainer.callbacks):
        trainer.callbacks.append(lightning.KilnCallback(metrics_only=True))
