"""What a study is, without Optuna: its search space, each trial's part of the machine, and study.json."""

import difflib
import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.launch.rank import gpus_for
from kiln.run_files import REPORT, STUDY, STUDY_STORE, TRIALS, is_own_report
from kiln.rundir.folder import RunFolder
from kiln.rundir.records import StudyRecord
from kiln.settings import Settings
from kiln.settings.declaration import DECLARATIONS, SMALL_MODEL, flag_of
from kiln.settings.resolve import FIELD_OF, as_flags, normalized, read_document
from kiln.settings.specs import LANGUAGE_MODELING, OPTIMIZERS, Target, target_of
from kiln.system.machine import Machine

SEARCHABLE = [name for name, declared in DECLARATIONS.items() if declared.searchable]
_EXAMPLE = "write a range, such as lr=1e-5..1e-2, or choices, such as batch-size=16,32,64."
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|(?<!\.)\.\d+)(?:e[-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}) *(?:\.\.|:|~|to) *({_NUMBER})(?:[ :,]+(log|linear))?", re.IGNORECASE)
_LOG_FROM_RATIO = 10
_MAX_CHOICES = 1000
Result = dict[str, Any]
"""A trial's number, state, score and settings."""


_BINDING = [*SEARCHABLE, "data", "val", "task", "objective"]
_SEARCH_ONLY = ("time_limit", "metrics_port")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}{':log' if self.log else ':linear'}"


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    def __str__(self) -> str:
        return ",".join(map(as_text, self.values))


Space = dict[str, Range | Choices]


def as_text(value: object) -> str:
    return "auto" if value is None else str(value)


def default_space(settings: Settings, *, is_text: bool, fixed: Collection[str]) -> Space:
    if target_of(settings.objective) == Target.PREFERENCE:
        lr = Range(2e-6, 2e-4, True)
    elif is_text:
        lr = Range(5e-5, 2e-3, True) if settings.lora or not settings.pretrained else Range(1e-5, 2e-4, True)
    elif settings.task or settings.model_name == SMALL_MODEL or not settings.pretrained:
        lr = Range(1e-4, 3e-2, True)
    else:
        lr = Range(2e-5, 5e-3, True)
    usual = OPTIMIZERS[settings.optimizer]
    lr = Range(lr.low * usual.lr_factor, lr.high * usual.lr_factor, True)
    decay = Range(1e-4, 0.3, True) if usual.weight_decay > 0.01 else Range(1e-6, 1e-3, True)
    space: Space = {"lr": lr, "weight_decay": decay, "warmup": Range(0.0, 0.2, False)}
    if settings.warmup_steps is not None:
        del space["warmup"]
    # With a fixed number of steps, a larger batch would win by seeing more.
    if not settings.max_steps and settings.objective not in LANGUAGE_MODELING:
        space["batch_size"] = Choices((16, 32) if is_text else (32, 64, 128))
    if not (space := {name: values for name, values in space.items() if name not in fixed}):
        raise InputError(
            "every setting of the default search space is given.", "leave one out, or add --space NAME=VALUES."
        )
    return space


def read_space(items: Sequence[str], *, fixed: Collection[str]) -> Space:
    """Each item is NAME=VALUES or a file. A later one overrides an earlier one."""
    space: Space = {}
    for item in items:
        name, equals, values = item.partition("=")
        if equals and not os.path.lexists(item):
            space |= [_dimension(name, values, f"--space {item}")]
        else:
            space |= _from_file(Path(os.path.expanduser(item)))  # noqa: PTH111  (Path's own raises)
    if both := next((name for name in space if name in fixed), None):
        raise InputError(f"{flag_of(both)} is both given and searched.", "drop one of the two.")
    if "warmup" in space and "warmup_steps" in (*fixed, *space):
        raise InputError("--warmup is searched, and --warmup-steps overrides it.", "drop one of the two.")
    return space


def _from_file(path: Path) -> Space:
    if not os.path.lexists(path):
        raise InputError(f"--space {path} is neither a file nor NAME=VALUES.", _EXAMPLE)
    document = read_document(path, "--space")
    if not document or not isinstance(document, dict):
        raise InputError(f"{path} does not hold keys and values.", 'write lines such as lr = "1e-5..1e-2".')
    space: Space = {}
    for key, values in document.items():
        name, dimension = _dimension(key, values, f"{key} in {path}")
        if name in space:
            raise InputError(f"{path} sets {name} twice.", "keep one of the two keys.")
        space[name] = dimension
    return space


