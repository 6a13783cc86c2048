import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.faults.kills import survive_kills
from tests.faults.runs import Run, children_of, hear_signals
from tests.runtime.training import TRAIN, environment


def test_kills_at_random_moments_leave_the_result_as_it_is(tmp_path):
    assert survive_kills(tmp_path, kills=3, seed=0)["resumes"] == 3


@pytest.mark.ci
def test_a_signal_to_the_whole_group_loses_no_step_and_a_time_limit_pauses(tmp_path):
    run = Run(tmp_path, "run", "--max-steps", 10**4, "--workers", 2, FAULT_STEP_SECONDS="0.05")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        with run.started() as process:
            process.wait_for_steps(3)
            assert len(children_of(process.trainer())) >= 2
            process.signal_group(number)
            said = process.ends_with(128 + number)
        assert "Traceback" not in said
        assert run.last_checkpoint().name.startswith(f"step-{run.steps()[-1]:010}")
    assert "time limit" in run.finish("--time-limit", "1s", status=75)

    assert run.steps() == list(range(1, run.summary()["steps"] + 1))
    history = [(event.get("cause"), event["lost_steps"]) for event in run.events("signal", "fault", "resume")]
    assert history[::2] == [("SIGTERM", 0), ("SIGINT", 0), ("SIGUSR1", 0), ("time limit", 0)]
    assert history[1::2] == [(None, 0)] * 3


@pytest.mark.release
@pytest.mark.parametrize("launch", [[], ["nohup"]], ids=["plain", "nohup"])
def test_a_terminal_that_hangs_up_saves_and_stops_a_run_unless_it_is_under_nohup(tmp_path, launch):
    run, (terminal, other_end) = Run(tmp_path, "run", "--max-steps", 40), pty.openpty()
    command = ["setsid", "--ctty", *launch, *TRAIN, *map(str, run.flags)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    variables = environment(**run.variables, FAULT_STEP_SECONDS="0.1")
    with subprocess.Popen(command, cwd=tmp_path, env=variables, preexec_fn=hear_signals, **streams) as process:
        os.close(other_end)
        os.set_blocking(terminal, False)
        while len(run.steps()) < 3:
            assert process.poll() is None
            with suppress(OSError):
                os.read(terminal, 2**16)
            time.sleep(0.02)
        os.close(terminal)
    assert (process.returncode, run.summary()["status"]) == ((0, "done") if launch else (129, "stopped"))
    assert run.last_checkpoint().name.startswith(f"step-{run.steps()[-1]:010}")
