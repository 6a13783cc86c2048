"""What summary.json holds."""

from pathlib import Path
from typing import Any

from kiln.checkpoints.train_state import TrainState
from kiln.errors import KilnError
from kiln.plan import Plan
from kiln.run_files import FORMAT
from kiln.signals import Paused, Stopped
from kiln.tasks import Task
from kiln.trainer.device import peak_memory_bytes
from kiln.trainer.results.bottleneck import bottleneck_of


def summarize(
    task: Task,
    progress: TrainState,
    plan: Plan,
    *,
    out: Path,
    seconds: float,
    ending: BaseException | None,
    gpu_utilization: float | None,
) -> dict[str, Any]:
    token_seconds = progress.tokens and progress.train_seconds - progress.seconds_before_tokens
    return {
        "format": FORMAT,
        **_outcome(ending),
        "steps": progress.steps,
        "train_samples": len(task.train_set),
        "val_samples": 0 if task.val_set is None else len(task.val_set),
        "skipped": len(progress.unreadable) + (task.selection.skipped if task.selection else 0),
        **scores({"loss": None, "accuracy": None} | progress.metrics),
        "metric": progress.metric and f"val_{progress.metric}",
        "samples_per_second": round(progress.samples / progress.train_seconds, 2) if progress.train_seconds else None,
        **({"tokens_per_second": round(progress.tokens / token_seconds, 1)} if token_seconds else {}),
        "data_wait_seconds": round(progress.data_wait_seconds, 3),
        "limit": bottleneck_of(plan, min(1, progress.data_wait_seconds / progress.train_seconds), gpu_utilization)
        if progress.train_seconds
        else None,
        "peak_memory_bytes": peak_memory_bytes(),
        "seconds": round(seconds, 3),
        "out": str(out),
        "plan": plan.to_json(),
    }


def scores(metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"val_{name}": value for name, value in metrics.items()}


def compared_answers(before: dict[str, str], after: dict[str, str]) -> list[dict[str, str]]:
    return [
        {"prompt": prompt, "before": before[prompt], "after": after[prompt]} for prompt in after if prompt in before
    ]


def _outcome(ending: BaseException | None) -> dict[str, Any]:
    if ending is None:
        return {"status": "done"}
    if isinstance(ending, Paused):
        return {"status": "stopped", "time_limit": True}
    if isinstance(ending, Stopped):
        return {"status": "stopped", "signal": ending.signal_number}
    if isinstance(ending, KeyboardInterrupt):
        return {"status": "stopped"}
    cause = ending.cause if isinstance(ending, KilnError) else f"{type(ending).__name__}: {ending}"
    return {"status": "failed", "error": cause}
