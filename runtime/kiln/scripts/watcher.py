"""Turns what a script does into its run's events, and decides cuDNN's autotuning from the shapes that it sees."""

import fcntl
import math
import os
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.errors import print_stderr
from kiln.integrations.callback import OF_VALIDATION, Reporter
from kiln.launch.rank import LAST_STEP, SWITCHES
from kiln.observe.events import REPORT_TO, TrainingBegan
from kiln.plan.script import shapes_vary
from kiln.scripts.models import instances_of

_SECONDS_BETWEEN_EVENTS = 0.1
"""Faster steps share an event, or writing them would cost over 1% of the time."""
_FIRST_STEPS = 100
"""Each of these has an event, so that a short run has a curve."""
_MOST_LOSSES = 4096
_STEPS_TO_TAKE_OVER = 16
"""Steps are those of the first optimizer, until another has taken this many without it."""

_DETERMINISM = "the script asks for deterministic kernels, and a search picks them by time"
_WORDS_OF_A_LOSS = {"loss", "losses", "train", "training", "total", "batch", "step", "iter"}


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK") or 0), 1


@dataclass
class _Step:
    losses: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_LOSSES))
    logged_loss: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    is_logged: bool = False
    is_logged_early: bool = False
    """Its loss was logged before its backward pass."""
    lr: Any = 0.0
    samples: int = 0
    waited: float = 0.0
    epoch: int = 1
    ended_at: float = 0.0


