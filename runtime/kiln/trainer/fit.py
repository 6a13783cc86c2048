"""Trains a task: build, open the folder, plan, loop, save."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.checkpoints.store import Checkpoint, CheckpointStore
from kiln.data.loading.seeds import seed_globals
from kiln.errors import KilnError
from kiln.launch.outcome import is_supervised
from kiln.observe.events import Ended, Noted, Resumed
from kiln.observe.json_sinks import EventFile
from kiln.observe.stream import Sink, Stream
from kiln.ownership import own_paths, require_free
from kiln.run_files import CHECKPOINTS, DRY_RUN, EVENTS
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.rundir.identity import identity_of, require_same_on_all_ranks
from kiln.rundir.resume import ResumeDecision, open_folder
from kiln.rundir.stop_requests import watching_stop_requests
from kiln.settings import Settings
from kiln.settings.address import Address, Mixture
from kiln.settings.objectives import CLASSIFICATION
from kiln.signals import StopSignal
from kiln.system.machine.info import Machine
from kiln.tasks import Task
from kiln.tasks.custom import code_digest
from kiln.trainer.results.misclassified import MisclassifiedFile
from kiln.trainer.schedule import TrainSchedule, make_schedule
from kiln.trainer.setup.model import model_for
from kiln.trainer.setup.monitoring import forward, watch_machine
from kiln.trainer.setup.shared_folder import is_shared, not_shared_warning
from kiln.trainer.strategy import Strategy
from kiln.trainer.trainer import Trainer
from kiln.utils.phases import phase


def fit(
    task: Task,
    settings: Settings,
    machine: Machine,
    *,
    sinks: Sequence[Sink] = (),
    stop: StopSignal | None = None,
    strategy: Strategy | None = None,
) -> dict[str, Any]:
    """Returns the summary. A run that stops or fails writes its summary too, and raises."""
    strategy, stop = strategy or Strategy(), stop or StopSignal()
    folder = RunFolder(output_dir_of(settings) / DRY_RUN if settings.dry_run else output_dir_of(settings))
    schedule = make_schedule(task, settings)
    seed_globals(settings.seed)
    # An earlier run is touched only once the data and the model have loaded without error.
    trainer = Trainer(task, model_for(task, settings), schedule, folder, settings, machine, strategy, stop)

    as_run = _as_run(settings, schedule)
    spec = task.selection.spec.to_json() if task.selection else None
    identity = identity_of(as_run, steps=schedule.steps, data=_data_of(task, settings), spec=spec)
    result = task.result_files()

    with _explaining_files(folder), strategy.detecting_lost_peers(), ExitStack() as held:
        require_same_on_all_ranks(strategy.all_gather(identity, patient=True))

        def begin() -> ResumeDecision:
            held.enter_context(folder.claimed())
            if not is_supervised():  # or the supervisor listens
                held.enter_context(watching_stop_requests(folder.path, stop.request))
            if settings.dry_run:
                require_free(output_dir_of(settings), result)  # what the real run would refuse
                folder.remove(own_paths(folder.path))
            fresh = folder.is_fresh(settings)
            opened = open_folder(
                folder,
                as_run,
                identity,
                result=result,
                require_compatible=trainer.require_compatible,
                fresh=fresh,
                allow_changes=settings.allow_changes,
            )
            if fresh:
                folder.mark_fresh()
            return opened

        with phase("opening the run folder"):
            decision = strategy.run_on_rank_zero(begin)
        stream = held.enter_context(closing(Stream(sinks if strategy.is_global_zero else [])))
        if decision.finished:
            stream.emit(Noted(message="this run is finished; more --epochs extend it, and --fresh starts over"))
            if task.test_set is not None and "test_samples" not in decision.finished:
                stream.emit(Noted(message=f"to score the test set, run: kiln eval {folder.path} --data PATH"))
            summary = trainer.billed(decision.finished, until_now=False)
            if strategy.is_global_zero:
                forward(stream, folder, settings, step=summary["steps"], has_work=False)
            stream.emit(Ended(summary=summary))
            return summary
        if strategy.is_global_zero:
            stream.add(EventFile(folder.path / EVENTS))
            resumed = [event.step for event in decision.events if isinstance(event, Resumed)]
            forward(stream, folder, settings, step=max(resumed, default=0))
            stream.add(MisclassifiedFile(folder, task, keep=settings.keep_weights))
        gpu_utilization = watch_machine(
            stream, folder, settings, machine, held, task, is_global_zero=strategy.is_global_zero
        )
        shared = is_shared(folder, strategy)
        if not shared:
            decision.events.append(not_shared_warning(folder))

        def read() -> Checkpoint | None:
            return CheckpointStore(folder.path / CHECKPOINTS).read(decision.checkpoint) if decision.checkpoint else None

        return trainer.run(
            read if shared else lambda: strategy.run_on_rank_zero(read), decision.events, stream, gpu_utilization
        )


@contextmanager
def _explaining_files(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_ours = isinstance(error.filename, str | Path) and Path(error.filename).is_relative_to(folder.path)
        if not is_ours or error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        fix = f"check that {folder.path} exists and is writable; the same command resumes from the last checkpoint."
        raise KilnError(f"cannot use {error.filename}: {error.strerror}.", fix) from None


def _data_of(task: Task, settings: Settings) -> dict[str, Any]:
    held_out = 0 if task.val_set is None else len(task.val_set)
    counts = {"the number of training samples": len(task.train_set), "the number of validation samples": held_out}
    return counts | task.identity() | ({"task's code": code_digest(settings.task)} if settings.task else {})


def _as_run(settings: Settings, schedule: TrainSchedule) -> Settings:
    """With the task's defaults filled in. The plan's choices stay open, since the next machine may differ."""
    return replace(
        settings,
        data=_absolute_sources(settings.data),
        val=_absolute(settings.val),
        test=_absolute(settings.test),
        images=_absolute(settings.images),
        task=settings.task and settings.task.absolute(),
        prices=settings.prices and settings.prices.absolute(),
        out=output_dir_of(settings).absolute(),
        epochs=settings.epochs or (None if settings.max_steps else schedule.epochs),
        batch_size=schedule.sampler.batch_size,
        lr=schedule.peak_lr,
        max_grad_norm=schedule.max_grad_norm,
        objective=settings.objective or CLASSIFICATION,
        dry_run=False,
        fresh=False,
        allow_changes=False,
    )


def _absolute_sources(data: Path | Address | Mixture | None) -> Path | Address | Mixture | None:
    if isinstance(data, Mixture):
        return Mixture.of(source._replace(place=_absolute(source.place) or source.place) for source in data.sources)
    return _absolute(data)


def _absolute(place: Path | Address | None) -> Path | Address | None:
    """One that does not exist is within --data, or is a pattern."""
    return place.absolute() if isinstance(place, Path) and (place.exists() or "*" in place.name) else place
