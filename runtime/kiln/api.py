"""The public Python API, for notebooks and custom training loops."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from kiln.checkpoints.store import (
    Checkpoint,
    CheckpointStore,
    CheckpointWriter,
    StatefulObjects,
    device_random_state,
    set_device_random_state,
)
from kiln.data.batch import DatasetSource, random_state_kept
from kiln.data.loader import read_in_processes
from kiln.data.sampler import BatchIndexes, BatchSampler, sequential_batches, shard_for_rank
from kiln.errors import Finding, InputError, print_stderr
from kiln.integrations.callback import never_failing
from kiln.jobs.shutdown import notifying
from kiln.launch.rank import is_main_process
from kiln.observe.events import Noted, Stream
from kiln.observe.terminal import Terminal, plan_table
from kiln.plan import Choice, Measurements, Plan, make_plan
from kiln.plan.data_loading import fit_in_shared_memory
from kiln.plan.inputs import merge_plans
from kiln.run_files import CHECKPOINTS
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.rundir.records import TrainingRecord
from kiln.scripts.hooks import watched, watcher
from kiln.settings import Settings
from kiln.settings.resolve import applicable_to, settings_from_keywords
from kiln.signals import Paused, Stopped, StopSignal
from kiln.storage import Bucket
from kiln.sync.session import SyncProcess, finish_upload, require_writable
from kiln.system import environment
from kiln.system.environment import runs_folder
from kiln.system.machine import free_shm_bytes
from kiln.tasks import Defaults, SamplePreview, Task
from kiln.tasks.models.layers import size_of_model
from kiln.trainer.device import Device, autocast, to_fp32
from kiln.trainer.distributed import init_strategy
from kiln.trainer.session import make_stop_signal, prepare_machine, run_training
from kiln.trainer.torch_compile import compile_in_place

_LEFT_TO_THE_LOOP = (
    "fused_optimizer",
    "micro_batch_size",
    "gradient_checkpointing",
    "shared_memory",
    "readers",
    "cuda_graphs",
)

_OF_TORCHS_WORKERS = ("worker_init_fn", "timeout", "multiprocessing_context")
"""Arguments of DataLoader that only its own worker processes can follow."""
_MOST_DRAWN_AT_ONCE = 10**8

__all__ = ["Defaults", "Resumable", "SamplePreview", "Task", "fit", "get_plan", "loader", "log", "prepare", "scaler"]


def fit(task: Task, **settings: Any) -> dict[str, Any]:
    """Trains a task as `train --task` does, and returns the run's summary.

    Each setting is a keyword: `batch_size=32`. The run folder is `runs/CLASS` by default, and calling `fit` again
    resumes it. Changes to the task's class are not detected, so pass `fresh=True` to start over. It trains on one
    device, or as one rank under torchrun.
    """
    if not isinstance(task, Task):
        raise InputError(f"fit takes a kiln.Task, not {task!r}.", "pass an instance: kiln.fit(MyTask()).")
    environment.prepare()
    chosen = applicable_to("own", settings_from_keywords(settings, os.environ))
    chosen = replace(chosen, task=None, out=chosen.out or runs_folder(type(task).__name__))
    if chosen.shutdown_when:
        raise InputError(
            "fit cannot power the machine off.", "run the program with: train --shutdown-when ended SCRIPT.py"
        )
    try:
        webhook = chosen.notify if is_main_process(0) and not chosen.dry_steps else None
        with notifying(webhook, output_dir_of(chosen)), _syncing(chosen):
            return run_training(chosen, [Terminal(sys.stdout, sys.stderr)], task=task)
    except Stopped as stopped:
        raise as_python_exit(stopped) from None


@contextmanager
def _syncing(settings: Settings) -> Iterator[None]:
    if settings.sync and settings.dry_run and is_main_process(0):
        require_writable(Bucket(settings.sync))
    if not settings.sync or settings.dry_run or not is_main_process(0):
        yield
        return
    record = TrainingRecord(output_dir_of(settings))
    with closing(SyncProcess(record, settings.sync)) as sync:
        with StopSignal().listening(), record.folder.claimed():
            record.open()
            sync.catch_up(fresh=record.folder.is_fresh(settings), allow_changes=settings.allow_changes)
        try:
            yield
        finally:
            with StopSignal().listening():
                error = finish_upload(sync, record, settings)
            if error and not record.is_finished():
                print_stderr(Finding("sync", "warning", error.cause, error.fix))
        if error:
            raise error


def log(**metrics: Any) -> None:
    """Adds numbers or scalar tensors to the latest step of the run: `kiln.log(loss=loss, accuracy=accuracy)`.

    `loss` becomes the loss curve, and names that start with `val_` are a validation. It never waits for the GPU, and
    does nothing outside `train --out`. In a script with no optimizer, each `loss` counts as a step.
    """
    for name, value in metrics.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, SupportsFloat)):
            what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(f"kiln.log takes single numbers, and {name} is {what}.", "pass one, such as its mean.")
    if found := watcher():
        never_failing(found.log)(metrics)


def as_python_exit(stopped: Stopped) -> BaseException:
    print(stopped, file=sys.stderr)
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return (
        KeyboardInterrupt()
        if is_interactive and stopped.signal_number == signal.SIGINT
        else SystemExit(stopped.exit_status)
    )


def get_plan(model: nn.Module, **settings: Any) -> Plan:
    """Runs the start check, then makes the plan, prints it, and applies its process-wide settings, such as TF32.

    Each performance setting is a keyword: `precision="bf16"`. No trial steps are run, so `torch.compile` and
    channels-last stay off unless you pass `compile=True` or `channels_last=True`.
    """
    environment.prepare()
    chosen = settings_from_keywords(settings, os.environ)
    machine = prepare_machine(chosen, out=None)
    plan = make_plan(machine, chosen, Measurements(workload=replace(size_of_model(model), read_in_processes=True)))
    if chosen.compile is None and chosen.compile_mode != "max-autotune":
        plan = replace(plan, compile=Choice(False, "a custom loop is not benchmarked; compile=True turns it on"))
    if chosen.channels_last is None and plan.channels_last.value:
        plan = replace(
            plan, channels_last=Choice(False, "it breaks some uses of view(); channels_last=True turns it on")
        )
    strategy = init_strategy(chosen)
    plan = merge_plans(strategy.all_gather(plan, long_timeout=True), strategy.rank)
    Device(plan)
    if strategy.is_global_zero:
        print(plan_table(plan, without=_LEFT_TO_THE_LOOP), flush=True)
    return plan


def prepare(model: nn.Module, plan: Plan) -> nn.Module:
    """Moves the model to the device, and applies the plan's memory format, mixed precision and `torch.compile`.

    Under torchrun it also wraps the model in DDP. The outputs are fp32, so the loss needs no autocast. Create the
    optimizer after this call. Compiling leaves the names of the weights as they are.
    """
    device = Device(plan)
    if plan.precision.value != "fp32":
        model.forward = partial(_autocast_forward, model, plan)  # a closure would tie a deepcopy to the original
    wrapped = init_strategy().setup_model(model, device, plan.variant, skips_parameters=True)
    if plan.compile.value:
        compile_in_place(model, plan.compile_mode.value)
    return wrapped


def scaler(plan: Plan) -> torch.amp.GradScaler:
    """Returns a gradient scaler, which is enabled only if the plan's precision is fp16."""
    return Device(plan).scaler(plan.variant)


