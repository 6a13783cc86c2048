import os
import pty
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.faults.runs import TASK, Folder, Run, hear_signals, wait_until
from tests.runtime.commands import KILN, kiln, kiln_json
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, TRAIN, contents, environment, write_images


def states(cwd, *folders):
    return {job["path"]: job["state"] for job in kiln_json("runs", "list", *folders, cwd=cwd)}


@pytest.fixture
def finished(tmp_path):
    fit(Toy(), Settings(out=tmp_path / "runs/猫 one"), CPU)
    return tmp_path / "runs/猫 one"


@pytest.mark.ci
def test_a_run_s_state_is_true_through_its_life(tmp_path):
    run = Run(tmp_path, "run", "--epochs", 8, "--checkpoint-every", 5)
    with run.started(FAULT_STEP_SECONDS="0.1") as process:
        process.wait_for_steps(7)
        process.signal_group(signal.SIGSTOP)  # so that it cannot finish meanwhile
        assert states(tmp_path, ".") == {"run": "running"}
        assert "is running" in kiln("runs", "delete", "run", "--yes", cwd=tmp_path, status=2).stderr
        assert "is running" in kiln("runs", "rerun", "run", cwd=tmp_path, status=2).stderr
    assert states(tmp_path, ".") == {"run": "killed"}
    assert "not running; its state is killed" in kiln("runs", "stop", "run", cwd=tmp_path).stdout
    (run.path / ".stop").write_text("left over")
    assert "resuming after step" in kiln("runs", "rerun", "run", cwd=tmp_path).stdout
    before = contents(run.path)
    kiln("runs", "rerun", "run", cwd=tmp_path)
    assert states(tmp_path, ".") == {"run": "done", "run-2": "done"} and contents(run.path) == before
    assert Folder(tmp_path / "run-2").outcome() == run.outcome()
    assert "the run was killed" in kiln("runs", "show", "run", cwd=tmp_path).stdout
    assert kiln("runs", "logs", "run", "-n", 1, cwd=tmp_path).stdout.endswith("done after 72 steps\n")


@pytest.mark.release
def test_several_stop_at_once_and_save(tmp_path):
    one, two = Run(tmp_path, "one", "--epochs", 900), Run(tmp_path, "two", "--epochs", 900, "--nproc-per-node", 2)
    with one.started(FAULT_STEP_SECONDS="0.1") as first, two.started(FAULT_STEP_SECONDS="0.1") as second:
        for process in (first, second):
            process.wait_for_steps(2)
        assert kiln("runs", "stop", "one", "two", cwd=tmp_path).stdout.count(": stopped, ") == 2
        for process in (first, second):
            process.ends_with(143)
    assert [run.events("signal")[0]["lost_steps"] for run in (one, two)] == [0, 0]


