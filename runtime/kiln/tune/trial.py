"""One trial's process."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln.launch.outcome import STUDY_HEARTBEAT, heartbeat_file
from kiln.launch.processes import TRIAL, child_variables
from kiln.launch.rank import STARTED_AT
from kiln.observe.event_log import STEP_LINE, Record, Tail, parsed
from kiln.run_files import EVENTS, LOG, SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.settings.declaration import variable_of
from kiln.settings.spellings import KEYS
from kiln.signals import shell_status
from kiln.tune.space import as_text

_NOT_INHERITED = {STARTED_AT, "WANDB_RUN_ID", *map(variable_of, [*KEYS, "config", "json"])}


class TrialRun:
    def __init__(self, folder: Path, settings: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.folder, self.steps = folder, 0
        self._tail = Tail(folder / EVENTS)
        environ = {name: text for name, text in os.environ.items() if name not in _NOT_INHERITED}
        environ |= {variable_of(name): as_text(value) for name, value in {**settings, "out": folder}.items()}
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / LOG).open("ab") as log:
            # In a session of its own, so that a Ctrl-C reaches it only through the study.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kiln", "train"],
                env=environ | dict(variables) | child_variables() | {TRIAL: "1", STUDY_HEARTBEAT: heartbeat_file()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        status = self._process.poll()
        return None if status is None else shell_status(status)

    @property
    def summary(self) -> dict[str, Any]:
        return RunFolder(self.folder).read(SUMMARY)

    def new_validations(self) -> Iterator[Record]:
        for record in parsed(line for line in self._tail.lines() if not line.startswith(STEP_LINE)):
            if record["event"] == "start":
                self.steps = record["steps"]
            elif record["event"] == "validation":
                yield record

    def cause_of_failure(self) -> str:
        if cause := self.summary.get("error"):
            return str(cause)
        if 128 < (status := self.status or 0) < 160:
            return f"it was killed by {signal.Signals(status - 128).name}."
        lines = (self.folder / LOG).read_text(errors="replace").strip().splitlines() or [f"it exited with {status}."]
        return " ".join(line.split(None, 1)[1] for line in lines[-2:]) if lines[-1].startswith("fix: ") else lines[-1]

    def stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
