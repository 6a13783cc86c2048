"""Formats stored events, times and numbers for people."""

import time
from datetime import timedelta
from typing import Any

from kiln.observe.event_log import Record

_COUNTS = ("val_samples", "test_samples")


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def format_time(since_epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(since_epoch))


def format_number(value: object) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def scores_in(summary: dict[str, Any], prefixes: tuple[str, ...] = ("val_", "test_")) -> dict[str, float]:
    """Those that are one number."""
    named = {name: value for name, value in summary.items() if name.startswith(prefixes)}
    return {name: value for name, value in named.items() if isinstance(value, int | float) and name not in _COUNTS}


def describe_event(record: Record) -> str | None:
    """None for an event that is only of use to programs."""
    lost = f"; {record['lost_steps']:,} steps were lost" if record.get("lost_steps") else ""
    match record["event"]:
        case "start":
            where = f" on {record['ranks']} × {record['card']}" if record.get("card") else ""
            return f"started {record['model']}{where}{_length(record)}"
        case "training":
            return f"began to train {record['model']}{_length(record)}"
        case "data":
            return "; ".join(f"{name}: {text}" for name, text in record["rows"].items())
        case "step":
            return f"step {record['step']:,}  loss {format_number(record['loss'])}  lr {format_number(record['lr'])}"
        case "validation":
            scores = "  ".join(f"val_{name} {format_number(value)}" for name, value in record["metrics"].items())
            return f"epoch {record['epoch']}  {scores}  (step {record['step']:,})"
        case "checkpoint":
            return f"saved a checkpoint at step {record['step']:,}"
        case "resume":
            return f"resumed after step {record['step']:,}"
        case "signal":
            return f"stopped by {record['cause']}{_at('at', record)}{lost}"
        case "fault":
            return f"fault{_at('after', record)}: {record['cause'].rstrip('.')}{lost}"
        case "skipped":
            return f"skipped {record['sample']}: {record['cause']}"
        case "note":
            return str(record["message"])
        case "warning":
            return f"warning: {record['cause']} Fix: {record['fix']}"
        case "end":
            steps = record["summary"]["steps"]
            return record["summary"]["status"] + f" after {steps:,} steps" * bool(steps)
    return None


def _length(record: Record) -> str:
    return f": {record['steps']:,} steps of {record['batch_size']} samples" if record["steps"] else ""


def _at(word: str, record: Record) -> str:
    """A command without a callback has no steps."""
    return f" {word} step {record['step']:,}" if record["step"] else ""
