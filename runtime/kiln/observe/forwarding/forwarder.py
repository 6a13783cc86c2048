"""The run's side of a forwarder: starts it, passes its warnings on, and waits a little for it at the end."""

import json
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kiln.observe.events import Ended, Event, Warned
from kiln.system.machine import isolation

_SECONDS_TO_FINISH, _SECONDS_WHEN_STOPPED, _SECONDS_TO_CONNECT = 15, 3, 5


class Forwarder:
    def __init__(
        self, emit: Callable[[Event], None], name: str, function: str, events: Path, *arguments: object
    ) -> None:
        self._emit, self._name = emit, name
        self._warnings: queue.SimpleQueue[Warned] = queue.SimpleQueue()
        self._patience, self._connecting_since = _SECONDS_WHEN_STOPPED, 0.0
        self._child = isolation.start(function, str(events), events.stat().st_size, *arguments)
        self._listener = threading.Thread(target=self._listen, name=f"kiln-{name}", daemon=True)
        self._listener.start()

    def handle(self, event: Event) -> None:
        if isinstance(event, Ended):
            # A stop signal is usually followed by SIGKILL soon.
            self._patience = _SECONDS_WHEN_STOPPED if event.summary["status"] == "stopped" else _SECONDS_TO_FINISH
        elif not self._warnings.empty():
            self._emit(self._warnings.get())

    def close(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()
        deadline = time.monotonic() + self._patience
        while self._listener.is_alive() and time.monotonic() < deadline and not self._is_unanswered():
            self._listener.join(0.05)
        while not self._warnings.empty():
            self._emit(self._warnings.get())
        if self._listener.is_alive():
            fix = "it keeps sending for two minutes, if the container runs; run the same command to send the rest."
            self._emit(Warned(cause=f"{self._name} has not received the whole run yet.", fix=fix))

    def _is_unanswered(self) -> bool:
        return 0 < self._connecting_since < time.monotonic() - _SECONDS_TO_CONNECT

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout:
            for line in self._child.stdout:
                with suppress(ValueError, TypeError, KeyError):  # the library's own output
                    message = json.loads(line)
                    if "connecting" in message:
                        self._connecting_since = time.monotonic() if message["connecting"] else 0.0
                    else:
                        self._warnings.put(Warned(cause=message["cause"], fix=message["fix"]))
        self._child.wait()
