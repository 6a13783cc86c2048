"""A job that `torchkiln run --host` follows: its log, its status, and a power-off that waits for the result."""

import os
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.ci


def start(tmp_path, program, *flags):
    (job := tmp_path / "project/job").mkdir(parents=True)
    (job / "attached").touch()
    (job.parent / "work.py").write_text(program)
    flags = flags or ["--out=runs/a", "--shutdown-when=ended", f"--shutdown-command=touch {tmp_path}/off"]
    command = [sys.executable, "-m", "kiln", "train", "--detach", *flags, "work.py", str(tmp_path)]
    environ = os.environ | {
        "TORCHKILN_JOB": "job",
        "TORCHKILN_REMOTE": "1",
        "HOME": str(tmp_path),
        "HF_TOKEN": "hf_" + "a1B" * 12,
    }
    return job, subprocess.Popen(command, cwd=job.parent, env=environ)


def test_the_machine_stays_on_until_the_result_is_home(tmp_path):
    job, train = start(tmp_path, "import os; print('said', os.environ['HF_TOKEN']); raise SystemExit(7)")
    with train:
        while not (job / "status").exists():
            assert train.poll() is None
            time.sleep(0.05)
        assert "said ***" in (job / "log").read_text()
        with pytest.raises(subprocess.TimeoutExpired):
            train.wait(1)
        assert ((job / "status").read_text(), (tmp_path / "off").exists()) == ("7\n", False)
        (job / "home").touch()
    assert (train.returncode, (tmp_path / "off").exists()) == (7, True)


def test_it_stays_on_for_weights_that_would_not_go_home(tmp_path):
    job, train = start(tmp_path, "import sys; open(sys.argv[1] + '/model.pt', 'w').write('x')")
    assert (train.wait(), (tmp_path / "off").exists()) == (0, False)
    assert "model.pt, outside the folder that goes home" in (job.parent / "runs/a/kiln.log").read_text()


def test_such_weights_are_named_without_a_shutdown_too(tmp_path):
    (tmp_path / "autodl-fs").mkdir()  # where the log would otherwise go
    job, train = start(tmp_path, "import sys; open(sys.argv[1] + '/model.pt', 'w').write('x')", "--")
    assert train.wait() == 0
    assert "model.pt, outside the folder that goes home" in (job.parent / "runs/work.log").read_text()


@pytest.mark.parametrize("flags", [["--out=../elsewhere"], ["--out=a", "--json"]])
def test_a_result_that_would_not_reach_home_is_refused(tmp_path, flags):
    _, train = start(tmp_path, "", *flags)
    assert (train.wait(), (tmp_path / "elsewhere").exists()) == (2, False)


def test_a_train_within_the_job_cannot_power_off_before_the_result_is_home(tmp_path):
    inner = ["-m", "kiln", "train", "--shutdown-when=done", f"--shutdown-command=touch {tmp_path}/off", "--", "true"]
    job, train = start(tmp_path, f"import os, sys; os.execv(sys.executable, [sys.executable, *{inner}])", "--out=a")
    assert (train.wait(), (tmp_path / "off").exists()) == (2, False)
    assert "outermost command" in (job.parent / "a/kiln.log").read_text()


def test_the_follower_sees_a_command_that_deletes_its_log(tmp_path):
    job, train = start(tmp_path, "import os; print('one'); os.remove('a/kiln.log'); print('two')", "--out=a")
    assert (train.wait(), "one\ntwo\n" in (job / "log").read_text()) == (0, True)
