"""Decides from the run folder whether to start, to resume, or to report that the run is finished."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kiln.checkpoints.serialization import pack, unpack
from kiln.checkpoints.store import Checkpoint, CheckpointStore
from kiln.checkpoints.train_state import TrainState
from kiln.errors import InputError
from kiln.observe.events import Event, Faulted, Noted, Resumed, Warned
from kiln.ownership import is_run_folder, own_paths, require_free
from kiln.run_files import CHECKPOINTS, DRY_RUN, EVENTS, IDENTITY, MODEL, SETTINGS, STUDY, SUMMARY, SYNC
from kiln.rundir.folder import RunFolder
from kiln.rundir.identity import differences, has_same_scoring
from kiln.rundir.manage import delete_job
from kiln.rundir.rewind import rewind
from kiln.settings import Settings
from kiln.settings.declaration import without_secrets

_KILLED = "the run was killed, or its machine was lost"
_NO_STEP_LEFT = "this run has no step left, so its weights have not been trained with the change."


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
            fix += f"which moves that run aside; or use another --out{' and --sync' * bool(settings.sync)}."
            raise InputError(f"{folder.path} holds a different run: {'; '.join(changes)}.", fix)
        elif is_done and not changes and earlier.get("steps") == identity["steps"] and folder.has_result():
            return ResumeDecision(finished=summary)
        else:
            _require_position(store, earlier, identity)
            _require_class_numbers(earlier, identity)
            _require_optimizer(earlier, identity)
            if changes and (newest := next(store.whole(store.names(), decision.events.append), None)):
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
    name = next(store.whole(store.names(), events.append), None)
    if name is None and folder.read(MODEL):
        cause = f"{folder.path} holds a trained model, but no intact checkpoint to resume from."
        raise InputError(cause, "add --fresh to start over, which moves that run aside.")
    if name and not keeps_scores:
        whole = list(store.whole(store.names(), events.append))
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