class Watcher:
    """A finished step stays open until the next one ends, since scripts log after `optimizer.step()`.

    It stands by while a callback reports, and then adds only the wait for data.
    """

    def __init__(self) -> None:
        self._reporter: Reporter | None = None
        self._pid, self._world_size = os.getpid(), 1
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._first_step, self._step, self._epoch = 0, 0, 0
        self._steps_of_others = 0
        self._running, self._finished = _Step(), _Step()
        self._is_open = self._has_backward = self._has_loader = False
        self._has_optimizer: bool | None = None
        self._loss_name: str | None = None
        """What the script logs its loss as. From then on, the curve has only those values."""
        self._scaled: tuple[Any, Any] = (None, None)
        self._batch_size, self._samples, self._train_samples = 0, 0, 0
        self._waits: dict[int, float] = {}
        self._waited, self._begins_epoch, self._due_at = 0.0, False, 0.0

    @property
    def _stands_by(self) -> bool:
        return Reporter.current is not None and Reporter.current is not self._reporter

    def add_batch(self, source: object, samples: int, seconds: float, *, first_of: Any = None) -> None:
        """It counts once a backward pass follows, which tells it from a validation batch."""
        is_read_ahead = id(source) in self._waits
        self._begins_epoch = first_of is not None or (self._begins_epoch and is_read_ahead)
        self._waits[id(source)], self._batch_size, self._has_loader = seconds, samples, source is not None
        if not self._reporter and isinstance(first_of, Sized):
            with suppress(TypeError, NotImplementedError):  # an iterable dataset may refuse
                self._train_samples = len(first_of)

    def note_scaling(self, loss: Any, scaled: Any) -> None:
        if isinstance(loss, Tensor):
            self._scaled = id(scaled), loss.detach()

    def add_loss(self, loss: Tensor) -> None:
        waited, (scaled, unscaled) = sum(self._waits.values()), self._scaled
        self._waits.clear()
        self._scaled = None, None
        if self._stands_by:
            assert Reporter.current
            Reporter.current.waited += waited
            return
        self._has_backward = True
        loss = unscaled if id(loss) == scaled else loss.detach()
        self._running.losses.append(loss.item() if loss.is_cpu else _kept(loss))
        self._running.samples += self._batch_size
        self._running.waited += waited
        self._epoch += self._begins_epoch
        self._batch_size, self._begins_epoch = 0, False

    def drop_losses(self) -> None:
        self._running.losses.clear()

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._optimizers and not self._stands_by:
            self._first_step = self._step = max(self._step, _steps_taken(optimizer))

    def after_step(self, optimizer: Optimizer, holders: Sequence[nn.Module]) -> None:
        if self._stands_by:
            return
        if not self._reporter:
            self._begin(holders)
        self._has_optimizer, losses = True, self._running.losses
        if isinstance(optimizer, torch.optim.LBFGS) and losses:  # the later ones are of its line search
            losses = self._running.losses = deque([losses[0]])
        if number := self._number_of(optimizer):
            self._steps_of_others += bool(losses)
            if losses:
                self._finished.metrics[f"loss_{number + 1}"] = list(losses)
                losses.clear()
        elif losses or not self._has_backward:  # or this is a wrapper, whose inner optimizer has just stepped
            self._steps_of_others = 0
            self._end_step(optimizer.param_groups[0].get("lr", 0))

    def log(self, values: Mapping[str, Any], *, is_from_tensorboard: bool = False) -> None:
        if self._stands_by and is_from_tensorboard:  # the callback has the same values
            return
        scores = {OF_VALIDATION.sub("", name): value for name, value in values.items() if OF_VALIDATION.search(name)}
        others = {name: value for name, value in values.items() if not OF_VALIDATION.search(name)}
        if self._stands_by:
            assert Reporter.current
            Reporter.current.add(others, scores)
            return
        if not is_from_tensorboard and "loss" in others:
            self._loss_name = "loss"
            if self._has_optimizer is None:
                self._has_optimizer = bool(instances_of(Optimizer))
            if not self._has_optimizer:  # the script updates the weights by hand
                self._begin([])
                self._end_step(others.get("lr", 0))
        self._loss_name = self._loss_name or next(filter(_is_a_loss, others), None)
        step = self._finished if self._is_open and not self._running.losses else self._running
        if self._loss_name in others:
            step = self._running if self._finished.is_logged_early else step
            step.is_logged_early = step is self._running and not step.losses
            step.logged_loss = _kept(others.pop(self._loss_name))
        step.metrics |= {name: _kept(value) for name, value in others.items()}
        step.scores |= {name: _kept(value) for name, value in scores.items()}
        step.is_logged |= bool(others or scores)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._due_at = 0
        self._close_step()
        if self._reporter:
            self._reporter.finished(self._step)
        elif Reporter.current:  # an error has ended its loop
            Reporter.current.flush()

    def _begin(self, holders: Sequence[nn.Module]) -> None:
        if self._reporter:
            return
        rank, self._world_size = rank_and_world_size()
        sizes = {module: sum(weight.numel() for weight in module.parameters()) for module in holders}
        # Of a model and its wrappers, which have the same weights, the innermost has the name.
        model = max(sizes, key=lambda module: (sizes[module], _is_own_class(module)), default=None)
        began = TrainingBegan(
            step=self._step,
            model="the model" if model is None else type(model).__name__,
            parameters=max(sizes.values(), default=0),
            train_samples=self._train_samples,
            steps=0,
            batch_size=self._running.samples * self._world_size,
            is_watched=True,
        )
        self._pid, self._reporter = os.getpid(), Reporter(began, is_global_zero=rank == 0 and _is_only_reporter())

    def _number_of(self, optimizer: Optimizer) -> int:
        """0 for the one whose steps are the run's."""
        if self._optimizers and self._optimizers[0]() is optimizer:
            return 0
        if self._steps_of_others >= _STEPS_TO_TAKE_OVER:
            self._optimizers.clear()
        self._optimizers = [each for each in self._optimizers if each() is not None]
        if weakref.ref(optimizer) not in self._optimizers:
            self._optimizers.append(weakref.ref(optimizer))
        return self._optimizers.index(weakref.ref(optimizer))

    def _end_step(self, lr: Any) -> None:
        self._close_step()
        self._step += 1
        if not self._has_loader:  # the model's input is watched only at first
            self._running.samples = self._running.samples or self._finished.samples
        self._finished, self._running, self._is_open = self._running, _Step(), True
        self._finished.epoch = max(1, self._epoch)
        self._finished.lr, self._finished.ended_at = _kept(lr) if lr is not None else 0, time.time()

    def _close_step(self) -> None:
        if not (self._is_open and self._reporter):
            return
        step, self._is_open = self._finished, False
        self._samples, self._waited = self._samples + step.samples, self._waited + step.waited
        is_due = step.ended_at >= self._due_at or self._step - self._first_step <= _FIRST_STEPS
        if not (is_due or step.is_logged or step.logged_loss is not None):
            return
        self._due_at = step.ended_at + _SECONDS_BETWEEN_EVENTS
        reporter, metrics = self._reporter, {name: _total(value) for name, value in step.metrics.items()}
        reporter.stepped(self._step)
        if self._loss_name and step.logged_loss is None:
            reporter.add(metrics, {})
        else:
            loss = _total(list(step.losses)) if step.logged_loss is None else step.logged_loss
            reporter.waited, samples = self._waited, self._samples * self._world_size
            reporter.logged(self._step, step.epoch, loss, step.lr, metrics, samples=samples, at=step.ended_at)
            self._samples, self._waited = 0, 0.0
        if step.scores:
            reporter.validated(self._step, step.epoch, step.scores)


