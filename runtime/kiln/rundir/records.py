"""What a folder says about its job: what must match for a resume, and a class for a run, a command and a study.

The identity's keys are stored in run folders, and one that an earlier run lacks is not compared: never rename one.
"""

import json
import os
import re
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from kiln import run_files as names
from kiln.checkpoints import CheckpointDir
from kiln.errors import Finding, InputError, print_stderr
from kiln.migrations import current_facts
from kiln.observe.events import last_records, read_records, to_json_text
from kiln.observe.terminal import scores_in
from kiln.run_files import (
    ATTEMPTS,
    CHECKPOINTS,
    COMMAND,
    CWD,
    DATA_SPEC,
    EVENTS,
    IDENTITY,
    LOG,
    SETTINGS,
    STUDY,
    STUDY_STORE,
    SUMMARY,
    has_command_summary,
    is_command_run,
    is_run_folder,
    is_study,
    own_paths,
    require_free,
    result_paths,
)
from kiln.rundir.completeness import (
    Completeness,
    File,
    Files,
    LooseWeights,
    command_files,
    files_among,
    is_aside,
    is_numbered,
    is_temporary,
    may_hold_state,
    superseded,
)
from kiln.rundir.folder import Attempts, RunFolder, is_alive
from kiln.settings import Settings, flag_of
from kiln.settings.declaration import DECLARATIONS
from kiln.settings.resolve import as_flags
from kiln.settings.specs import CLASSIFICATION

_BINDING = [name for name, declared in DECLARATIONS.items() if declared.on_resume.startswith("must match")]
_KEEPS_SCORES = {flag_of(name) for name in _BINDING if DECLARATIONS[name].on_resume.endswith("keeps scores")}


