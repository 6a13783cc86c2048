"""The sink that prints a run's progress to the terminal."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TextIO

from kiln.observe.events import (
    DataDescribed,
    Ended,
    Event,
    Noted,
    Planned,
    Resumed,
    Skipped,
    Started,
    Stepped,
    Validated,
    Warned,
)
from kiln.observe.formatting import scores_in
from kiln.observe.progress import Bar, Lines
from kiln.plan import Plan
from kiln.plan.inputs import DOES_NOT_APPLY
from kiln.utils.printing import on_one_line, printable

_MOST_SKIPS_NAMED = 10
_HEADLINE = ("val_loss", "val_perplexity", "val_accuracy", "val_f1", "val_mae", "val_spearman")


class Terminal:
    def __init__(self, output: TextIO, warnings: TextIO) -> None:
        self._output = output
        self._warnings = warnings
        self._progress: Bar | Lines = Lines(output, 0)
        self._epochs, self._steps, self._steps_per_epoch = 0, 0, 1
        self._skipped = 0

    def handle(self, event: Event) -> None:
        match event:
            case Started():
                self._epochs, self._steps = event.epochs, event.steps
                self._steps_per_epoch = max(1, -(-event.train_samples // event.batch_size))
                self._progress = (Bar if self._output.isatty() else Lines)(self._output, event.steps)
                self._say(_opening(event))
            case DataDescribed():
                self._say("".join(f"\n{name:<22} {on_one_line(text)}" for name, text in event.rows.items()))
            case Planned():
                self._say(f"\n{plan_table(event.plan)}\n")
            case Stepped():
                self._progress.advance(event)
            case Validated():
                within = f"step {event.step:,}  " * bool(
                    event.step % self._steps_per_epoch and event.step != self._steps
                )
                self._say(f"epoch {event.epoch}/{self._epochs}  {within}{_scores(event.metrics)}")
            case Resumed():
                again = f"; {event.lost_steps:,} later steps will be repeated" if event.lost_steps else ""
                self._say(f"resuming after step {event.step:,}{again}")
            case Noted():
                self._say(event.message)
            case Warned():
                self._warn(f"warning: {event.cause}\nfix:     {event.fix}")
            case Skipped():
                self._skipped += 1
                if self._skipped <= _MOST_SKIPS_NAMED:
                    self._warn(f"warning: skipped {event.sample}: {event.cause}.")
            case Ended():
                for each in event.summary.get("answers", ()):
                    self._say("".join(f"{name + ':':<8}{on_one_line(text[:300])}\n" for name, text in each.items()))
                if (limit := event.summary.get("limit")) and event.summary["status"] != "failed":
                    self._say(limit_line(limit))
                self._say(closing_lines(event.summary))

    def close(self) -> None:
        self._progress.clear()

    def _say(self, text: str) -> None:
        self._print(text, self._output)

    def _warn(self, text: str) -> None:
        self._print(text, self._warnings)

    def _print(self, text: str, file: TextIO) -> None:
        self._progress.clear()
        encoding = file.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def plan_table(plan: Plan, without: Sequence[str] = ()) -> str:
    """A row's name is its flag."""
    shown = {name: choice for name, choice in plan.choices().items() if choice.reason not in DOES_NOT_APPLY}
    shown = {name: choice for name, choice in shown.items() if name not in without}
    width = max(len(choice.text) for name, choice in shown.items() if name != "allocator")
    return "\n".join(f"{name.replace('_', '-'):<22} {row.text:<{width}}  {row.reason}" for name, row in shown.items())


def _opening(event: Started) -> str:
    return (
        f"{event.model}, {event.parameters:,} parameters: "
        f"{event.train_samples:,} samples to train on and {event.val_samples:,} to validate\n"
        f"epochs {event.epochs}, steps {event.steps:,}, batch size {event.batch_size}, lr {event.lr:g}"
        + (f", on {event.ranks} ranks" if event.ranks > 1 else "")
    )


def _scores(metrics: dict[str, float]) -> str:
    return "  ".join(f"val_{name} {value:.4f}" for name, value in metrics.items())


def limit_line(limit: dict[str, Any]) -> str:
    seen = f"the loop waited for data {limit['data_wait_share']:.0%} of the time"
    if (busy := limit.get("gpu_utilization")) is not None:
        seen += f", and the GPU was busy {busy:.0%}"
    if limit["by"] == "host":
        return f"bottleneck: host (the GPU waited for Python, and was busy {busy:.0%}): {limit['advice']}"
    is_unsure = limit["by"] == "compute" and "gpu_utilization" in limit and busy is None
    return f"bottleneck: {limit['by']}{' or host' * is_unsure} ({seen}): {limit['advice']}"


def closing_lines(summary: dict[str, Any]) -> str:
    if "estimated_seconds" in summary:
        whole = timedelta(seconds=round(summary["estimated_seconds"]))
        return (
            f"dry run: {summary['steps']} steps, a validation and a checkpoint worked; the run would take about {whole}"
        )
    parts = [f"{summary['steps']:,} steps in {summary['seconds']:.1f} s"]
    if summary.get("tokens_per_second"):
        parts.append(f"{summary['tokens_per_second']:,.0f} tokens/s")
    elif summary["samples_per_second"]:
        parts.append(f"{summary['samples_per_second']:,.0f} samples/s")
    scores = scores_in(summary, ("val_",))
    parts += [
        f"{name} {scores[name]:.4f}"
        for name in dict.fromkeys([*_HEADLINE, summary.get("metric", "")])
        if name in scores
    ]
    if summary.get("kept_step", summary["steps"]) != summary["steps"]:
        parts[-1] += f" with the best weights, from step {summary['kept_step']:,}"
    if summary["skipped"]:
        parts.append(f"{summary['skipped']} skipped as unreadable")
    cost = f"{summary['cost']['text']}\n" if summary.get("cost") else ""
    tested = "  ".join(f"{name} {value:.4f}" for name, value in scores_in(summary, ("test_",)).items())
    test = f"test set, {summary['test_samples']:,} samples: {tested}\n" if tested else ""
    return f"{test}{summary['status']}: {', '.join(parts)}\n{cost}the run is in {summary['out']}"
