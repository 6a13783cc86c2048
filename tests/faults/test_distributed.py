"""Several ranks on the CPU, over gloo."""

import os
import re
import signal
import sys

import pytest
import safetensors.torch
import torch

from tests.faults.kills import survive_kills
from tests.faults.runs import Run, children_of, free_port

pytestmark = pytest.mark.ci

STEPS = 60
SLOW = {"FAULT_STEP_SECONDS": "0.05"}


def plain(cwd, name):
    return Run(cwd, name, "--max-steps", STEPS, "--keep-weights", "last", "--precision", "fp32", FAULT_PLAIN="1")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = plain(tmp_path_factory.mktemp("alone"), "run")
    run.finish()
    return run


def assert_same_within_rounding(run, alone):
    """Any other sample, or the same with other noise, would move a step's loss by far more."""
    for kind, keys in (("step", ("step", "samples", "loss")), ("validation", ("step", "samples", "metrics"))):
        for got, expected in zip(run.events(kind), alone.events(kind), strict=True):
            assert [got[key] for key in keys] == [pytest.approx(expected[key], rel=1e-4) for key in keys]
    assert run.summary()["val_index"] == 8  # the mean of 0 to 16, each once
    weights = [safetensors.torch.load_file(folder.path / "model.safetensors") for folder in (run, alone)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.release
def test_three_ranks_killed_and_resumed_end_bit_equal(tmp_path):
    assert survive_kills(tmp_path, kills=1, seed=1, ranks=3)["resumes"] == 1


@pytest.mark.release
def test_a_run_goes_from_two_ranks_to_one_to_three_sharded_and_back(tmp_path, alone):
    run = plain(tmp_path, "run")
    for flags, number in (
        (["--nproc-per-node", 2], signal.SIGUSR1),
        ([], signal.SIGTERM),
        (["--nproc-per-node", 3, "--fsdp"], signal.SIGINT),
    ):
        with run.started(*flags, **SLOW) as process:
            process.wait_for_steps(10)
            # As a scheduler does it: to every process of the job, torchrun too.
            for pid in [*children_of(process.pid), *process.ranks().values()]:
                os.kill(pid, number)
            process.signal_group(number)
            said = process.ends_with(128 + number)
        assert said.count(f"stopped by {number.name}") == 1
        assert "Traceback" not in said
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    run.finish(program=[*torchrun, f"--master-port={free_port()}", "-m", "kiln", "train"], GLOO_SOCKET_IFNAME="lo")
    assert [event["ranks"] for event in run.events("start")] == [2, 1, 3, 3]
    assert [event["lost_steps"] for event in run.events("resume")] == [0, 0, 0]
    assert_same_within_rounding(run, alone)


@pytest.mark.release
def test_the_job_outlives_a_rank_out_of_memory_and_a_hung_one(tmp_path, alone):
    run = plain(tmp_path, "run")
    flags = ["--nproc-per-node", 2, "--checkpoint-every", 4, "--max-restarts", 1, "--peer-timeout", "8s", "--json"]
    with run.started(*flags, **SLOW) as process:
        process.wait_for_steps(6)
        (tmp_path / "tight-1").touch()
        process.wait_until(lambda: run.events("resume"), "a restart")
        process.wait_for_steps(6)
        os.kill(process.ranks()[1], signal.SIGSTOP)
        said = process.ends_with(0)
    assert "memory ran out on rank 1" in said
    assert "silent for too long" in said
    assert re.findall(r'^  "status": "(\w+)"', said, re.MULTILINE) == ["done"]
    assert [event["plan"]["micro_batch_size"]["value"] for event in run.events("plan")] == [6, 3, 3]
    assert_same_within_rounding(run, alone)


@pytest.mark.release
def test_ranks_that_all_hang_are_started_again(tmp_path, alone):
    run = plain(tmp_path, "run")
    with run.started("--nproc-per-node", 2, "--checkpoint-every", 4, "--stall-timeout", "10s", **SLOW) as process:
        process.wait_for_steps(6)
        for pid in process.ranks().values():
            os.kill(pid, signal.SIGSTOP)
        assert "no rank on node 0 has made progress" in process.ends_with(0)
    assert_same_within_rounding(run, alone)


@pytest.mark.release
def test_a_bug_on_one_machine_ends_both_and_a_folder_that_is_not_shared_still_resumes(tmp_path, alone):
    (tmp_path / "other").mkdir()
    first, second = plain(tmp_path, "run"), plain(tmp_path / "other", "run")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "KILN_CHECKPOINT_EVERY": "4"}
    with second.started(RANK="1", **job, **SLOW) as guest:
        guest.wait_until(lambda: "waiting for node 0" in guest.log.read_text(), "its notice")
        with first.started(RANK="0", **job, **SLOW) as host:
            host.wait_for_steps(10)
            (tmp_path / "other/bug-1").touch()
            assert all("ZeroDivisionError: a bug in the task" in node.ends_with(1) for node in (host, guest))
    assert "is not shared between the nodes" in host.log.read_text()

    (tmp_path / "other/bug-1").unlink()
    with first.started("--fsdp", RANK="0", **job) as host, second.started("--fsdp", RANK="1", **job) as guest:
        host.ends_with(0), guest.ends_with(0)
    assert first.events("resume")[0]["step"] >= 4
    assert_same_within_rounding(first, alone)


@pytest.mark.release
def test_a_machine_that_cannot_start_tells_the_others_and_a_time_limit_ends_the_waiting(tmp_path):
    run, job = plain(tmp_path, "run"), {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert "time limit" in run.finish("--time-limit", "1s", status=75, RANK="0", **job)
    with run.started(RANK="0", **job) as host, run.started("--epochs", "x", RANK="1", **job) as guest:
        assert "on node 1, --epochs cannot be 'x'" in host.ends_with(2)
        guest.ends_with(2)
