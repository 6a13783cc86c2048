"""Where a command's events go."""

from contextlib import suppress
from pathlib import Path

from kiln.errors import print_stderr
from kiln.observe.events import Event, Noted, Warned
from kiln.observe.json_text import to_json_text


class EventAppender:
    """Opens the file for each event, since the command may have deleted it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def handle(self, event: Event) -> None:
        with suppress(FileNotFoundError), self._path.open("a", encoding="utf-8") as file:
            file.write(to_json_text(event.to_json()) + "\n")

    def close(self) -> None:
        """It holds nothing."""


class Messages:
    """On standard error, since standard output is the command's."""

    def handle(self, event: Event) -> None:
        if isinstance(event, Warned):
            print_stderr(f"warning: {event.cause}\nfix:     {event.fix}")
        elif isinstance(event, Noted):
            print_stderr(event.message)

    def close(self) -> None:
        """It holds nothing."""
