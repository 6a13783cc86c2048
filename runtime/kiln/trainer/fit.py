"""Trains a task: builds its model, decides from the run folder whether to start or resume, and runs the trainer."""

import errno
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from kiln.checkpoints.store import Checkpoint, CheckpointStore, TrainState, pack, unpack
from kiln.console import phase
from kiln.data.batch import seed_globals
from kiln.errors import InputError, KilnError
from kiln.launch.rank import is_supervised
from kiln.observe.events import Ended, Event, EventFile, Faulted, Noted, Resumed, Sink, Stream, Warned, rewind
from kiln.run_files import (
    CHECKPOINTS,
    DRY_RUN,
    EVENTS,
    IDENTITY,
    MODEL,
    SETTINGS,
    SPLIT_KEYS,
    STUDY,
    SUMMARY,
    SYNC,
    is_run_folder,
    own_paths,
    require_free,
)
from kiln.rundir.folder import RunFolder, output_dir_of, watching_stop_requests
from kiln.rundir.manage import delete_job
from kiln.rundir.records import differences, has_same_scoring, identity_of, require_same_on_all_ranks
from kiln.settings import Settings
from kiln.settings.declaration import without_secrets
from kiln.settings.specs import CLASSIFICATION, OPTIMIZERS
from kiln.settings.value_types import Address, Mixture
from kiln.signals import StopSignal
from kiln.system.machine import Machine
from kiln.tasks import Task
from kiln.tasks.builtin import code_digest
from kiln.tasks.models.layers import freeze
from kiln.tasks.task import overrides
from kiln.trainer.distributed import Strategy
from kiln.trainer.monitoring import watch_machine
from kiln.trainer.results import MisclassifiedFile
from kiln.trainer.schedule import TrainSchedule, make_schedule
from kiln.trainer.session import forward
from kiln.trainer.trainer import Trainer

_KILLED = "the run was killed, or its machine was lost"
_NO_STEP_LEFT = "this run has no step left, so its weights have not been trained with the change."

_SECONDS_TO_APPEAR = 5


@dataclass(frozen=True, kw_only=True)
class ResumeDecision:
    checkpoint: str | None = None
    finished: dict[str, Any] | None = None
    """The summary of a run that has nothing left to do."""
    events: list[Event] = field(default_factory=list)


def open_folder(
    folder: RunFolder,
    settings: Settings,
    identity: dict[str, Any],
    *,
    result: list[str],
    require_compatible: Callable[[Checkpoint], None],
    fresh: bool,
    allow_changes: bool,
) -> ResumeDecision:
    """Call it with the folder claimed. A refusal leaves the folder as it was. `result` has the result's files."""
    store, earlier = CheckpointStore(folder.path / CHECKPOINTS), folder.read(IDENTITY)
    if "space" in folder.read(STUDY):
        raise InputError(f"{folder.path} holds a study of kiln tune.", "use another --out.")
    require_free(folder.path, result)
    decision = ResumeDecision()
    if own_paths(folder.path):
        changes = differences(earlier, identity) if earlier else [f"its {IDENTITY} is missing or damaged"]
        summary = folder.read(SUMMARY)
        is_done = summary.get("status") == "done"
        # An unfinished run that was restored from a bucket may be about to write a checkpoint elsewhere.
        is_worth_keeping = bool(
            store.names() or folder.read(MODEL) or (folder.read(SYNC).get("restored") and not summary)
        )
        if fresh or (changes and not is_worth_keeping):
            decision.events.append(Noted(message=f"the earlier run in this folder was moved to {folder.set_aside()}"))
        elif changes and not allow_changes:
            fix = "undo the change; or add --allow-changes to resume anyway; or add --fresh to start over, "
            fix += f"which moves that run aside; or use another --out{' and --sync' if settings.sync else ''}."
            raise InputError(f"{folder.path} holds a different run: {'; '.join(changes)}.", fix)
        elif is_done and not changes and earlier.get("steps") == identity["steps"] and folder.has_result():
            return ResumeDecision(finished=summary)
        else:
            _require_position(store, earlier, identity)
            _require_class_numbers(earlier, identity)
            _require_optimizer(earlier, identity)
            if changes and (newest := next(store.verified(store.names(), decision.events.append), None)):
                require_compatible(store.read(newest))
            decision = _resume(folder, store, decision.events, keeps_scores=has_same_scoring(earlier, identity))
            decision.events.extend(Noted(message=f"resuming although {change}") for change in changes)
            if is_done and changes and store.newest_step() == identity["steps"]:
                decision.events.append(
                    Warned(cause=_NO_STEP_LEFT, fix="add more --epochs, or start over with --fresh.")
                )
    folder.record()
    (folder.path / SUMMARY).unlink(missing_ok=True)  # first, so that the new identity never looks finished
    folder.write_json(SETTINGS, without_secrets(settings))
    folder.write_json(IDENTITY, identity)
    if is_run_folder(folder.path / DRY_RUN):
        with suppress(OSError):
            delete_job(folder.path / DRY_RUN)
    return decision


