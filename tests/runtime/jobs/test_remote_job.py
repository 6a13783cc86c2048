"""A job that `torchkiln run --host` follows: its log, its status, and a power-off that waits for the result."""

import os
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.ci


def start(tmp_path, program):
    (job := tmp_path / "project/job").mkdir(parents=True)
    (job / "attached").touch()
    (job.parent / "work.py").write_text(program)
    flags = ["--detach", "--out=runs/a", "--shutdown-when=ended", f"--shutdown-command=touch {tmp_path}/off"]
    command = [sys.executable, "-m", "kiln", "train", *flags, "work.py", str(tmp_path)]
    environ = os.environ | {"TORCHKILN_JOB": "job", "HF_TOKEN": "hf_" + "a1B" * 12}
    return job, subprocess.Popen(command, cwd=job.parent, env=environ)


def test_the_machine_stays_on_until_the_result_is_home(tmp_path):
    job, train = start(tmp_path, "import os; print('said', os.environ['HF_TOKEN']); raise SystemExit(7)")
    with train:
        while not (job / "status").exists():
            assert train.poll() is None
            time.sleep(0.05)
        offset, log = (job / "log-at").read_text().split()
        assert "said ***" in (job.parent / log).read_text()[int(offset) :]
        with pytest.raises(subprocess.TimeoutExpired):
            train.wait(1)
        assert ((job / "status").read_text(), (tmp_path / "off").exists()) == ("7\n", False)
        (job / "home").touch()
    assert (train.returncode, (tmp_path / "off").exists()) == (7, True)


def test_it_stays_on_for_weights_that_would_not_go_home(tmp_path):
    job, train = start(tmp_path, "import sys; open(sys.argv[1] + '/model.pt', 'w').write('x')")
    assert (train.wait(), (tmp_path / "off").exists()) == (0, False)
    assert "model.pt, outside the folder that goes home" in (job.parent / "runs/a/kiln.log").read_text()
