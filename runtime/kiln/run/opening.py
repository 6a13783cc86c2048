"""Decides what a start does with its folder: begin, resume, or say that the run is finished."""

import shutil
from dataclasses import dataclass, field
from typing import Any

from kiln.checkpoints.store import Store
from kiln.errors import InputError
from kiln.observe.events import Event, Faulted, Noted, Resumed
from kiln.run.folder import CHECKPOINTS, DRY_RUN, EVENTS, IDENTITY, MODEL, SETTINGS, STUDY, SUMMARY, SYNC, RunFolder
from kiln.run.history import rewind
from kiln.run.identity import differences
from kiln.settings import Settings
from kiln.settings.declaration import without_secrets

_KILLED = "the run was killed, or its machine was lost"


@dataclass(frozen=True, kw_only=True)
class Opening:
    checkpoint: str | None = None
    finished: dict[str, Any] | None = None
    """The summary of a run that has nothing left to do."""
    events: list[Event] = field(default_factory=list)


def open_folder(
    folder: RunFolder, settings: Settings, identity: dict[str, Any], *, fresh: bool, allow_changes: bool
) -> Opening:
    """Call it with the folder claimed. A refusal leaves the folder as it was."""
    store, earlier = Store(folder.path / CHECKPOINTS), folder.read(IDENTITY)
    if "space" in folder.read(STUDY):
        raise InputError(f"{folder.path} holds a study of kiln tune.", "give another --out.")
    opening = Opening()
    if folder.own_files():
        changes = differences(earlier, identity) if earlier else [f"its {IDENTITY} is missing or damaged"]
        summary = folder.read(SUMMARY)
        # A run that came from a bucket and has not ended may be on its way to a checkpoint elsewhere.
        is_worth_keeping = bool(
            store.names() or folder.read(MODEL) or (folder.read(SYNC).get("restored") and not summary)
        )
        if fresh or (changes and not is_worth_keeping):
            opening.events.append(Noted(message=f"the earlier run in this folder was moved to {folder.set_aside()}"))
        elif changes and not allow_changes:
            fix = "undo the change; or add --fresh to start over, which keeps that run aside; or give another --out"
            fix += " and --sync." if settings.sync else "."
            raise InputError(f"{folder.path} holds a different run: {'; '.join(changes)}.", fix)
        elif summary.get("status") == "done" and earlier.get("steps") == identity["steps"] and folder.has_result():
            return Opening(finished=summary)
        else:
            _require_position(store, earlier, identity)
            opening = _resume(folder, store)
            opening.events.extend(Noted(message=f"going on although {change}") for change in changes)
    folder.write_json(SETTINGS, without_secrets(settings))
    folder.write_json(IDENTITY, identity)
    (folder.path / SUMMARY).unlink(missing_ok=True)
    if RunFolder(folder.path / DRY_RUN).read(SETTINGS):
        shutil.rmtree(folder.path / DRY_RUN, ignore_errors=True)
    return opening


def _require_position(store: Store, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """--allow-changes cannot allow what takes the meaning from the checkpoint's step."""
    step, size = store.newest_step(), now["facts"]["--batch-size"]
    if step > now["steps"] or earlier.get("facts", {}).get("--batch-size", size) != size:
        cause = f"step {step:,} of the earlier run has no place in one of {now['steps']:,} steps of {size} samples."
        raise InputError(cause, "keep its --batch-size and at least its length, or start over with --fresh.")


def _resume(folder: RunFolder, store: Store) -> Opening:
    events: list[Event] = []
    name = next(store.whole(store.names(), events.append), None)
    if name is None and folder.read(MODEL):
        cause = f"{folder.path} holds a trained model, and no whole checkpoint to go on from."
        raise InputError(cause, "add --fresh to start over, which keeps that run aside.")
    snapshot = store.read(name) if name else None
    step, offset = (snapshot.step, snapshot.state["events_bytes"]) if snapshot else (0, 0)
    tail = rewind(folder.path / EVENTS, offset, step)
    if not tail.ended:
        events.append(Faulted(cause=_KILLED, step=tail.last_step, lost_steps=tail.last_step - step))
    if tail.last_step:
        events.append(Resumed(step=step, lost_steps=tail.last_step - step))
    return Opening(checkpoint=name, events=events)
