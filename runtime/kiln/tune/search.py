"""Optuna's study, and the search that keeps every slot busy with a trial's process."""

import math
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.exc import DatabaseError

from kiln.errors import InputError, KilnError
from kiln.launch.processes import TRIAL, child_variables
from kiln.launch.rank import STARTED_AT, STUDY_HEARTBEAT, heartbeat_file
from kiln.migrations import migrate_study
from kiln.observe.events import STEP_LINE, Record, Tail, parsed
from kiln.observe.terminal import format_number
from kiln.run_files import CHECKPOINTS, COMPILED, EVENTS, LOG, SUMMARY, TRIALS
from kiln.rundir.folder import RunFolder
from kiln.settings.declaration import variable_of
from kiln.settings.resolve import KEYS
from kiln.signals import PAUSED, Paused, StopSignal, shell_status
from kiln.tune.spec import Range, Space, StudyFile, as_text

_RANDOM_TRIALS = 5
_TRIALS_BEFORE_PRUNING = 3
_STATES = {TrialState.COMPLETE: "done", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}

_NOT_INHERITED = {STARTED_AT, "WANDB_RUN_ID", *map(variable_of, [*KEYS, "config", "json"])}

_POLL_SECONDS = 0.05
_SECONDS_FOR_A_START = 15
_SECONDS_TO_SAVE = 120


class Study:
    """The goal is known only once a trial has validated, so Optuna always maximizes, and a loss is stored negated."""

    def __init__(self, path: Path, space: Space, *, seed: int, prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed = space, seed
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING) if prune else optuna.pruners.NopPruner()
        migrate_study(path)
        try:
            # Through a creator function, since a path may hold characters that are special in a URL.
            opened = {"creator": lambda: sqlite3.connect(path)}
            self._storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=opened)
            self._study = optuna.create_study(
                storage=self._storage, study_name="kiln", direction="maximize", pruner=pruner, load_if_exists=True
            )
        except (DatabaseError, RuntimeError) as error:
            cause = f"cannot read {path}: {getattr(error, 'orig', error)}."
            raise InputError(cause, "add --fresh to start over, which moves that study aside.") from None
        self._interrupted = [trial.number for trial in self._study.get_trials(states=[TrialState.RUNNING])]

    @property
    def goal(self) -> list[str] | None:
        return self._study.user_attrs.get("goal")

    def count_ended(self) -> int:
        return len(self._study.get_trials(deepcopy=False, states=list(_STATES)))

    def next_trial(self) -> Trial:
        """One that was interrupted, with the settings that it had; or else a new one."""
        # A seed for each trial, or a resumed study would draw its first trials again.
        seed = (self._seed * 100_003 + len(self._study.get_trials(deepcopy=False))) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        if self._interrupted:
            study_id, number = self._storage.get_study_id_from_name("kiln"), self._interrupted.pop(0)
            trial = Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))
        else:
            trial = self._study.ask()
        for name, values in self._space.items():
            if not isinstance(values, Range):
                trial.suggest_categorical(name, values.values)
            elif isinstance(values.low, int):
                trial.suggest_int(name, values.low, int(values.high), log=values.log)
            else:
                trial.suggest_float(name, values.low, values.high, log=values.log)
        return trial

    def params_of(self, trial: Trial | FrozenTrial) -> dict[str, Any]:
        """Three digits are enough to type, and the trial trains with just those."""
        params = dict(trial.params)
        for name, value in params.items():
            if isinstance(values := self._space[name], Range) and isinstance(value, float):
                params[name] = min(max(float(f"{value:.3g}"), values.low), values.high)
        return params

    def should_prune(self, trial: Trial, goal: list[str], progress: int, metrics: dict[str, float | None]) -> bool:
        """Reports a validation at this epoch or step, and returns whether to prune the trial."""
        if not self.goal:
            self._study.set_user_attr("goal", list(goal))
        if progress not in self._study.get_trials(deepcopy=False)[trial.number].intermediate_values:
            trial.report(self._signed(metrics.get(goal[1])), progress)
        return trial.should_prune()

    def complete(self, trial: Trial, summary: dict[str, Any]) -> None:
        assert self.goal
        if math.isnan(value := self._signed(summary.get(f"val_{self.goal[1]}"))):
            self.fail(trial, summary["steps"], f"its val_{self.goal[1]} is not a number.")
        else:
            trial.set_user_attr("facts", {"steps": summary["steps"], "val_loss": summary["val_loss"]})
            self._study.tell(trial, value)

    def prune(self, trial: Trial, steps: int) -> None:
        trial.set_user_attr("facts", {"steps": steps})
        self._study.tell(trial, state=TrialState.PRUNED)

    def fail(self, trial: Trial, steps: int, cause: str) -> None:
        trial.set_user_attr("facts", {"steps": steps, "error": cause})
        self._study.tell(trial, state=TrialState.FAIL)

    def trials(self) -> list[dict[str, Any]]:
        return [
            {
                "number": trial.number,
                "state": _STATES.get(trial.state, "running"),
                "value": None if trial.value is None else self._signed(trial.value),
                "params": self.params_of(trial),
                **trial.user_attrs.get("facts", {}),
            }
            for trial in self._study.get_trials(deepcopy=False)
        ]

    def best(self) -> dict[str, Any] | None:
        """The loss breaks ties."""
        done = [trial for trial in self.trials() if trial["state"] == "done"]
        return max(done, key=lambda trial: (self._signed(trial["value"]), -(trial["val_loss"] or 0)), default=None)

    def _signed(self, value: float | None) -> float:
        return math.nan if value is None else -value if self.goal and self.goal[0] == "min" else value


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