def _dimension(key: str, values: object, source: str) -> tuple[str, Range | Choices]:
    name = FIELD_OF.get(normalized(key), normalized(key))
    if name not in SEARCHABLE:
        near = difflib.get_close_matches(name, SEARCHABLE, n=1)
        fix = f"did you mean {near[0]}?" if near else f"search these: {', '.join(SEARCHABLE)}."
        raise InputError(f"{source}: {key!r} is not a setting that can be searched.", fix)
    if isinstance(values, dict):
        if not {"low", "high"} <= values.keys() <= {"low", "high", "log"}:
            raise InputError(f"{source} has the keys {', '.join(values)}.", "give low, high and, optionally, log.")
        log = _value("pretrained", values["log"], source) if "log" in values else None
        return name, _range(name, values["low"], values["high"], log, source)
    if not isinstance(values, list):
        text = unicodedata.normalize("NFKC", as_text(values)).strip().strip("[]")
        if found := _RANGE.fullmatch(text):
            return name, _range(name, found[1], found[2], found[3] and found[3].lower() == "log", source)
        if re.search(r"\d,0\d", text):
            raise InputError(
                f"{source} has a decimal comma, and commas separate choices.", "write decimals with a point."
            )
        values = text.split(",")
    choices = tuple(dict.fromkeys(_value(name, each, source) for each in values[: _MAX_CHOICES + 1] if each != ""))
    if not 0 < len(choices) <= _MAX_CHOICES:
        raise InputError(f"{source} has {'too many' if choices else 'no'} values.", _EXAMPLE)
    return name, Choices(choices)


def _range(name: str, first: object, last: object, log: Any, source: str) -> Range:
    low, high = _value(name, first, source), _value(name, last, source)
    if not all(type(end) in (int, float) for end in (low, high)) or not low < high:
        raise InputError(f"{source} is not a range from a lower number to a higher one.", _EXAMPLE)
    if log and low <= 0:
        raise InputError(f"{source} is on a log scale, which cannot begin at {low:g}.", "begin above 0.")
    return Range(low, high, 0 < _LOG_FROM_RATIO * low <= high * (1 + 1e-9) if log is None else log)


def _value(name: str, value: object, source: str) -> Any:
    kind, text = DECLARATIONS[name].kind, as_text(value).strip()
    try:
        if isinstance(value, dict | list):
            raise ValueError(text)
        return kind.parse(text)
    except ValueError:
        raise InputError(f"{source} cannot take {text[:80]!r}.", f"give {kind.expected}; {_EXAMPLE}") from None


def slots_for(machine: Machine, settings: Settings, parallel: int | None) -> list[dict[str, Any]]:
    """For each concurrent trial, the settings that limit it to its part of the machine."""
    gpus = gpus_for(machine, settings.device)
    if (settings.nproc_per_node or 1) > 1:
        if (parallel or 1) > 1:
            raise InputError("--parallel needs trials of one process each.", "drop it, or --nproc-per-node.")
        return [{}]
    count = parallel or max(1, gpus)
    slots: list[dict[str, Any]] = [{"nproc_per_node": 1} for _ in range(count)]
    for number, slot in enumerate(slots):
        if gpus > 1:
            slot["device"] = f"cuda:{number % gpus}"
        if settings.metrics_port:
            slot["metrics_port"] = settings.metrics_port + number
        if count > 1 and not gpus and not settings.threads and not machine.omp_threads:
            slot["threads"] = max(1, int(machine.cpus / count))
        if count > 1 and settings.workers is None:
            slot["workers"] = min(16, max(1, int(machine.cpus / count * (0.75 if gpus else 0.25))))
        if 0 < gpus < count and not settings.memory_fraction:
            slot["memory_fraction"] = round(0.9 / -(-count // gpus), 3)
    return slots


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

    def write(
        self, status: str, trials: Sequence[Result] = (), best: Result | None = None, goal: list[str] | None = None
    ) -> dict[str, Any]:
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
            "trials": list(trials),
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
