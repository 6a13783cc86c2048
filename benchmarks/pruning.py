"""Counts the steps that pruning saves in a hyperparameter search on the digits: `python -m benchmarks.pruning`.

It uses `kiln tune`'s study and default search space. Trials train in this process, so torch is imported only once.
"""

import argparse
import signal
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.observe.events import Event, Started, Validated
from kiln.run_files import SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.signals import Stopped, StopSignal
from kiln.system.machine import Machine, probe
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from kiln.tune.search import Study
from kiln.tune.spec import default_space


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="trials in each search")
    parser.add_argument("--seeds", type=int, default=5, help="number of searches to average")
    options, machine = parser.parse_args(), probe()
    savings = []
    print(
        "| Seed | Steps, unpruned | Steps, pruned | Saved | Best accuracy, unpruned | Pruned |\n" + "| --- " * 6 + "|"
    )
    for seed in range(options.seeds):
        (whole, best), (cut, best_cut) = (_search(machine, seed, options.trials, prune) for prune in (False, True))
        savings.append(1 - cut / whole)
        print(f"| {seed} | {whole:,} | {cut:,} | {savings[-1]:.0%} | {best:.2%} | {best_cut:.2%} |", flush=True)
    print(f"saved: {statistics.fmean(savings):.0%} on average")


def _search(machine: Machine, seed: int, trials: int, prune: bool) -> tuple[int, float]:
    settings = Settings(seed=seed, deterministic=True, device="cpu", workers=0)
    with tempfile.TemporaryDirectory() as folder:
        study = Study(
            Path(folder, "study.db"), default_space(settings, is_text=False, fixed=()), seed=seed, prune=prune
        )
        for number in range(trials):
            trial, out = study.next_trial(), Path(folder, str(number))
            pruner = _PruningSink(study, trial)
            try:
                task, filled = open_task(replace(settings, out=out, **study.params_of(trial)))
                study.complete(trial, fit(task, filled, machine, sinks=[pruner], stop=pruner.stop))
            except Stopped:
                study.prune(trial, RunFolder(out).read(SUMMARY)["steps"])
        ended = study.trials()
    return sum(trial["steps"] for trial in ended), max(trial["value"] for trial in ended if trial["state"] == "done")


class _PruningSink:
    def __init__(self, study: Study, trial: Any) -> None:
        self.stop, self._study, self._trial, self._epochs = StopSignal(), study, trial, 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Started):
            self._epochs = event.epochs
        elif isinstance(event, Validated) and event.goal:
            should_prune = self._study.should_prune(self._trial, list(event.goal), event.epoch, dict(event.metrics))
            if should_prune and event.epoch < self._epochs:
                self.stop.signal_number = signal.SIGTERM

    def close(self) -> None:
        pass


if __name__ == "__main__":
    main()
