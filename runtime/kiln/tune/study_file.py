"""study.json: what a study is, and where it stands, for readers without Optuna."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln.errors import InputError
from kiln.run_files import REPORT, STUDY, STUDY_STORE, TRIALS, is_own_report
from kiln.rundir.folder import RunFolder
from kiln.rundir.records import StudyRecord
from kiln.settings.declaration import flag_of
from kiln.settings.resolve import as_flags
from kiln.tune.space import SEARCHABLE, Space

if TYPE_CHECKING:
    from kiln.tune.search import Study

_BINDING = [*SEARCHABLE, "data", "val", "task", "objective"]
_SEARCH_ONLY = ("time_limit", "metrics_port")


@dataclass(frozen=True, kw_only=True)
class StudyFile:
    folder: RunFolder
    settings: dict[str, Any]
    """Those that the user gave, for every trial."""
    space: Space
    wanted: int
    options: list[str]
    """`kiln tune`'s other flags."""

    def open(self, *, fresh: bool) -> str | None:
        """Call it with the folder claimed. Says where an earlier study was moved to, if it was."""
        path, earlier = self.folder.path, self.folder.read(STUDY)
        StudyRecord(path).require_free()
        present = [
            name
            for name in (TRIALS, REPORT, f"{STUDY_STORE}-journal", STUDY_STORE, STUDY)
            if os.path.lexists(path / name) and (name != REPORT or is_own_report(path / name))
        ]
        if "space" not in earlier:
            if strange := [name for name in present if name != REPORT]:
                if not (fresh and STUDY_STORE in strange):
                    fix = "use another --out" + (", or start over with --fresh." if STUDY_STORE in strange else ".")
                    raise InputError(f"{path} holds {strange[0]}, but no valid {STUDY}.", fix)
                return f"the earlier study in this folder was moved to {self.folder.move_aside(present)}"
            return None
        states, changes = {trial["state"] for trial in earlier["trials"]}, self._changes(earlier)
        if states & {"done", "pruned"} and changes and not fresh:
            fix = "undo the change; or add --fresh to start over, which moves that study aside; or use another --out."
            raise InputError(f"{path} holds a different study: {'; '.join(changes)}.", fix)
        if fresh or changes or earlier["status"] == "failed" or (states and STUDY_STORE not in present):
            return f"the earlier study in this folder was moved to {self.folder.move_aside(present)}"
        return None

    def write(self, study: "Study | None", status: str) -> dict[str, Any]:
        best, goal = study.best() if study else None, study.goal if study else None
        space = {name: str(values) for name, values in self.space.items()}
        searched = [f"--space={name}={values}" for name, values in space.items()]
        document = {
            "status": status,
            "wanted": self.wanted,
            "settings": self.settings,
            "space": space,
            "metric": goal and f"val_{goal[1]}",
            "direction": goal and goal[0],
            "best_trial": best and best["number"],
            "best_value": best and best["value"],
            "best_params": best and best["params"],
            "command": best and self._command(best["params"]),
            "arguments": [*as_flags(self.settings), *searched, f"--trials={self.wanted}", *self.options],
            "cwd": Path.cwd(),
            "trials": study.trials() if study else [],
        }
        self.folder.write_json(STUDY, document)
        return document

    def _command(self, params: dict[str, Any]) -> str:
        settings = {name: value for name, value in self.settings.items() if name not in _SEARCH_ONLY}
        path = self.folder.path if self.folder.path.name not in ("", "..") else self.folder.path.resolve()
        chosen = {name: value for name, value in params.items() if value is not None}
        return shlex.join(["train", *as_flags(settings | chosen | {"out": f"{path}-best"})])

    def _changes(self, earlier: dict[str, Any]) -> list[str]:
        def facts(settings: dict[str, Any], space: dict[str, Any], cwd: Path) -> dict[str, str]:
            given = {name: value for name, value in settings.items() if name in _BINDING}
            # By their last part, so that a study can move to another machine with its data.
            for name in given.keys() & {"data", "val", "task"}:
                given[name] = ", ".join((cwd / line).resolve().name for line in str(given[name]).split("\n"))
            return {name: str(value) for name, value in (given | space).items()}

        before = facts(earlier["settings"], earlier["space"], Path(earlier["cwd"]))
        now = facts(self.settings, self.space, Path.cwd())
        return [
            f"{flag_of(name)} was {before.get(name, 'not given')}, and is now {now.get(name, 'not given')}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
