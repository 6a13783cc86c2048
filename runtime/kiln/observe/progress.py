"""Shows the steps: a bar on a terminal, plain lines elsewhere."""

from collections import deque
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kiln.observe.events import Stepped

_SECONDS_BETWEEN_LINES = 10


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
