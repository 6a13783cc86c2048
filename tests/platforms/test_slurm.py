"""The Slurm guide on two real Slurm nodes, as an ordinary user, with the real default cell installed from a bundle."""

import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.faults.runs import PATIENCE, TASK, Folder
from tests.platforms.guides import block
from tests.support.commands import torchkiln

pytestmark = pytest.mark.release
ACTIVATE = "source ~/kiln/bin/activate"
SMALL = {"KILN_DEVICE": "cpu", "KILN_IMAGE_SIZE": 32, "KILN_BATCH_SIZE": 8, "KILN_COMPILE": "off", "KILN_THREADS": 1}
QUICK = "train --task task.py --device cpu --threads 1 --max-steps 4 --join-timeout 2m"
ENDLESS = "train --task task.py --device cpu --threads 1 --compile off --max-steps 1000000"


@pytest.fixture(scope="module")
def installed(cluster):
    bundle = cluster[0].home / "kiln.sh"
    torchkiln("install", "--bundle", bundle).ok()
    cluster[0].run("sh kiln.sh --prefix ~/kiln").ok()
    bundle.unlink()


@pytest.fixture
def work(installed, workspace):
    shutil.copy(TASK, workspace.folder)
    return workspace


def ranks(folder):
    return [event["ranks"] for event in folder.events("start")]


def lost_steps(folder):
    return [event["lost_steps"] for event in folder.events("resume")]


def batch(*lines):
    return "\n".join(["#!/bin/bash", ACTIVATE, *lines, ""])


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_guides_job_requeues_itself_at_its_time_limit_and_saves_when_cancelled(work, nodes):
    changes = {"3h50m": "30s"} | ({"--requeue": "--requeue --nodes=2 --ntasks-per-node=1"} if nodes > 1 else {})
    job = work.submit(block("clusters", "scontrol requeue", changes), KILN_MAX_STEPS=10**6, **SMALL)
    run = Folder(work.folder / "runs/pets-resnet18")
    job.wait_until(lambda: run.events("resume") and run.steps_since(run.events("resume")[0]["time"]), "a second start")
    assert (job.field("Restarts"), lost_steps(run), ranks(run)) == ("1", [0], [nodes, nodes])
    assert "started resnet18" in work.run(f"{ACTIVATE} && kiln runs logs pets-resnet18").ok().out
    work.run(f"scancel {job.id}").ok()
    said = job.ends_as("CANCELLED")
    assert "paused at the time limit" in said
    assert "stopped by SIGTERM" in said
    assert int(run.last_checkpoint().name.split("-")[1]) == run.summary()["steps"] >= run.steps()[-1]


def test_a_gpu_that_slurm_grants_and_no_driver_shows_fails_the_job(work):
    job = work.submit(block("clusters", "scontrol requeue"))
    assert "libnvidia-ml.so.1 cannot be loaded" in job.ends_as("FAILED")
    assert job.field("ExitCode") == "3:0"


def test_tasks_spread_unevenly_save_at_the_signal_before_the_limit_and_resume(work):
    job = work.submit(batch(f"srun {ENDLESS}"), "--nodes=2 --ntasks=3 --time=60 --signal=USR1@300")
    run = Folder(work.folder / "runs/task")
    job.wait_until(run.steps, "a step")
    work.run(f"scontrol update job {job.id} TimeLimit=5").ok()
    assert "stopped by SIGUSR1" in job.ends_as("FAILED")
    assert job.field("ExitCode") == "138:0"
    job = work.submit(batch(f"srun {ENDLESS}"), "--ntasks=2")
    job.wait_until(lambda: run.events("resume"), "it to resume")
    assert (ranks(run), lost_steps(run)) == ([3, 2], [0])


def test_a_preempted_job_does_not_apply_fresh_again(work):
    job, run = work.submit(batch(f"srun {ENDLESS} --fresh"), "--nodes=2"), Folder(work.folder / "runs/task")
    job.wait_until(run.steps, "a step")
    work.login.run(f"scontrol requeue {job.id}", as_root=True).ok()
    job.wait_until(lambda: run.events("resume"), "it to resume")
    assert (ranks(run), lost_steps(run)) == ([2, 2], [0])


def test_two_steps_of_one_job_train_side_by_side(work):
    steps = [f"srun --overlap {QUICK} --out {name} &" for name in "ab"]
    work.submit(batch(*steps, "wait"), "--nodes=2").ends_as("COMPLETED")
    for run in (Folder(work.folder / name) for name in "ab"):
        assert (ranks(run), run.summary()["status"]) == ([2], "done")


@pytest.mark.parametrize(
    ("shell", "typed", "expected"),
    [
        ("salloc -n4", QUICK, 1),
        ("salloc -n4 bash", QUICK, 1),
        ("srun -n4 --pty bash", QUICK, 1),
        ("srun -n4 --pty bash", f"sbatch --wait -n2 --wrap '{QUICK}'", 1),
        ("salloc -N2 -n4", f"srun -n2 timeout {PATIENCE} {QUICK}", 2),
        (f"srun -N2 --pty {QUICK}", "", 2),
    ],
    ids=["interactive step", "login node", "srun --pty", "sbatch from there", "srun in salloc", "train in a pty"],
)
def test_train_counts_only_the_tasks_that_run_it(work, shell, typed, expected):
    work.run(f"{ACTIVATE} && script -qec {shlex.quote(shell)} /dev/null", stdin=typed and f"{typed}; exit\n").ok()
    run = Folder(work.folder / "runs/task")
    assert (ranks(run), run.summary()["status"]) == ([expected], "done")


def test_the_host_that_an_elastic_jobs_endpoint_names_gets_rank_0(work, cluster):
    """Without Slurm. torchrun's own order, by host name, would put it last."""
    job = "PET_NNODES=2:2 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=node2:23456"
    with ExitStack() as held:
        script = f"cd {work.folder.name} && {ACTIVATE} && {job} {QUICK}"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        nodes = [held.enter_context(subprocess.Popen(host.command(script), **options)) for host in cluster]
        said = [node.communicate(timeout=PATIENCE)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert ["done: 4 steps" in text for text in said] == [False, True]
    assert ranks(Folder(work.folder / "runs/task")) == [2]
