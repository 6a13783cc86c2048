import json
import shlex
import signal
from itertools import pairwise

import pytest

from kiln.rundir.folder import marked_alive
from tests.faults.runs import TASK, Folder, Run, wait_until
from tests.runtime.commands import KILN, kiln, kiln_json
from tests.runtime.training import read_json

TUNE = [*KILN, "tune"]


def trial_states(study):
    return [trial["state"] for trial in read_json(study.path / "study.json")["trials"]]


@pytest.mark.ci
def test_a_study_survives_a_kill_and_a_stop_and_its_command_trains_the_best(tmp_path):
    study = Run(tmp_path, "study", "--epochs", 3, "--trials", 3, "--checkpoint-every", 2)
    second = Folder(study.path / "trials/1")
    with study.started(program=TUNE, FAULT_STEP_SECONDS="0.3", KILN_BATCH_SIZE="32") as process:
        process.wait_until(lambda: len(second.steps()) > 2, "the second trial")
        process.signal_group(signal.SIGKILL)
    wait_until(lambda: kiln_json("runs", "show", second.path, cwd=tmp_path)["state"] == "killed", "the trial's end")
    assert kiln_json("runs", "show", "study", cwd=tmp_path)["state"] == "killed"
    assert "a different study: --epochs was 3" in study.finish(
        "--epochs", 4, "--batch-size", 32, program=TUNE, status=2
    )

    with study.started("--batch-size", 32, program=TUNE, FAULT_STEP_SECONDS="0.5") as process:
        process.wait_until(Folder(study.path / "trials/2").steps, "the third trial")
        assert "stopped, 2/3 trials" in kiln("runs", "stop", "study", cwd=tmp_path).stdout
        process.ends_with(143)
    closing = kiln("runs", "rerun", "study", cwd=tmp_path).stdout.splitlines()[-1]
    assert trial_states(study) == ["done"] * 3 and second.events("resume")

    result = kiln_json("tune", *study.flags, "--batch-size", 32, cwd=tmp_path)
    summaries = [read_json(path) for path in study.path.glob("trials/*/summary.json")]
    assert (result["trials"], result["best_value"]) == (3, max(summary["val_accuracy"] for summary in summaries))
    assert set(result["best_params"]) == {"lr", "weight_decay", "warmup"}
    assert shlex.split(result["command"])[:-1] == shlex.split(closing)[:-1]
    kiln(*shlex.split(closing), cwd=tmp_path)
    best = study.path / f"trials/{result['best_trial']}/model.safetensors"
    assert (tmp_path / "study-best/model.safetensors").read_bytes() == best.read_bytes()

    kiln("report", "study", cwd=tmp_path)
    assert (study.path / "report.html").read_text().count('<span class="state done">') == 4
    kiln("runs", "delete", "study", "--yes", cwd=tmp_path)
    assert not study.path.exists()


@pytest.mark.release
def test_trials_run_side_by_side_and_one_that_fails_or_lags_does_not_end_the_study(tmp_path):
    # Whatever the sampler draws, the trial's number decides its fate.
    (tmp_path / "task.py").write_text(
        TASK.read_text()
        + """
NUMBER = int(os.environ["KILN_OUT"].rpartition("/")[2])
Faulty.goal = ("min", "badness")
Faulty.metrics = lambda self, outputs, batch: {"badness": torch.full([len(outputs)], [3, 0, 2, 4, 1, 9][NUMBER])}
os.environ["FAULT_STEP_SECONDS"] = "0.5" if NUMBER == 5 else "0.05"
assert NUMBER != 1, "a bug in one trial"
"""
    )
    flags = "--task", "task.py", "--epochs", 4, "--trials", 6, "--parallel", 2, "--space", "lr=0.001..0.01"
    result = kiln("tune", *flags, "--json", cwd=tmp_path)
    study = Folder(tmp_path / "runs/task-tune")
    assert trial_states(study) == ["done", "failed", "done", "done", "done", "pruned"]
    assert "a bug in one trial" in result.stderr
    assert [json.loads(result.stdout)[key] for key in ("trials", "best_value", "best_trial")] == [6, 1, 4]
    assert len(Folder(study.path / "trials/5").steps()) < 36
    starts = [Folder(study.path / f"trials/{n}").events("start", "end") for n in (0, 2, 3, 4)]
    spans = sorted((start["began"], end["time"]) for start, end in starts)
    assert any(later[0] < earlier[1] for earlier, later in pairwise(spans))
    assert not list(study.path.glob("trials/*/checkpoints"))


@pytest.mark.release
def test_a_study_in_which_all_fail_says_why_and_starts_over(tmp_path):
    for _ in range(2):
        result = kiln("tune", "--model", "resnet1800", "--trials", 1, "--out", "s", cwd=tmp_path, status=1)
        assert "every trial failed" in result.stderr and "resnet1800" in result.stderr
    assert (tmp_path / "s/previous/1/study.db").exists()
    for command in ("logs", "show"):
        assert "resnet1800" in kiln("runs", command, "s", cwd=tmp_path).stdout
    with marked_alive(tmp_path / "s/trials/0"):
        assert "trials/0 is running" in kiln("runs", "delete", "s", "--yes", cwd=tmp_path, status=2).stderr
    kiln("runs", "delete", "s", "--yes", cwd=tmp_path)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    "flags", [("--trials", 0), ("--space", "lora=on,off"), ("--data", "nowhere"), ("--lr", 1, "--space", "lr=1,2")]
)
def test_bad_input_is_refused_before_any_trial(tmp_path, flags):
    assert "fix: " in kiln("tune", *flags, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())