def identity_of(
    settings: Settings, *, steps: int, data: dict[str, Any], spec: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`spec` and the working directory are stored with it, but not compared: the digests cover the data."""
    given = {flag_of(name): value for name, value in asdict(settings).items() if name in _BINDING}
    given["--objective"] = settings.objective or CLASSIFICATION
    identity = {"steps": steps, "facts": given | data, CWD: Path.cwd()}
    return json.loads(to_json_text(identity | ({DATA_SPEC: spec} if spec else {})))


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Extending a run is not a difference. What an older version did not record cannot be compared."""
    facts = current_facts(now["facts"], now["facts"])
    before = current_facts(earlier["facts"], facts) if earlier.get("facts") else {}
    found = [_change(name, before[name], value) for name, value in facts.items() if before.get(name, value) != value]
    if not found and now["steps"] < earlier.get("steps", 0):
        found.append(f"--epochs and --max-steps gave {earlier['steps']:,} steps, and now give {now['steps']:,}")
    return found


def has_same_scoring(earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the same weights would still get the same validation scores."""
    facts = {name: value for name, value in now["facts"].items() if name not in _KEEPS_SCORES}
    facts |= {
        name: value for name, value in current_facts(earlier.get("facts", {}), {}).items() if name in _KEEPS_SCORES
    }
    return bool(earlier) and not differences(earlier, {"facts": facts, "steps": earlier.get("steps", 0)})


def require_same_on_all_ranks(identities: list[dict[str, Any]]) -> None:
    """Checks that all ranks have the same identity."""
    for rank, identity in enumerate(identities):
        if found := differences(identities[0], identity) or differences(identity, identities[0]):
            cause = f"rank {rank} was given a different run from rank 0: {'; '.join(found)}."
            raise InputError(cause, "give every node the same command and the same data.")


def _change(name: str, before: object, now: object) -> str:
    if name.endswith(("data", "code")):  # a digest says nothing to a reader
        return f"the {name} has changed"
    return f"{name} was {_shown(before)}, and is now {_shown(now)}"


def _shown(value: object) -> str:
    text = "not given" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:79]}…"


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path
    kind: str
    """`run`, `command` or `study`."""
    state: str
    """`running`, `done`, `stopped`, `failed` or `killed`."""
    progress: int
    length: int | None
    """Steps, or trials."""
    model: str | None
    scores: dict[str, Any]
    error: str | None
    updated: float
    metric: str | None = None
    """The score that selects the best weights."""


class RunRecord(ABC):
    kind: ClassVar[str]
    description: ClassVar[str]
    status_file: ClassVar[str]
    """Changes with every start that does any work."""
    cwd_file: ClassVar[str]
    unit: ClassVar[str] = "steps"
    keeps_deleted: ClassVar[bool] = True
    """Whether a deleted checkpoint stays in the bucket until another takes its place."""
    merges: ClassVar[bool] = False
    """Whether its files can be taken from the bucket one by one, and not only all together."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, RunFolder(path)

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def rerun(self, out: Path, flags: list[str]) -> list[str]:
        """The arguments of `kiln` that run it again in `out`."""

    @abstractmethod
    def own_paths(self) -> list[str]:
        """What torchkiln wrote. What marks the folder comes last, so that a deletion that fails can be tried again."""

    @abstractmethod
    def files(self, known: Collection[str] = ()) -> Files:
        """What --sync keeps in the bucket. `known` are there already."""

    def settings(self) -> dict[str, Any]:
        return self.folder.read(SETTINGS)

    def summary(self) -> dict[str, Any]:
        return self.folder.read(self.status_file)

    def details(self) -> dict[str, Any]:
        """For `kiln runs show --json`."""
        return {"settings": self.settings() or None, "summary": self.summary() or None}

    def command(self) -> list[str] | None:
        return None

    def cwd(self) -> Path:
        """Where its relative paths start: the working directory that it had, if this machine has that."""
        stored = self.folder.read(self.cwd_file).get(names.CWD)
        return Path(stored) if stored and os.access(f"{stored}/", os.X_OK) else Path.cwd()

    def is_finished(self) -> bool:
        return self.summary().get("status") == "done"

    def require_free(self) -> None:
        """Refuses a folder in which this kind of job would overwrite another's files."""
        for other in (kind(self.path) for kind in KINDS.values() if kind is not type(self)):
            if other.exists():
                raise InputError(f"{self.path} holds {other.description}.", "use another --out.")

    def open(self) -> None:
        """With the folder claimed, before anything is downloaded to it."""
        self.require_free()

    def identity(self) -> dict[str, Any]:
        """When it changes, the bucket gets a new generation."""
        return {}

    def step_in(self, paths: Collection[str]) -> int | None:
        """How far these files have come. None if two machines' progress cannot be compared."""
        return None

    def difference_from(self, identity: dict[str, Any]) -> str | None:
        """Why this folder's work cannot be replaced by a save with that identity."""
        return None

    def complete_files(self, changed: set[str], files: Files, saved: Files, *, is_over: bool) -> set[str]:
        """Of the files that differ from the `saved` ones. `is_over` says that nothing writes any more."""
        return changed

    def destroys(self, replaced: Files, new: Collection[str]) -> bool:
        """Whether a save that drops or overwrites `replaced` would lose what an earlier start has made."""
        return False

    def stamp(self) -> list[File | None]:
        """Changes when a start or a trial begins or ends. A save must not span that."""
        paths = [self.path / name for name in (self.status_file, IDENTITY, ATTEMPTS, STUDY_STORE, names.FRESH)]
        return [File.at(path) if path.is_file() else None for path in paths]

    def drop_damaged(self) -> None:  # noqa: B027
        """A damaged checkpoint must not count as being as new as the bucket's copy."""

    def note_sync(self, state: dict[str, Any]) -> None:  # noqa: B027
        """After an upload or a download."""

    def make_room(self, incoming: Collection[str] = ()) -> Path | None:
        """Moves the job aside, for --fresh or for the bucket's files. Returns where to."""
        return (
            self.folder.move_aside(paths) if (paths := [path for path in self.files() if not is_aside(path)]) else None
        )

    def _updated(self, *files: str) -> float:
        return max((path.stat().st_mtime for name in files if (path := self.path / name).exists()), default=0)


class TrainingRecord(RunRecord):
    kind, description, status_file, cwd_file = "run", "a run of train's own training loop", SUMMARY, IDENTITY
    _ALWAYS = (
        SETTINGS,
        IDENTITY,
        EVENTS,
        SUMMARY,
        names.MEASUREMENTS,
        names.MISTAKES,
        names.WANDB_RUN,
        names.SPLIT_KEYS,
    )

    def exists(self) -> bool:
        return is_run_folder(self.path)

    def job(self) -> Job:
        alive = is_alive(self.path)  # first: a run writes its summary before it releases its lock
        settings, summary = self.settings(), self.summary()
        scores = scores_in(summary)
        records = [] if scores and "steps" in summary else last_records(self.path / EVENTS)
        if not scores and (validations := [record for record in records if record["event"] == "validation"]):
            scores = {f"val_{name}": value for name, value in validations[-1]["metrics"].items()}
        steps = [record["step"] for record in records if record["event"] in ("step", "resume")]
        return Job(
            path=self.path,
            kind=self.kind,
            state="running" if alive else summary.get("status", "killed" if settings else "failed"),
            progress=summary.get("steps", steps[-1] if steps else 0),
            length=self.identity().get("steps"),
            model=settings.get("model") or (settings.get("task") and Path(settings["task"]).name),
            scores={name: value for name, value in scores.items() if value is not None},
            error=summary.get("error") if settings or alive else "it exited before training started; see its log",
            updated=self._updated(EVENTS, SETTINGS, LOG, names.JOB),
            metric=summary.get("metric"),
        )

    def rerun(self, out: Path, flags: list[str]) -> list[str]:
        if not (settings := self.settings()):
            raise InputError(f"{self.path} exited before it stored its settings.", "run the train command again.")
        if not settings.get("model") and not settings.get("task"):
            raise InputError(f"{self.path} was made by kiln.fit, and has no task file.", "run that program again.")
        return ["train", f"--config={self.path / SETTINGS}", *flags]

    def own_paths(self) -> list[str]:
        return [names.COMPILED, ".model.partial", *own_paths(self.path), names.WRITTEN]

    def files(self, known: Collection[str] = ()) -> Files:
        if not self.exists():
            return {}
        checkpoints = CheckpointDir(self.path / CHECKPOINTS)
        paths = [f"{CHECKPOINTS}/{name}" for name in {*checkpoints.names()[:1], *checkpoints.by_score()[:1]}]
        paths += {*self._ALWAYS, names.MEMORY_SUMMARY}.intersection(own_paths(self.path))
        paths += [names.MODEL, *result_paths(self.path)] if self.is_finished() else []
        return files_among(self.path, [*paths, LOG])

    def require_free(self) -> None:
        super().require_free()
        require_free(self.path)

    def identity(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.folder.read(IDENTITY).items() if key not in (names.DATA_SPEC, names.CWD)
        }

    def step_in(self, paths: Collection[str]) -> int:
        return max(
            (int(found[1]) for path in paths if (found := re.match(rf"{CHECKPOINTS}/step-(\d+)", path))), default=0
        )

    def difference_from(self, identity: dict[str, Any]) -> str | None:
        has_work = self.step_in(self.files()) or self.folder.read(names.MODEL)
        return "; ".join(differences(identity, self.identity() | {"steps": sys.maxsize})) or None if has_work else None

    def drop_damaged(self) -> None:
        found = CheckpointDir(self.path / CHECKPOINTS)
        next(found.verified(found.names(), lambda it: print_stderr(Finding("sync", "warning", it.cause, it.fix))), None)

    def note_sync(self, state: dict[str, Any]) -> None:
        if self.exists():
            self.folder.write_json(names.SYNC, state)

    def make_room(self, incoming: Collection[str] = ()) -> Path | None:
        own = {*own_paths(self.path), LOG}
        for path in incoming:
            if not {path, os.path.split(path)[0]} & own and os.path.lexists(self.path / path):
                cause = f"{self.path} holds {path}, which no run wrote, and the bucket's run would overwrite it."
                raise InputError(cause, "give another folder, or move that file away.")
        aside, records = self.folder.set_aside(), {*self._ALWAYS, names.MEMORY_SUMMARY, names.MODEL, LOG}
        self.folder.record(path for path in incoming if path not in records and not self.step_in([path]))
        return aside


class CommandRecord(RunRecord):
    kind, description, status_file, cwd_file = "command", "the run of a script or a command", COMMAND, COMMAND
    merges = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._loose: LooseWeights | None = None

    def exists(self) -> bool:
        return is_command_run(self.path)

    def job(self) -> Job:
        alive, summary = is_alive(self.path), self.summary()
        records = list(read_records(self.path / EVENTS, every_step=False))
        training = next((record for record in records[::-1] if record["event"] == "training"), {})
        return Job(
            path=self.path,
            kind=self.kind,
            state="running" if alive else summary.get("status", "killed"),
            progress=summary.get("steps", next((record["step"] for record in records[::-1] if "step" in record), 0)),
            length=training.get("steps") or None,
            model=training.get("model") or self.folder.read(COMMAND).get("name"),
            scores={name: value for name, value in validation_scores(records).items() if value is not None},
            error=summary.get("error"),
            updated=self._updated(EVENTS, COMMAND, LOG),
        )

    def rerun(self, out: Path, flags: list[str]) -> list[str]:
        record = self.folder.read(COMMAND)
        words, cwd = record["command"], self.cwd()
        if record["has_secrets"]:
            cause = f"the secrets in the command of {self.path} were not stored: {shlex.join(words)}"
            raise InputError(
                cause, "run the train command again. Pass secrets as environment variables to allow reruns."
            )
        parts = (part for word in words for part in re.split(r"[=\s]", word) if part)
        if out != self.path and any(Path(os.path.realpath(cwd / part)).is_relative_to(self.path) for part in parts):
            cause = f"the command names {self.path}, so in a new folder it would still write there."
            raise InputError(cause, "run the train command again, with another folder in both places.")
        own = as_flags(record["settings"]) + (["--torchrun"] if record["torchrun"] else [])
        if record.get("resume_args") is not None:
            own.append(f"--resume-args={shlex.join(record['resume_args'])}")
        return ["train", *own, *flags, *words]

    def own_paths(self) -> list[str]:
        """What the command has written is the user's."""
        summary = [SUMMARY] if has_command_summary(self.path) else []
        return [*summary, names.MEMORY_SUMMARY, names.REPORTED, EVENTS, ATTEMPTS, COMMAND]

    def files(self, known: Collection[str] = ()) -> Files:
        return command_files(self.path, Attempts.of(self.folder).since, {*known, LOG})

    def settings(self) -> dict[str, Any]:
        return self.folder.read(COMMAND).get("settings", {})

    def summary(self) -> dict[str, Any]:
        return self.folder.read(COMMAND).get("summary") or {}

    def details(self) -> dict[str, Any]:
        return {"command": self.command()} | super().details()

    def command(self) -> list[str] | None:
        return self.folder.read(COMMAND).get("command")

    def require_free(self) -> None:
        super().require_free()
        # A restore that was interrupted has recorded its attempts, and may not have the command yet.
        for name in () if self.exists() or self.folder.read(ATTEMPTS) else (COMMAND, EVENTS):
            if os.path.lexists(self.path / name):
                cause = f"{self.path} holds {name}, which this run did not write, and would overwrite."
                raise InputError(cause, "use another --out, or move that away.")

    def identity(self) -> dict[str, Any]:
        return {"command": self.command()}

    def complete_files(self, changed: set[str], files: Files, saved: Files, *, is_over: bool) -> set[str]:
        attempts, is_done = Attempts.of(self.folder), self.is_finished()
        # Once the command has succeeded, a name such as data.part is no longer a temporary one.
        files = {
            path: file for path, file in files.items() if not is_aside(path) and (is_done or not is_temporary(path))
        }
        self._loose = self._loose or LooseWeights(saved)
        found = Completeness(
            self.folder, files, attempts.crashed(self.folder) if is_over else attempts, is_done=is_done
        )
        return found.complete_among(changed & files.keys(), self._loose)

    def destroys(self, replaced: Files, new: Collection[str]) -> bool:
        attempts = Attempts.of(self.folder)
        earlier = {path for path, file in replaced.items() if file.mtime_ns < attempts.last_began and not file.link}
        earlier -= superseded(deleted := earlier.difference(new), new)
        # Even a command that resumes starts from scratch if its checkpoint has been deleted.
        return any(map(may_hold_state, filter(is_numbered, earlier & deleted) if attempts.is_resuming else earlier))

    def open(self) -> None:
        super().open()
        Attempts.of(self.folder).crashed(self.folder).write(self.folder)


class StudyRecord(RunRecord):
    kind, description, status_file, cwd_file = "study", "a study of kiln tune", STUDY, STUDY
    unit, keeps_deleted = "trials", False

    def exists(self) -> bool:
        return is_study(self.path)

    def job(self) -> Job:
        alive, study = is_alive(self.path), self.summary()
        trials, status = study.get("trials", []), study.get("status", "running")
        return Job(
            path=self.path,
            kind=self.kind,
            state="running" if alive else "killed" if status == "running" else status,
            progress=sum(trial["state"] != "running" for trial in trials),
            length=max(study["wanted"], len(trials)),
            model=study.get("settings", {}).get("model"),
            scores={study["metric"]: study["best_value"]} if study.get("best_value") is not None else {},
            error=trials[-1].get("error") if trials and status == "failed" else None,
            updated=self._updated(STUDY),
        )

    def rerun(self, out: Path, flags: list[str]) -> list[str]:
        return ["tune", *self.summary()["arguments"], *flags]

    def own_paths(self) -> list[str]:
        return [f"{STUDY_STORE}-journal", STUDY_STORE, STUDY]

    def files(self, known: Collection[str] = ()) -> Files:
        found = files_among(self.path, [STUDY, STUDY_STORE, LOG, names.TRIALS])
        return {path: file for path, file in found.items() if not is_temporary(path)}

    def details(self) -> dict[str, Any]:
        return {"study": self.summary() or None}

    def make_room(self, incoming: Collection[str] = ()) -> Path | None:
        present = [name for name in (names.TRIALS, *self.own_paths()) if os.path.lexists(self.path / name)]
        return self.folder.move_aside(present) if present else None


KINDS: dict[str, type[RunRecord]] = {each.kind: each for each in (CommandRecord, StudyRecord, TrainingRecord)}


def record_of(path: Path) -> RunRecord:
    """A folder that says nothing yet counts as a run."""
    return next(
        (record for kind in (CommandRecord, StudyRecord) if (record := kind(path)).exists()), TrainingRecord(path)
    )


def validation_scores(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The latest of each."""
    validations = [event["metrics"] for event in events if event["event"] == "validation"]
    return {f"val_{name}": value for metrics in validations for name, value in metrics.items()}
