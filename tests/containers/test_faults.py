"""Fault injection in containers of the real image."""

import os
import time
import uuid

import pytest

from tests.faults.runs import TASK, Folder, wait_until
from tests.support.commands import docker

pytestmark = pytest.mark.ci

STEPS = 90


@pytest.fixture
def start(image, tmp_path):
    """Starts `train` in a container, on a network of the test's own."""
    network, names = f"kiln-test-{uuid.uuid4().hex[:8]}", []
    docker("network", "create", "--internal", network).ok()

    def started(out, *flags, alias="alone", **variables):
        names.append(f"{network}-{len(names)}")
        options = [f"--name={names[-1]}", f"--network={network}", f"--network-alias={alias}", f"--user={os.getuid()}"]
        options += [f"--volume={tmp_path}:/workspace", f"--volume={TASK}:/task.py:ro"]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        docker(
            "run", "--detach", *options, image, "train", "--task=/task.py", f"--out={out}", "--deterministic", *flags
        ).ok()
        return names[-1]

    started.network = network
    yield started
    docker("rm", "--force", *names)
    docker("network", "rm", network)


def status_of(container):
    def state():
        found = docker("inspect", container).json()[0]["State"]
        return not found["Running"] and found

    return wait_until(state, f"the end of {container}", every=0.5)["ExitCode"]


def wait_for_steps(folder, count):
    began = time.time()
    wait_until(lambda: folder.steps_since(began) >= count, f"{count} steps")


def test_docker_stop_loses_no_step(start, tmp_path):
    folder, container = Folder(tmp_path / "run"), start("run", "--max-steps=100000", FAULT_STEP_SECONDS=0.05)
    wait_for_steps(folder, 3)
    docker("stop", container).ok()
    assert status_of(container) == 143
    assert folder.last_checkpoint().name.startswith(f"step-{folder.steps()[-1]:010}")


@pytest.mark.release
def test_two_instances_end_with_the_uninterrupted_weights_after_a_kill_and_a_network_outage(start, tmp_path):
    def instances(out, **variables):
        scnet = {"WORLD_SIZE": 2, "MASTER_ADDR": f"{out}-0", "MASTER_PORT": 23456}
        flags = [f"--max-steps={STEPS}", "--checkpoint-every=5", "--peer-timeout=10s"]
        return [start(out, *flags, alias=f"{out}-{rank}", RANK=rank, **scnet, **variables) for rank in (0, 1)]

    assert [status_of(container) for container in instances("whole")] == [0, 0]
    folder, (first, second) = Folder(tmp_path / "run"), instances("run", FAULT_STEP_SECONDS=0.1)

    wait_for_steps(folder, 8)
    docker("kill", first).ok()
    docker("start", first).ok()

    wait_until(lambda: folder.events("resume"), "a resume")
    wait_for_steps(folder, 8)
    docker("network", "disconnect", start.network, second).ok()
    wait_until(
        lambda: "restarting from the last checkpoint" in docker("logs", first).err,
        "the outage to be noticed",
        every=0.5,
    )
    docker("network", "connect", start.network, second).ok()

    assert [status_of(first), status_of(second)] == [0, 0], docker("logs", first).err + docker("logs", second).err
    assert len(folder.events("resume")) == 2
    assert folder.outcome() == Folder(tmp_path / "whole").outcome()


@pytest.mark.release
def test_a_disk_that_fills_keeps_the_old_checkpoints(image):
    """The disk holds two checkpoints of 5.3 MB, and not a third. Then the run moves to a larger one."""
    train = "train --task=/task.py --max-steps=12 --checkpoint-every=2 --deterministic"
    script = f"{train} --out=/small/run; echo status $?; cp -r /small/run /tmp/run && {train} --out=/tmp/run"
    options = ["--rm", "--network=none", "--tmpfs=/small:size=11m", f"--volume={TASK}:/task.py:ro"]
    result = docker("run", *options, image, "sh", "-c", script).ok()
    assert "the disk is full; the one from step 4 is kept" in result.err
    assert "error: cannot write the result, /small/run/model.safetensors: the disk is full" in result.err
    assert "Traceback" not in result.err
    assert "status 1" in result.out
    assert "resuming after step 4" in result.out
