"""SIGKILLs at seeded random moments. The tests do a few, and the benchmark a hundred."""

import random
import signal
import time

from tests.faults.runs import Run

_STEP_SECONDS = 0.03
_STEPS_A_LIFE = 20


def survive_kills(cwd, *, kills, seed, ranks=1):
    """Returns the figures, and fails unless the run ends exactly as an uninterrupted one."""
    rng = random.Random(seed)
    flags = ["--max-steps", (kills + 2) * _STEPS_A_LIFE, "--nproc-per-node", ranks]
    whole, run = Run(cwd, f"whole-{ranks}", *flags), Run(cwd, f"killed-{ranks}", *flags, "--checkpoint-every", 4)
    partial, during_saves = run.path / "checkpoints/.partial", 0
    whole.finish(PYTHONHASHSEED="random")  # a new interpreter: forked starts share their string hashes
    for kill in range(kills):
        with run.started(FAULT_STEP_SECONDS=str(_STEP_SECONDS)) as process:
            moment = ("step", "save", "step", "save", "resume")[kill % 5]
            if moment == "resume":
                starts = len(run.events("start"))
                process.wait_until(lambda starts=starts: len(run.events("start")) > starts, "its start")
            else:
                process.wait_for_steps(rng.randint(6, 9))
            if moment == "save":
                process.wait_until(partial.exists, "a save", every=0.0005)
            time.sleep(rng.uniform(0, 0.003 if moment == "save" else 3 * _STEP_SECONDS))
            # The command alone, or its loader's workers too.
            process.kill() if rng.random() < 0.5 else process.signal_group(signal.SIGKILL)
            process.ends_with(-signal.SIGKILL)
            during_saves += partial.exists()
    run.finish()

    resumes, faults = run.events("resume"), run.events("fault")
    assert run.outcome() == whole.outcome()
    assert len(resumes) == len(faults) == kills
    assert not [event for event in run.events("warning") if "damaged" in event["cause"]]
    lost = [event["lost_steps"] for event in resumes]
    return {"kills": kills, "during_saves": during_saves, "resumes": len(resumes), "most_steps_lost": max(lost)}
