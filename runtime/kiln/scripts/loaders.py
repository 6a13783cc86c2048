"""Gives a script's data loader workers and pinned memory, where it has not chosen them itself."""

import inspect
import pickle
import statistics
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from kiln.data.batch import random_state, random_state_kept
from kiln.data.loader import read_in_processes
from kiln.errors import print_stderr
from kiln.integrations.callback import never_failing
from kiln.launch.rank import script_hooks
from kiln.plan import Choice, Workload
from kiln.plan.compute import CLEAR_GAIN
from kiln.plan.data_loading import pin_memory, prefetch, shared_memory
from kiln.plan.inputs import PlanInputs
from kiln.plan.script import is_wanted, script_workers
from kiln.scripts.state import Unforkable, parts_of, state_of
from kiln.settings import Settings
from kiln.tasks.models.layers import first_line

_BATCHES_SEEN = 8
"""The script's own process reads these first, which shows what reading does and costs."""
_BATCHES_TIMED = 16
_MOST_MARKS = 512
"""Of each attribute, since the dataset is looked at for every batch."""

_SIGNATURE = inspect.signature(DataLoader.__init__)
_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def note_arguments(loader: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """`num_workers=0` is the script's choice, and the same value by default is not."""
    _given[loader] = {*list(_SIGNATURE.parameters)[1 : 1 + len(arguments)], *options}


@dataclass
class _Known:
    """About one loader, across its epochs."""

    workers: Choice[int] | None = None
    inputs: PlanInputs | None = None
    is_random: bool = False
    is_timed: bool = False
    reading: list[float] = field(default_factory=list)
    alone: list[float] = field(default_factory=list)
    """Seconds from batch to batch, without workers and with them."""
    helped: list[float] = field(default_factory=list)


class LoaderTuner:
    def __init__(
        self,
        settings: Settings,
        inputs: Callable[[torch.device, Workload], PlanInputs],
        announce: Callable[[str, Mapping[str, Choice[Any]]], None],
    ) -> None:
        self._settings, self._inputs, self._announce = settings, inputs, announce
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()

    def begin_epoch(self, iterator: Any, loader: DataLoader[Any]) -> None:
        """Before torch sets the iterator up."""
        if type(loader.dataset).__module__.startswith("kiln."):
            return
        subject, choices = f"the loader of {type(loader.dataset).__name__}", dict[str, Choice[Any]]()
        was_pinned = loader.pin_memory
        if is_wanted(self._settings, "pin_memory") and (choice := self._pin(loader)).applies:
            choices["pin_memory"] = choice
        if loader not in self._known:
            self._known[loader] = _Known()
            if is_wanted(self._settings, "workers") and (reason := _obstacle(loader)):
                choices["workers"] = self._known[loader].workers = Choice(loader.num_workers, reason)
            self._announce(subject, choices)
        elif loader.pin_memory != was_pinned:  # the script had only looked at a batch, before it used the GPU
            self._announce(subject, choices)
        known = self._known[loader]
        if (
            is_wanted(self._settings, "workers")
            and not loader.num_workers
            and (not known.workers or known.workers.value)
        ):
            epoch = Epoch(iterator, known, self._inputs, lambda choice: self._announce(subject, {"workers": choice}))
            iterator._next_data = epoch.next_batch

    def _pin(self, loader: DataLoader[Any]) -> Choice[bool]:
        choice = pin_memory(self._inputs(_device(), Workload()))
        if choice.applies and "pin_memory" in _given.get(loader, {"pin_memory"}):
            return Choice(loader.pin_memory, "the script sets its own")
        if choice.value:
            _pin_only_what_can_be()
            loader.pin_memory = True
        return choice


@cache
def _pin_only_what_can_be() -> None:
    """torch raises at a tensor that is sparse or already on the GPU, and when the host has no pages left to lock."""
    module: Any = torch.utils.data._utils.pin_memory
    original = module.pin_memory

    def pin(data: Any, *arguments: Any) -> Any:
        try:
            return data if isinstance(data, Tensor) and not data.is_cpu else original(data, *arguments)
        except Exception:
            return data

    module.pin_memory = pin


def _device() -> torch.device:
    """A script that has not used the GPU by its first batch is taken to train on the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def _obstacle(loader: DataLoader[Any]) -> str | None:
    samplers = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    if loader.num_workers or "num_workers" in _given.get(loader, {"num_workers"}):
        return "the script sets its own"
    if isinstance(loader.dataset, IterableDataset):
        return "left alone: each worker would repeat an iterable dataset"
    if not all(type(each).__module__.startswith("torch.") or isinstance(each, range | None) for each in samplers):
        return "left alone: workers would read ahead in the script's own sampler"
    if any(getattr(each, "generator", None) for each in samplers):
        return "left alone: workers would draw ahead from the script's own generator"
    return None


def _values_in(batch: Any, depth: int = 3) -> Iterator[Any]:
    """Also within objects, such as a tokenizer's output or a graph."""
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray | np.number | int | float):
            yield leaf
        elif depth and not isinstance(leaf, type):
            yield from _values_in(list(getattr(leaf, "__dict__", {}).values()), depth - 1)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _same(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if isinstance(one, Tensor) else np.array_equal(one, other)


class Epoch:
    """Takes over the reading of an iterator that has no workers. Its sampler stays, so the order is the script's.

    The indexes of the batches in flight are kept, so that the script's process can take the reading back at any time.
    """

    def __init__(
        self,
        iterator: Any,
        known: _Known,
        inputs: Callable[[torch.device, Workload], PlanInputs],
        announce: Callable[[Choice[int]], None],
    ) -> None:
        self._iterator, self._known = weakref.proxy(iterator), known  # so that a `break` ends the workers
        self._inputs, self._announce = inputs, announce
        self._in_flight: deque[Any] = deque()
        self._batches: Generator[Any, None, None] | None = None
        self._state: list[Any] | None = None
        self._asked_at, self._count = 0.0, 0

    def next_batch(self) -> Any:
        known, now = self._known, time.perf_counter()
        if self._count > 1 and not known.is_timed:  # the first steps warm up
            (known.helped if self._batches else known.alone).append(now - self._asked_at)
        self._asked_at, self._count = now, self._count + 1
        if self._batches:
            never_failing(self._review)()
        batch = self._from_workers() if self._batches else self._read_here()
        return torch.utils.data._utils.pin_memory.pin_memory(batch) if self._iterator._pin_memory else batch

    def _read_here(self) -> Any:
        known, fetch = self._known, self._iterator._dataset_fetcher.fetch
        indexes = self._in_flight.popleft() if self._in_flight else self._iterator._next_index()
        if (known.workers and not known.workers.value) or not script_hooks.are_on:
            return fetch(indexes)
        before = never_failing(self._look)()
        began = time.perf_counter()
        batch = fetch(indexes)
        known.reading.append(time.perf_counter() - began)
        never_failing(self._consider)(before, indexes, batch)
        return batch

    def _look(self) -> tuple[list[Any], bytes]:
        state = random_state()
        return self._dataset_state(), pickle.dumps([state["python"], state["numpy"], state["torch"].numpy()])

    def _dataset_state(self) -> list[Any]:
        fetcher = self._iterator._dataset_fetcher
        parts = *parts_of(fetcher.dataset), *parts_of(fetcher.collate_fn)
        return [mark for part in parts for mark in islice(state_of(part), _MOST_MARKS)]

    def _consider(self, before: tuple[list[Any], bytes], indexes: Any, batch: Any) -> None:
        known, (state, drawn) = self._known, self._look()
        known.is_random |= drawn != before[1]
        values = list(_values_in(batch))
        tensors = [each for each in values if isinstance(each, Tensor)]
        held = next((mark for mark in (*state, *state_of(tensors)) if isinstance(mark, Unforkable)), None)
        if held or state != before[0] or self._state not in (None, state):
            self._give_up(f"left alone: the dataset {f'holds {held}' if held else 'has state that changes'}")
            return
        self._state = state
        if not known.workers and len(known.alone) >= _BATCHES_SEEN:
            size = sum(each.nbytes for each in values if isinstance(each, np.ndarray) or _is_dense(each))
            known.inputs = self._inputs(_device(), Workload(batch_bytes=size, read_in_processes=True))
            waiting = statistics.median(known.reading) / statistics.median(known.alone)
            known.workers = script_workers(known.inputs, waiting=waiting, is_random=known.is_random)
            known.is_timed = not (known.workers.value and known.workers.is_auto)
            if known.is_timed:
                self._announce(known.workers)
        if known.workers and known.workers.value and known.inputs:
            self._start(known.inputs, known.workers.value, indexes, values)

    def _start(self, inputs: PlanInputs, workers: int, indexes: Any, expected: list[Any]) -> None:
        """Their first batch is the one that has just been read here, and must be the same."""
        fetch, sampled, in_flight = self._iterator._dataset_fetcher.fetch, self._iterator._sampler_iter, self._in_flight

        def steps() -> Iterator[Any]:
            yield (indexes,)  # in a tuple, since torch would take a list for a batch of its own
            for each in sampled:
                in_flight.append(each)
                yield (each,)

        batches = read_in_processes(
            lambda step: fetch(step[0]),
            steps(),
            workers=workers,
            prefetch=prefetch(inputs).value,
            piped=not shared_memory(inputs).value,
            seed=self._iterator._base_seed,
        )
        self._batches = batches
        try:
            with script_hooks.paused(), random_state_kept():
                values = list(_values_in(next(batches)))
            if not self._known.is_random and not (len(values) == len(expected) and all(map(_same, values, expected))):
                self._give_up("left alone: a worker reads other values than the script's own process")
        except Exception as error:
            self._give_up(f"left alone: {first_line(error)}")

    def _from_workers(self) -> Any:
        assert self._batches
        try:
            with script_hooks.paused():
                batch = next(self._batches)
        except StopIteration:
            raise
        except Exception as error:  # if the fault is the script's own, reading here raises it
            print_stderr(f"warning: the data loader's workers failed, and it goes on without: {first_line(error)}")
            self._give_up("left alone: they have failed")
            return self._read_here()
        self._in_flight.popleft()
        return batch

    def _review(self) -> None:
        known = self._known
        if self._dataset_state() != self._state:
            self._give_up("left alone: the script changes the dataset within an epoch")
        elif known.workers and not known.is_timed and len(known.helped) >= _BATCHES_TIMED:
            known.is_timed, gain = True, statistics.median(known.alone) / statistics.median(known.helped)
            measured = f"measured {gain:.2f}× the speed without them"
            if gain > CLEAR_GAIN:
                self._announce(Choice(known.workers.value, f"{known.workers.reason}; {measured}"))
            else:
                self._give_up(measured)

    def _give_up(self, reason: str) -> None:
        if self._batches:
            self._batches.close()
        self._batches, self._known.workers, self._known.is_timed = None, Choice(0, reason), True
        self._announce(Choice(0, reason))
