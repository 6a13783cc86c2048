"""Keeps every slot busy with a trial until enough have finished."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optuna.trial import Trial

from kiln.errors import InputError, KilnError
from kiln.observe.formatting import format_number
from kiln.run_files import CHECKPOINTS, COMPILED, TRIALS
from kiln.signals import PAUSED, Paused, StopSignal
from kiln.tune.study import Study
from kiln.tune.study_file import StudyFile
from kiln.tune.trial import TrialRun

_POLL_SECONDS = 0.05
_SECONDS_FOR_A_START = 15
_SECONDS_TO_SAVE = 120


@dataclass
class _Busy:
    trial: Trial
    run: TrialRun
    pruned_at: float = 0.0


class Search:
    def __init__(
        self, study: Study, study_file: StudyFile, slots: list[dict[str, Any]], say: Callable[[str], None]
    ) -> None:
        self._study, self._study_file, self._slots, self._say = study, study_file, slots, say
        self._busy: dict[int, _Busy] = {}
        self._ended, self._out_of_time = study.count_ended(), False

    def run(self, stop: StopSignal) -> dict[str, Any]:
        """Returns study.json. Trials that a stop or a kill interrupts resume at the next start."""
        try:
            with stop.deferred():
                self._search(stop)
                self._wind_down()
                stop.check()
            if self._ended < self._study_file.wanted:
                raise Paused
        except BaseException as ending:
            for busy in self._busy.values():
                busy.run.kill()
            self._study_file.write(self._study, "failed" if isinstance(ending, InputError) else "stopped")
            raise
        document = self._study_file.write(self._study, "done" if self._study.best() else "failed")
        if document["best_trial"] is None:
            cause = next(trial["error"] for trial in reversed(document["trials"]) if "error" in trial)
            fix = f"fix that, and run the command again. The logs are in {self._study_file.folder.path / TRIALS}."
            raise KilnError(f"every trial failed; the last one with: {cause}", fix)
        return document

    def _search(self, stop: StopSignal) -> None:
        is_first_round = True
        while not stop.signal_number:
            self._out_of_time |= not is_first_round and stop.is_within(_SECONDS_FOR_A_START)
            for slot in range(len(self._slots)):
                is_wanted = self._ended + len(self._busy) < self._study_file.wanted and not self._out_of_time
                if slot not in self._busy and is_wanted:
                    self._start(slot, stop)
            if not self._busy:
                return
            is_first_round = False
            time.sleep(_POLL_SECONDS)
            for slot in list(self._busy):
                self._poll(slot, is_stopping=lambda: bool(stop.signal_number))

    def _wind_down(self) -> None:
        for busy in self._busy.values():
            busy.run.stop()
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while self._busy and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for slot in list(self._busy):
                self._poll(slot, is_stopping=lambda: True)

    def _start(self, slot: int, stop: StopSignal) -> None:
        trial, path = self._study.next_trial(), self._study_file.folder.path
        settings = self._study_file.settings | self._slots[slot] | self._study.params_of(trial)
        if stop.deadline:
            settings["time_limit"] = f"{max(1, int(stop.deadline - time.time()) - 1)}s"
        name = path.resolve().name
        variables = {"WANDB_NAME": f"{name}-{trial.number}", "WANDB_RUN_GROUP": name}
        self._study_file.write(self._study, "running")
        self._busy[slot] = _Busy(trial, TrialRun(path / TRIALS / str(trial.number), settings, variables))

    def _poll(self, slot: int, *, is_stopping: Callable[[], bool]) -> None:
        busy = self._busy[slot]
        status = busy.run.status  # first, so that no validation of a finished trial is missed
        for record in busy.run.new_validations():
            progress = record["step" if self._study_file.settings.get("eval_every") else "epoch"]
            should_prune = self._study.is_hopeless(busy.trial, record["goal"], progress, record["metrics"])
            if should_prune and record["step"] < busy.run.steps and not busy.pruned_at and status is None:
                busy.pruned_at = time.monotonic()
                busy.run.stop()
        if status is None:
            if busy.pruned_at and time.monotonic() > busy.pruned_at + _SECONDS_TO_SAVE:
                busy.run.kill()
            return
        del self._busy[slot]
        if status > 128 and not busy.pruned_at:
            time.sleep(0.5)  # a scheduler signals every process, and this one may be the last
        if status and not busy.pruned_at and (status == PAUSED or is_stopping()):
            self._out_of_time = True
        else:
            self._settle(busy)

    def _settle(self, busy: _Busy) -> None:
        study, run, summary = self._study, busy.run, busy.run.summary
        if summary.get("status") == "done":
            if not study.goal:
                raise InputError("the task has no val_set, so its trials cannot be compared.", "give it one.")
            study.complete(busy.trial, summary)
        elif busy.pruned_at:
            study.prune(busy.trial, summary.get("steps", 0))
        else:
            study.fail(busy.trial, summary.get("steps", 0), run.cause_of_failure())
        self._ended += 1
        for bulky in (CHECKPOINTS, COMPILED):  # a finished trial never resumes
            shutil.rmtree(run.folder / bulky, ignore_errors=True)
        document = self._study_file.write(study, "running")
        self._say(
            f"{self._ended}/{self._study_file.wanted}  {_describe(document['trials'][busy.trial.number], document)}"
        )


def _describe(trial: dict[str, Any], study: dict[str, Any]) -> str:
    params = " ".join(f"{name}={format_number(value)}" for name, value in trial["params"].items())
    outcome = trial.get("error") or f"{study['metric']} {format_number(trial['value'])} after {trial['steps']:,} steps"
    is_best = study["best_trial"] == trial["number"]
    return f"trial {trial['number']} {trial['state']}: {outcome}  ({params}){'  best so far' * is_best}"