def _autocast_forward(model: nn.Module, plan: Plan, /, *arguments: Any, **options: Any) -> Any:
    with autocast(torch.device(plan.device.value), plan.variant):
        return tree_map_only(Tensor, to_fp32, type(model).forward(model, *arguments, **options))


class TunedLoader:
    """A data loader that follows the plan, and yields batches on the device.

    Each pass is one epoch. Its order and random transforms depend only on `seed` and the epoch. Worker processes pass
    batches through shared memory if they fit, and through pipes if not. Under torchrun, `batch_size` is the global
    batch size, and a batch that does not divide evenly among the ranks repeats a sample.

    It takes the keywords of `DataLoader`, which override the plan, and has its attributes. Unlike that, it shuffles
    by default. A `sampler`, `batch_sampler` or `generator` decides the order, and its batches are not divided among
    the ranks. An iterable dataset, `worker_init_fn`, `timeout` and `multiprocessing_context` leave the order, the
    workers and the ranks to `DataLoader`. An iterable dataset gets workers only if you pass `num_workers`.
    """

    def __init__(
        self,
        dataset: Any,
        plan: Plan,
        *,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        is_iterable = isinstance(dataset, IterableDataset)
        given = {name for name, value in options.items() if value is not None}
        if shuffle is None:
            shuffle = not (is_iterable or given & {"sampler", "batch_sampler"})
        planned = {"num_workers": 0 if is_iterable else plan.workers.value, "pin_memory": plan.pin_memory.value}
        options = planned | {"collate_fn": collate} | options
        try:
            self._torch = DataLoader(dataset, batch_size, shuffle, **options)
        except (TypeError, ValueError) as error:
            raise InputError(f"kiln.loader: {error}", "pass what torch's DataLoader takes.") from None
        self._plan, self._shuffle, self._seed, self._epoch = plan, shuffle, seed, 0
        self._prefetch = (options.get("prefetch_factor") or 0) * self.num_workers or plan.prefetch.value
        sampler = options.get("batch_sampler") or options.get("sampler") or ()
        is_endless = not isinstance(sampler, Sized) or len(sampler) > _MOST_DRAWN_AT_ONCE
        self._is_torchs = is_iterable or is_endless or batch_size is None or any(map(options.get, _OF_TORCHS_WORKERS))
        self.order: BatchSampler | None = None
        if not self._is_torchs:
            self._source = DatasetSource(dataset)
        if batch_size and not self._is_torchs and not given & {"sampler", "batch_sampler", "generator"}:
            lengths = self._source.lengths
            self.order = BatchSampler(samples=len(dataset), batch_size=batch_size, seed=seed, lengths=lengths)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._torch, name)

    def __len__(self) -> int:
        return len(self._torch)

    def __iter__(self) -> Iterator[Any]:
        self._epoch += 1
        return self.from_position(self._epoch - 1, 0)

    def from_position(self, epoch: int, batch: int) -> Iterator[Any]:
        """Iterates over the rest of an epoch. Both numbers count from 0.

        The skipped batches are not loaded, unless the dataset is iterable or you have configured the workers.
        """
        if self._is_torchs:
            batches = iter(self._torch)
            next(islice(batches, batch, batch), None)
            return map(self._to_device, batches)
        if self.order is not None:
            steps = self._own_steps(self.order, epoch, batch)
        else:
            # Drawn at once, so that the order depends on the random state at the epoch's start alone.
            drawn = [list(keys) for keys in self.batch_sampler]
            if not all(isinstance(key, SupportsIndex) for keys in drawn[:1] for key in keys):  # names, or pairs
                options = {"num_workers": self.num_workers, "collate_fn": self.collate_fn}
                return map(self._to_device, DataLoader(self.dataset, batch_sampler=drawn[batch:], **options))
            steps = islice(self._sampled_steps(drawn, epoch), batch, None)
        return (self._to_device(each) for each in watched(self._load(steps), self.dataset))

    def _load(self, steps: Iterator[BatchIndexes]) -> Generator[tuple[int, Any], None, None]:
        workers, prefetch = self.num_workers, self._prefetch
        if (indexes := next(steps, None)) is None:
            return
        first = self._read(indexes)  # its size decides between shared memory and pipes
        yield first
        if not workers:
            yield from map(self._read, steps)
            return
        choice = self._plan.shared_memory
        fits = fit_in_shared_memory(len(pickle.dumps(first)), workers, prefetch, free_shm_bytes())
        piped = not (fits if choice.is_auto else choice.value)
        with closing(read_in_processes(self._read, steps, workers=workers, prefetch=prefetch, piped=piped)) as rest:
            yield from rest

    def _sampled_steps(self, drawn: list[list[int]], epoch: int) -> Iterator[BatchIndexes]:
        start = init_strategy().rank * 2**40  # ranks get different transforms
        for keys in drawn:
            indexes = BatchIndexes.of(np.asarray(keys, np.int64))
            yield replace(indexes, positions=start + np.arange(len(keys)), seed=self._seed, epoch=epoch)
            start += len(keys)

    def _own_steps(self, order: BatchSampler, epoch: int, batch: int) -> Iterator[BatchIndexes]:
        strategy = init_strategy()
        if self._shuffle:
            steps = (order.batch_indexes(epoch * order.steps_per_epoch + step) for step in range(batch, len(self)))
        else:
            unshuffled = islice(sequential_batches(order.samples, order.batch_size), batch, len(self))
            steps = (replace(indexes, seed=order.seed, epoch=epoch) for indexes in unshuffled)
        return (shard_for_rank(indexes[~indexes.padding], strategy.rank, strategy.world_size) for indexes in steps)

    def _read(self, indexes: BatchIndexes) -> tuple[int, Any]:
        with random_state_kept():
            samples = [self._source.item(sample.index, sample.rng()) for sample in indexes]
            return len(samples), self.collate_fn(samples)

    def _to_device(self, batch: Any) -> Any:
        target, pin = torch.device(self._plan.device.value), self.pin_memory and self._plan.device.value != "cpu"

        def upload(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if pin else tensor).to(target, non_blocking=True)

        return (
            batch.to(target)
            if hasattr(batch, "to") and not torch.is_tensor(batch)
            else tree_map_only(Tensor, upload, batch)
        )