def _is_only_reporter() -> bool:
    """Of processes that train side by side with no ranks, as in Hogwild or a sweep, the first has the curve."""
    try:
        fcntl.flock(os.open(os.environ[REPORT_TO], os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _steps_taken(optimizer: Optimizer) -> int:
    """Before this start. Adam's state has the number. For others, a resumed run goes on from its last event."""
    state = next(iter(optimizer.state.values()), None)
    if isinstance(state, dict) and "step" in state:
        return int(state["step"])
    is_resumed = state or "resuming" in os.environ.get(SWITCHES, "").split()
    return int(os.environ.get(LAST_STEP) or 0) if is_resumed else 0


def _is_own_class(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.") or isinstance(module, nn.Sequential)


def _is_a_loss(tag: str) -> bool:
    words = set(re.findall(r"[a-z0-9]+", tag.lower()))
    return "loss" in words and words <= _WORDS_OF_A_LOSS


def _kept(value: Any) -> Any:
    """The script may change a tensor in place before it is read."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _total(value: Any) -> Any:
    """The gradient is that of the sum of a step's losses."""
    if not isinstance(value, list):
        return value
    if len(value) > 1 and all(isinstance(each, Tensor) for each in value):
        return torch.stack([each.reshape(()).to(value[0].device) for each in value]).sum()
    return sum(value[1:], value[0]) if value else math.nan


class ShapeWatcher:
    """cuDNN searches for kernels at each new shape, which takes many times as long as the step."""

    def __init__(self) -> None:
        self._shapes: set[torch.Size] = set()
        self._batches, self._is_decided = 0, False
        self._when_set("benchmark", lambda _: setattr(self, "_is_decided", True))
        self._when_set("deterministic", lambda is_on: self._turn_off(_DETERMINISM) if is_on else None)

    def _when_set(self, name: str, react: Callable[[bool], object]) -> None:
        switch = vars(type(torch.backends.cudnn))[name]
        setter = switch.setter

        def set_for_script(value: bool) -> None:
            react(value)
            setter(value)

        switch.setter = set_for_script

    def _turn_off(self, reason: str) -> None:
        if not self._is_decided:
            torch.backends.cudnn.benchmark = False
            if rank_and_world_size()[0] == 0:
                print_stderr(f"cudnn-autotune is now off: {reason}")

    def see(self, tensor: Tensor | None) -> None:
        if self._is_decided or tensor is None:
            return
        if torch.are_deterministic_algorithms_enabled():
            self._turn_off(_DETERMINISM)
        self._shapes.add(tensor.shape)
        self._batches += 1
        if shapes_vary(len(self._shapes), self._batches):
            seen = f"{self._batches} batches had {len(self._shapes)} shapes"
            self._turn_off(f"{seen}, and each needs a search of its own")
