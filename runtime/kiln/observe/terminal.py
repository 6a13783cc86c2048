"""Events, times and numbers as people read them, and the sink that prints a run's progress."""

import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kiln.console import on_one_line, print_escaped, printable
from kiln.observe.events import (
    DataDescribed,
    Ended,
    Event,
    Noted,
    Planned,
    Record,
    Resumed,
    Skipped,
    Started,
    Stepped,
    Validated,
    Warned,
)
from kiln.plan import Choice, Plan

_COUNTS = ("val_samples", "test_samples")

MAJORITY_CLASS = "majority_class"

_SECONDS_BETWEEN_LINES = 10

_MOST_SKIPS_NAMED = 10
_HEADLINE = ("val_loss", "val_perplexity", "val_accuracy", "val_f1", "val_mae", "val_spearman")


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
            return record["summary"]["status"] + (f" after {steps:,} steps" if steps else "")
    return None


def _length(record: Record) -> str:
    return f": {record['steps']:,} steps of {record['batch_size']} samples" if record["steps"] else ""


def _at(word: str, record: Record) -> str:
    """A command may have no steps."""
    return f" {word} step {record['step']:,}" if record["step"] else ""


def majority_class(cells: list[list[int]], classes: Sequence[object]) -> dict[str, Any]:
    """`cells` has the confusion matrix as rows of label, prediction and count."""
    counts: Counter[int] = Counter()
    for label, _, count in cells:
        counts[label] += count
    ((label, count),) = counts.most_common(1)
    right = sum(count for label, predicted, count in cells if label == predicted)
    name = str(classes[label] if label < len(classes) else label)
    return {"label": name, "accuracy": count / counts.total(), "is_beaten": right > count or len(counts) == 1}


def baseline_warning(results: dict[str, Any]) -> Warned | None:
    baseline = results.get(MAJORITY_CLASS)
    if not isinstance(baseline, dict) or baseline["is_beaten"]:
        return None
    cause = f"the model is no better than the majority class: always predicting {baseline['label']!r} has an accuracy "
    cause += f"of {baseline['accuracy']:.1%}, and the model has {results['accuracy']:.1%}"
    cause += f", with a macro F1 of {results['f1']:.2f}." if "per_class" in results else "."
    fix = "if the classes are imbalanced, add --class-weights balanced and judge by F1. Otherwise train for longer, "
    return Warned(cause=cause, fix=f"{fix}try another --lr, and check the labels.")


class Lines:
    def __init__(self, output: TextIO, steps: int) -> None:
        self._output = output
        self._steps = steps
        self._last: Stepped | None = None
        self._since: list[Stepped] = []

    def advance(self, event: Stepped) -> None:
        self._since.append(event)
        if self._last and event.time - self._last.time < _SECONDS_BETWEEN_LINES:
            return
        loss = sum(step.loss for step in self._since) / len(self._since)
        line = f"step {event.step}/{self._steps}  loss {loss:.4f}  lr {event.lr:.2e}"
        if self._last:
            seconds = event.time - self._last.time
            left = (self._steps - event.step) * seconds / len(self._since)
            speed = sum(step.samples for step in self._since) / seconds
            tokens = sum(step.tokens for step in self._since) / seconds
            line += f"  {tokens:,.0f} tokens/s" if tokens else f"  {speed:,.0f} samples/s"
            line += f"  {left // 60:.0f}:{int(left % 60):02} left"
        print(line, file=self._output, flush=True)
        self._last, self._since = event, []

    def clear(self) -> None:
        """Plain lines need no clearing."""


class Bar:
    def __init__(self, output: TextIO, steps: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._progress = Progress(*columns, console=Console(file=output), transient=True, refresh_per_second=4)
        self._task = self._progress.add_task("", total=steps)
        self._recent: deque[Stepped] = deque(maxlen=20)

    def advance(self, event: Stepped) -> None:
        description = f"epoch {event.epoch}  loss {event.loss:.4f}"
        self._recent.append(event)
        if event.tokens and (seconds := event.time - self._recent[0].time) > 0:
            description += f"  {sum(step.tokens for step in list(self._recent)[1:]) / seconds:,.0f} tokens/s"
        self._progress.update(self._task, completed=event.step, description=description)
        self._progress.start()

    def clear(self) -> None:
        """Hides the bar until the next step."""
        self._progress.stop()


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
                is_mid_epoch = event.step % self._steps_per_epoch and event.step != self._steps
                within = f"step {event.step:,}  " if is_mid_epoch else ""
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
        print_escaped(printable(text), file)


def plan_table(plan: Plan, without: Sequence[str] = ()) -> str:
    return choice_table({name: each for name, each in plan.choices().items() if each.applies and name not in without})


def choice_table(shown: Mapping[str, Choice[Any]]) -> str:
    """A row's name is its flag."""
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
    return f"bottleneck: {limit['by']}{' or host' if is_unsure else ''} ({seen}): {limit['advice']}"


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
