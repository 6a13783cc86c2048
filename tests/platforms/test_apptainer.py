"""The real default image under Apptainer: pushed to a registry, pulled and run by an ordinary user, on Slurm."""

import re
import shutil
import sys

import pytest

from tests.faults.runs import Folder
from tests.platforms.guides import block, changed
from tests.platforms.test_slurm import SMALL, lost_steps, ranks
from tests.support.commands import CHECKOUT, call
from tests.support.registry import registry

pytestmark = pytest.mark.release
IMAGE = "~/kiln.sif"


@pytest.fixture(scope="module")
def script(daemon, cluster):
    """The guide's `job.sh`, naming the image's file as for compute nodes with no network."""
    login, project = cluster[0], cluster[0].folder / "project"
    for name in ("images", "lockfiles"):  # `push` writes to the project
        shutil.copytree(CHECKOUT / name, project / name)
    with registry(login.folder / "registry", inside=login.network) as address:
        steps = block("clusters", "spec --for slurm", {"registry.example.com": address})
        steps = f'torchkiln() {{ {sys.executable} {CHECKOUT}/build.py "$@"; }}\n{steps}'
        call(*login.network, "bash", "-ec", steps, cwd=project).ok()
        script = (project / "job.sh").read_text()
        (reference,) = re.findall(r"docker://\S+@sha256:\w+", script)
        login.run(f"APPTAINER_NO_HTTPS=1 {block('clusters', 'apptainer build', {'docker://IMAGE': reference})}").ok()
    shutil.rmtree(login.folder / "registry")
    login.run("apptainer cache clean --force").ok()
    return changed(script, {reference: IMAGE})


def test_an_ordinary_user_trains_and_predicts_with_the_read_only_image(script, workspace):
    def inside(command):
        return workspace.run(f"apptainer exec {IMAGE} {command}")

    assert "Read-only file system" in inside("touch /opt/conda/file").err
    inside("train --data pets --image-size 32 --max-steps 3 --workers 1 --out run").ok()
    assert (workspace.folder / "run/model.safetensors").stat().st_uid == workspace.folder.stat().st_uid != 0
    assert "pets/red/0.png" in inside("kiln predict run pets/red/0.png").ok().out


def test_the_job_saves_at_the_signal_before_its_limit_and_resumes_on_two_nodes(script, workspace):
    run = Folder(workspace.folder / "runs/pets-resnet18")
    for options in ("--time=60", "--time=60 --nodes=2 --ntasks=2"):
        job, before = workspace.submit(script, options, KILN_MAX_STEPS=10**6, **SMALL), len(run.steps())
        job.wait_until(lambda before=before: len(run.steps()) > before, "a step")
        hours, minutes, seconds = map(int, job.field("RunTime").split(":"))
        workspace.run(f"scontrol update job {job.id} TimeLimit={60 * hours + minutes + 2 + (seconds > 20)}").ok()
        assert "stopped by SIGTERM" in job.ends_as("FAILED")
        assert (job.field("ExitCode"), run.summary()["status"]) == ("143:0", "stopped"), job.output()
    assert (ranks(run), lost_steps(run)) == ([1, 2], [0])


def test_a_cancelled_job_resumes_from_its_last_checkpoint(script, workspace):
    run, settings = Folder(workspace.folder / "runs/pets-resnet18"), {"KILN_MAX_STEPS": 60, **SMALL}
    job = workspace.submit(script, KILN_CHECKPOINT_EVERY=5, **settings)
    job.wait_until(lambda: list(run.path.glob("checkpoints/step-*[0-9]")), "a checkpoint")
    workspace.run(f"scancel {job.id}").ok()
    job.wait_until(job.has_ended, "its end")
    assert "resuming after step" in workspace.submit(script, **settings).ends_as("COMPLETED")
    assert run.summary()["steps"] == 60