@dataclass
class _RunningTrial:
    trial: Trial
    run: TrialRun
    pruned_at: float = 0.0


class Search:
    def __init__(
        self, study: Study, study_file: StudyFile, slots: list[dict[str, Any]], say: Callable[[str], None]
    ) -> None:
        self._study, self._study_file, self._slots, self._say = study, study_file, slots, say
        self._running: dict[int, _RunningTrial] = {}
        self._ended, self._out_of_time = study.count_ended(), False

    def run(self, stop: StopSignal) -> dict[str, Any]:
        """Returns study.json. Trials that a stop or a kill interrupts resume at the next start."""
        try:
            with stop.deferred():
                self._search(stop)
                self._stop_trials()
                stop.check()
            if self._ended < self._study_file.wanted:
                raise Paused
        except BaseException as ending:
            for running in self._running.values():
                running.run.kill()
            self._write("failed" if isinstance(ending, InputError) else "stopped")
            raise
        document = self._write("done" if self._study.best() else "failed")
        if document["best_trial"] is None:
            cause = next(trial["error"] for trial in reversed(document["trials"]) if "error" in trial)
            fix = f"fix that, and run the command again. The logs are in {self._study_file.folder.path / TRIALS}."
            raise KilnError(f"every trial failed; the last one with: {cause}", fix)
        return document

    def _write(self, status: str) -> dict[str, Any]:
        return self._study_file.write(status, self._study.trials(), self._study.best(), self._study.goal)

    def _search(self, stop: StopSignal) -> None:
        is_first_round = True
        while not stop.signal_number:
            self._out_of_time |= not is_first_round and stop.is_within(_SECONDS_FOR_A_START)
            for slot in range(len(self._slots)):
                is_wanted = self._ended + len(self._running) < self._study_file.wanted and not self._out_of_time
                if slot not in self._running and is_wanted:
                    self._start(slot, stop)
            if not self._running:
                return
            is_first_round = False
            time.sleep(_POLL_SECONDS)
            for slot in list(self._running):
                self._poll(slot, is_stopping=lambda: bool(stop.signal_number))

    def _stop_trials(self) -> None:
        for running in self._running.values():
            running.run.stop()
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while self._running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for slot in list(self._running):
                self._poll(slot, is_stopping=lambda: True)

    def _start(self, slot: int, stop: StopSignal) -> None:
        trial, path = self._study.next_trial(), self._study_file.folder.path
        settings = self._study_file.settings | self._slots[slot] | self._study.params_of(trial)
        if stop.deadline:
            settings["time_limit"] = f"{max(1, int(stop.deadline - time.time()) - 1)}s"
        name = path.resolve().name
        variables = {"WANDB_NAME": f"{name}-{trial.number}", "WANDB_RUN_GROUP": name}
        self._write("running")
        self._running[slot] = _RunningTrial(trial, TrialRun(path / TRIALS / str(trial.number), settings, variables))

    def _poll(self, slot: int, *, is_stopping: Callable[[], bool]) -> None:
        running = self._running[slot]
        status = running.run.status  # first, so that no validation of a finished trial is missed
        for record in running.run.new_validations():
            progress = record["step" if self._study_file.settings.get("eval_every") else "epoch"]
            should_prune = self._study.should_prune(running.trial, record["goal"], progress, record["metrics"])
            if should_prune and record["step"] < running.run.steps and not running.pruned_at and status is None:
                running.pruned_at = time.monotonic()
                running.run.stop()
        if status is None:
            if running.pruned_at and time.monotonic() > running.pruned_at + _SECONDS_TO_SAVE:
                running.run.kill()
            return
        del self._running[slot]
        if status > 128 and not running.pruned_at:
            time.sleep(0.5)  # a scheduler signals every process, and this one may be the last
        if status and not running.pruned_at and (status == PAUSED or is_stopping()):
            self._out_of_time = True
        else:
            self._record_result(running)

    def _record_result(self, running: _RunningTrial) -> None:
        study, run, summary = self._study, running.run, running.run.summary
        if summary.get("status") == "done":
            if not study.goal:
                raise InputError("the task has no val_set, so its trials cannot be compared.", "give it one.")
            study.complete(running.trial, summary)
        elif running.pruned_at:
            study.prune(running.trial, summary.get("steps", 0))
        else:
            study.fail(running.trial, summary.get("steps", 0), run.cause_of_failure())
        self._ended += 1
        for bulky in (CHECKPOINTS, COMPILED):  # a finished trial never resumes
            shutil.rmtree(run.folder / bulky, ignore_errors=True)
        document = self._write("running")
        self._say(
            f"{self._ended}/{self._study_file.wanted}  {_describe(document['trials'][running.trial.number], document)}"
        )


def _describe(trial: dict[str, Any], study: dict[str, Any]) -> str:
    params = " ".join(f"{name}={format_number(value)}" for name, value in trial["params"].items())
    outcome = trial.get("error") or f"{study['metric']} {format_number(trial['value'])} after {trial['steps']:,} steps"
    is_best = study["best_trial"] == trial["number"]
    return f"trial {trial['number']} {trial['state']}: {outcome}  ({params}){'  best so far' if is_best else ''}"
