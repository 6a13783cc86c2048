"""Optuna's study: which settings to try next, and which trial to prune."""

import math
import sqlite3
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.exc import DatabaseError

from kiln.errors import InputError
from kiln.migrations import migrate_study
from kiln.tune.space import Range, Space

_RANDOM_TRIALS = 5
_TRIALS_BEFORE_PRUNING = 3
_STATES = {TrialState.COMPLETE: "done", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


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

    def is_hopeless(self, trial: Trial, goal: list[str], progress: int, metrics: dict[str, float | None]) -> bool:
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