def _require_position(store: CheckpointStore, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """Even with --allow-changes, the checkpoint's step must still be the same position in the data."""
    step, size = store.newest_step(), now["facts"]["--batch-size"]
    if step > now["steps"] or earlier.get("facts", {}).get("--batch-size", size) != size:
        cause = f"cannot resume from step {step:,} in a run of {now['steps']:,} steps with batch size {size}."
        raise InputError(cause, "keep its --batch-size and at least as many steps, or start over with --fresh.")


def _require_optimizer(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    before, after = (identity.get("facts", {}).get("--optimizer", "adamw") for identity in (earlier, now))
    if earlier and before != after:
        cause = f"the checkpoint holds the state of {before}, which {after} cannot use."
        raise InputError(cause, f"keep --optimizer {before}, or start over with --fresh.")


def _require_class_numbers(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    before, after = (identity.get("facts", {}).get("classes") or [] for identity in (earlier, now))
    if moved := next((name for old, name in zip(before, after, strict=False) if name != old and name in before), None):
        cause = f"the class {moved!r} was number {before.index(moved)}, and would now be {after.index(moved)}."
        raise InputError(cause, "give the classes names that sort as before, or start over with --fresh.")


def _resume(folder: RunFolder, store: CheckpointStore, events: list[Event], *, keeps_scores: bool) -> ResumeDecision:
    name = next(store.verified(store.names(), events.append), None)
    if name is None and folder.read(MODEL):
        cause = f"{folder.path} holds a trained model, but no intact checkpoint to resume from."
        raise InputError(cause, "add --fresh to start over, which moves that run aside.")
    if name and not keeps_scores:
        whole = list(store.verified(store.names(), events.append))
        for each in {each.removesuffix("-validated"): each for each in whole}.values():
            store.replace(_without_scores(store.read(each)))
        name = store.names()[0]
        events.append(Noted(message="after this change, the earlier validation scores no longer count"))
    snapshot = store.read(name) if name else None
    step, offset = (snapshot.step, snapshot.state["events_bytes"]) if snapshot else (0, 0)
    tail = rewind(folder.path / EVENTS, offset, step)
    if not tail.ended:
        events.append(Faulted(cause=_KILLED, step=tail.last_step, lost_steps=tail.last_step - step))
    if tail.last_step:
        events.append(Resumed(step=step, lost_steps=tail.last_step - step))
    return ResumeDecision(checkpoint=name, events=events)


def _without_scores(snapshot: Checkpoint) -> Checkpoint:
    progress = TrainState(**unpack(snapshot.state["progress"], {}))
    progress = replace(progress, validated_step=0, metrics={}, best_score=None, validations_since_best=0)
    return replace(snapshot, score=None, state=snapshot.state | {"progress": pack(asdict(progress), {})})


def model_for(task: Task, settings: Settings) -> nn.Module:
    if settings.optimizer != Settings.optimizer and overrides(task, "build_optimizer"):
        raise InputError("--optimizer has no effect on a task that has its own build_optimizer.", "drop it.")
    if settings.fsdp and not OPTIMIZERS[settings.optimizer].takes_sharded_weights:
        raise InputError(
            f"--optimizer {settings.optimizer} does not take sharded weights.", "drop --fsdp, or use another optimizer."
        )
    if settings.freeze and settings.lora:
        raise InputError("--freeze does not go with --lora, which freezes the base model itself.", "drop one of them.")
    with phase("loading the model"):
        model = task.build_model()
    if settings.freeze:
        freeze(model, settings.freeze)
    return model


def is_shared(folder: RunFolder, strategy: Strategy) -> bool:
    if strategy.world_size == 1:
        return True
    mark = folder.path / strategy.run_on_rank_zero(lambda: f".mark-{secrets.token_hex(8)}")
    strategy.run_on_rank_zero(mark.touch)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    # Listing the folder makes a network file system look again.
    while mark not in folder.path.glob(".mark-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = strategy.all_gather(mark.exists(), long_timeout=True)
    if strategy.is_global_zero:
        for left in folder.path.glob(".mark-*"):
            left.unlink()
    return all(seen)


def not_shared_warning(folder: RunFolder) -> Warned:
    return Warned(
        cause=f"{folder.path} is not shared between the nodes: only node 0's disk holds the checkpoints "
        "and the result, and the run starts over if that disk is lost.",
        fix="point --out at a folder that every node mounts.",
    )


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
        require_same_on_all_ranks(strategy.all_gather(identity, long_timeout=True))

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
            if task.selection and not opened.finished:
                folder.write(SPLIT_KEYS, task.selection.keys_as_npz())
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
