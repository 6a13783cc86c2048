import signal

from tests.faults.kills import survive_kills
from tests.faults.runs import Run, children_of


def test_kills_at_random_moments_leave_the_result_as_it_is(tmp_path):
    assert survive_kills(tmp_path, kills=3, seed=0)["resumes"] == 3


def test_a_signal_to_the_whole_group_loses_no_step_and_a_time_limit_pauses(tmp_path):
    run = Run(tmp_path, "run", "--max-steps", 10**4, "--workers", 2, FAULT_STEP_SECONDS="0.05")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        with run.started() as process:
            process.wait_for_steps(3)
            assert len(children_of(process.pid)) >= 2
            process.signal_group(number)
            said = process.ends_with(128 + number)
        assert "Traceback" not in said
        assert run.last_checkpoint().name.startswith(f"step-{run.steps()[-1]:010}")
    assert "time limit" in run.finish("--time-limit", "1s", status=75)

    assert run.steps() == list(range(1, run.summary()["steps"] + 1))
    history = [(event.get("cause"), event["lost_steps"]) for event in run.events("signal", "fault", "resume")]
    assert history[::2] == [("SIGTERM", 0), ("SIGINT", 0), ("SIGUSR1", 0), ("time limit", 0)]
    assert history[1::2] == [(None, 0)] * 3
