"""What summary.json holds."""

from pathlib import Path
from typing import Any

from kiln.engine.logbook import Logbook
from kiln.engine.stopping import Stopped
from kiln.errors import KilnError
from kiln.plan import Plan
from kiln.settings.resolve import FORMAT
from kiln.tasks import Task


def summarise(
    task: Task, log: Logbook, plan: Plan, *, out: Path, seconds: float, ending: BaseException | None
) -> dict[str, Any]:
    metrics = {"loss": None, "accuracy": None} | log.metrics
    return {
        "format": FORMAT,
        **_outcome(ending),
        "steps": log.steps,
        "train_samples": len(task.train_set),
        "val_samples": len(task.val_set or ()),
        "skipped": len(log.unreadable),
        **{f"val_{name}": value for name, value in metrics.items()},
        "samples_per_second": round(log.samples / log.train_seconds, 2) if log.train_seconds else None,
        "data_wait_seconds": round(log.data_wait_seconds, 3),
        "seconds": round(seconds, 3),
        "out": str(out),
        "plan": plan.to_json(),
    }


def _outcome(ending: BaseException | None) -> dict[str, Any]:
    if ending is None:
        return {"status": "done"}
    if isinstance(ending, Stopped):
        return {"status": "stopped", "signal": ending.signal_number}
    if isinstance(ending, KeyboardInterrupt):
        return {"status": "stopped"}
    cause = ending.cause if isinstance(ending, KilnError) else f"{type(ending).__name__}: {ending}"
    return {"status": "failed", "error": cause}