loader = TunedLoader


class Resumable:
    """A context manager that checkpoints a training loop in the folder `out`, and resumes it.

    ```python
    with kiln.Resumable("runs/mine", model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                ...
    ```

    Pass by keyword each object that has a `state_dict`, and any plain dict. They are saved with the random state and
    rank 0's pending gradients: between batches, and when the loop finishes. Entering the context restores the newest
    intact checkpoint. On a stop signal or at `time_limit`, it saves a checkpoint and exits the process.
    `checkpoint_every`, `keep_checkpoints` and `time_limit` are the settings of the same names.
    """

    def __init__(
        self,
        out: str | Path,
        *,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | None = None,
        time_limit: int | str | None = None,
        **objects: Any,
    ) -> None:
        self.step = 0
        """Number of batches that the loop has finished, across resumes."""
        asked = {"checkpoint_every": checkpoint_every, "keep_checkpoints": keep_checkpoints, "time_limit": time_limit}
        self._settings = settings_from_keywords(asked, os.environ)
        self._folder, self._objects, self._strategy = RunFolder(Path(out)), StatefulObjects(objects), init_strategy()
        self._stream = Stream([Terminal(sys.stdout, sys.stderr)] if self._strategy.is_global_zero else [])
        self._stop, self._held = make_stop_signal(self._settings), ExitStack()
        self._epoch, self._batch, self._longest_step = 0, 0, 0.0
        self._random_at_epoch: Any = None
        self._random_at_batch: Any = None
        self._generators_at_epoch: list[torch.Tensor] = []
        self._count, self._count_at_break, self._may_read = 0, 0, False

    def __enter__(self) -> "Resumable":
        with ExitStack() as held:
            store, settings = CheckpointStore(self._folder.path / CHECKPOINTS), self._settings

            def newest() -> Checkpoint | None:
                held.enter_context(self._folder.claimed())
                name = next(store.verified(store.names(), self._stream.emit), None)
                return store.read(name) if name else None

            if checkpoint := self._strategy.run_on_rank_zero(newest):
                self._restore(checkpoint)
            every, keep = settings.checkpoint_every, settings.keep_checkpoints
            self._writer = CheckpointWriter(store, every=every, keep=keep, step=self.step, tell=self._stream.emit)
            for context in (self._stop.listening(), self._stop.deferred(), closing(self._writer)):
                held.enter_context(context)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._held:
            if error is None:
                if self._batch:  # the loop was left with `break`
                    self._count_at_break = self._count
                    self._next_epoch()
                self._save(wait=True)
        if isinstance(error, Stopped):
            raise as_python_exit(error) from None

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the remaining epochs, counted from 0. After a `break` none remain, unless `count` is raised."""
        self._count = count
        while self._epoch < count and count > self._count_at_break:
            if self._random_at_epoch is None:
                self._random_at_epoch = device_random_state()
            else:
                set_device_random_state(self._random_at_epoch)
            self._may_read = True
            yield self._epoch
            self._next_epoch()

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yields the remaining batches of this epoch. Call it once per epoch, for the training data.

        On a resume, `kiln.loader` jumps to the position. Any other loader is read up to it.
        """
        if not self._may_read:
            fix = "write `for epoch in run.epochs(N):` around it, and read validation data directly."
            raise InputError("run.batches() is for the training data, once in each of run.epochs().", fix)
        self._may_read = False
        own = [getattr(part, "generator", None) for part in (loader, getattr(loader, "sampler", None))]
        generators = [generator for generator in own if isinstance(generator, torch.Generator)]
        for generator, state in zip(generators, self._generators_at_epoch, strict=False):
            generator.set_state(state)
        self._generators_at_epoch = [generator.get_state() for generator in generators]
        if isinstance(loader, TunedLoader):
            batches = loader.from_position(self._epoch, self._batch)
        else:
            batches = iter(loader)
            next(islice(batches, self._batch, self._batch), None)
        if self._batch:
            set_device_random_state(self._random_at_batch or device_random_state())
        since = time.monotonic()
        for batch in batches:
            yield batch
            self.step, self._batch = self.step + 1, self._batch + 1
            self._longest_step = max(self._longest_step * 0.9, time.monotonic() - since)
            self._save_or_stop()
            since = time.monotonic()

    def _save_or_stop(self) -> None:
        self._writer.poll()
        needed = self._writer.seconds_to_stop(self._longest_step, self._objects.size)
        per_rank = self._strategy.all_gather_numbers(
            [self._stop.signal_number, self._stop.is_within(needed), self._writer.is_due(self.step)]
        )
        signal_number, out_of_time, is_due = map(max, zip(*per_rank, strict=True))
        if signal_number or out_of_time:
            self._save(wait=True)
            raise Stopped(int(signal_number)) if signal_number else Paused()
        if is_due:
            self._save(wait=False)

    def _save(self, *, wait: bool) -> None:
        now = device_random_state()
        generators = self._strategy.all_gather(
            [self._random_at_epoch or now, self._generators_at_epoch, now], long_timeout=True
        )
        if self._strategy.is_global_zero:
            self._writer.wait()
            position = {
                "epoch": self._epoch,
                "batch": self._batch,
                "ended_of": self._count_at_break,
                "random": generators,
            }
            self._writer.begin(self._objects.snapshot(self.step, position, ends_epoch=not self._batch))
        self._strategy.run_on_rank_zero(self._writer.require_saved if wait else self._writer.poll)

    def _restore(self, checkpoint: Checkpoint) -> None:
        position = self._objects.restore(checkpoint)
        self.step, self._epoch, self._batch = checkpoint.step, position["epoch"], position["batch"]
        self._count_at_break = position["ended_of"]
        if self._strategy.rank < len(position["random"]):
            self._random_at_epoch, self._generators_at_epoch, self._random_at_batch = position["random"][
                self._strategy.rank
            ]
        self._stream.emit(Noted(message=f"resuming after step {self.step:,}"))

    def _next_epoch(self) -> None:
        self._epoch, self._batch, self._may_read = self._epoch + 1, 0, False
        self._random_at_epoch, self._generators_at_epoch = None, []
