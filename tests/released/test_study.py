"""A study that searched a setting under its former name goes on under the new one."""

import json

import optuna

from kiln.run_files import read_json
from kiln.tune.search import Study
from kiln.tune.spec import read_space


def test_a_study_keeps_the_trials_of_a_renamed_setting(tmp_path):
    stored = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", study_name="kiln", direction="maximize")
    value = stored.ask().suggest_float("clip", 1, 2)
    study = Study(tmp_path / "study.db", read_space(["max-grad-norm=1.0..2.0:linear"], fixed=()), seed=0, prune=False)
    assert study.next_trial().params == {"max_grad_norm": value}

    arguments = ["--keep", "last", "--space=clip=1..2"]
    document = {"space": {"clip": "1..2"}, "trials": [{"params": {"clip": value}}], "arguments": arguments}
    (tmp_path / "study.json").write_text(json.dumps(document))
    assert read_json(tmp_path / "study.json") == {
        "space": {"max_grad_norm": "1..2"},
        "trials": [{"params": {"max_grad_norm": value}}],
        "arguments": ["--keep-weights", "last", "--space=max_grad_norm=1..2"],
    }