@pytest.mark.ci
def test_a_detached_run_outlives_its_terminal(tmp_path):
    terminal, other_end = pty.openpty()
    command = [*TRAIN, "--task", TASK, "--out", "runs/far", "--epochs", "900", "--deterministic", "--detach"]
    shell = ["setsid", "--ctty", "--wait", "bash", "-c", '"$@"; echo returned $?; sleep 500', "-", *command]
    variables = environment(FAULT_STEP_SECONDS="0.1", CUDA_VISIBLE_DEVICES="")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    with subprocess.Popen(shell, cwd=tmp_path, env=variables, preexec_fn=hear_signals, **streams):
        os.close(other_end)
        said = b""
        while not re.search(rb"returned \d", said):
            said += os.read(terminal, 4096)
        os.close(terminal)  # as when the SSH connection drops
    pid, run = int(re.search(rb"as process (\d+)", said)[1]), Folder(tmp_path / "runs/far")
    try:
        steps = len(run.steps())
        wait_until(lambda: len(run.steps()) > steps + 5, "more steps")
        assert "another run is writing" in kiln(*command[3:], cwd=tmp_path, status=2).stderr
        follow = [*KILN, "runs", "logs", "--follow", "far"]
        with subprocess.Popen(follow, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as logs:
            kiln("runs", "stop", "far", cwd=tmp_path)
            assert re.search(r"(?s)samples to train on.*stopped: [\d,]+ steps", logs.stdout.read())
        assert states(tmp_path) == {"runs/far": "stopped"}
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_a_run_that_resumes_is_running_before_it_has_loaded_its_task(finished, tmp_path):
    (tmp_path / "slow.py").write_text("import time; open('loading', 'w'); time.sleep(500)")
    with Run(tmp_path, "run", "--out", finished, "--task", "slow.py").started() as process:
        process.wait_until((tmp_path / "loading").exists, "the task's import")
        kiln("runs", "delete", finished, "--yes", cwd=tmp_path, status=2)
        kiln("runs", "stop", finished, cwd=tmp_path)
        process.ends_with(143)


@pytest.mark.ci
def test_a_rerun_from_another_folder_keeps_every_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path / "project/images").parent)
    for model, out in (("small-cnn", "base"), ("base", "tuned")):
        settings = Settings(
            data=Path("images"), model=model, image_size=8, max_steps=1, out=Path(out), cache=Path("cache")
        )
        fit(*open_task(settings), CPU)
    kiln("runs", "rerun", "project/tuned", cwd=tmp_path)
    assert states(tmp_path, "project")["project/tuned-2"] == "done"
    assert list(tmp_path.iterdir()) == [tmp_path / "project"]


def test_a_detached_run_that_cannot_start_says_so(tmp_path):
    assert "nowhere" in kiln("train", "--data", "nowhere", "--out", "runs/x", "--detach", cwd=tmp_path, status=2).stderr
    assert states(tmp_path) == {"runs/x": "failed"}
    kiln("runs", "delete", "x", "--yes", cwd=tmp_path)
    assert not (tmp_path / "runs/x").exists()


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "maybe\n"])
def test_delete_asks_first(finished, tmp_path, answer):
    before = contents(finished)
    assert "[y/N]" in kiln("runs", "delete", finished.name, cwd=tmp_path, typed=answer, status=1).stdout
    assert contents(finished) == before


def test_delete_takes_only_what_a_run_wrote(finished, tmp_path):
    fit(Toy(), Settings(out=finished, fresh=True), CPU)
    other, photos = shutil.copytree(finished, tmp_path / "runs/two"), tmp_path / "photos"
    photos.mkdir()
    (photos / "settings.json").write_text('{"format": 1}')
    mine = [".thesis.partial", "notes.txt", "report.html", "tensorboard/events.out.tfevents.1", "train.log", "wandb/a"]
    for name in mine:
        (other / name).parent.mkdir(exist_ok=True)
        (other / name).write_text("mine")
    (other / "compile-cache").symlink_to(photos)
    kiln("report", finished, cwd=tmp_path)
    for stranger in ("photos", "runs", "."):
        assert "not a run folder" in kiln("runs", "delete", finished, stranger, "-y", cwd=tmp_path, status=2).stderr
    assert finished.exists()
    assert "notes.txt" in kiln("runs", "delete", finished, "two", cwd=tmp_path, typed="y\n").stdout
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert left == ["photos/settings.json", *(f"runs/two/{name}" for name in mine)]
    assert not finished.exists()


def test_a_run_of_format_1_is_listed_shown_and_reported(tmp_path):
    old = next(Path(__file__).parents[1].glob("rundir/format-1/**/settings.json")).parent
    shutil.copytree(old, tmp_path / "runs/old")
    assert kiln_json("runs", "show", "old", cwd=tmp_path)["progress"] > 0
    assert "started " in kiln("runs", "logs", "old", cwd=tmp_path).stdout
    assert "cost: ¥" in kiln("report", "old", "--price", "¥1.2", cwd=tmp_path).stdout


def test_what_cannot_be_done_is_reported(finished, tmp_path):
    assert "kiln.fit" in kiln("runs", "rerun", finished, cwd=tmp_path, status=2).stderr
    assert "did you mean runs/猫 one?" in kiln("runs", "show", "猫 on", cwd=tmp_path, status=2).stderr
