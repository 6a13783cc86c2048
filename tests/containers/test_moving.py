"""The real default cell without Docker: a bundle in a bare container of the base, and a run that moves there."""

import json
import os
import re
import shutil
import uuid

import pytest

from tests.faults.runs import TASK, Folder, wait_until
from tests.support import s3
from tests.support.commands import docker, inspect, torchkiln

pytestmark = pytest.mark.release

USER = "--user=12345:12345"
OSS = "oss-cn-test.aliyuncs.com"
"""Only a name on the test's own network, which has no way out."""
FILES = """
import importlib.metadata as m, json, re, sys
own = re.compile(r"\\.\\./bin/|.*/torchkiln-\\w{64},")  # scripts name their Python, and an install marks its wheels
rows = lambda d: (row for row in d.read_text("RECORD").splitlines() if not own.search(row))
print(json.dumps([sys.version, {f"{d.name}=={d.version}": sorted(rows(d)) for d in m.distributions()}]))
"""
KERNEL = """
import glob, site
site.addsitedir(glob.glob("/env/kiln/share/torchkiln/kernel/lib/*/site-packages")[0])
from jupyter_client.kernelspec import find_kernel_specs
from jupyter_client.manager import run_kernel
with run_kernel(kernel_name=next(name for name in find_kernel_specs() if name.startswith("torchkiln"))) as client:
    client.execute_interactive("import torch, shutil; print(torch.__version__, shutil.which('train'))", timeout=200)
"""


@pytest.fixture(scope="module")
def base(image):
    """The image's first layer alone: it has no Python."""
    tags = docker("images", "--format={{.Repository}}:{{.Tag}}", "torchkiln-stage:system-*").ok().out.split()
    return next(tag for tag in tags if inspect(tag)["RootFS"]["Layers"] == inspect(image)["RootFS"]["Layers"][:1])


@pytest.fixture(scope="module")
def bare(base, tmp_path_factory):
    """Runs a shell command in a container of the base, with the install activated."""
    top = tmp_path_factory.mktemp("install")
    (top / "env").mkdir()
    (top / "env").chmod(0o777)
    torchkiln("install", "--bundle", top / "kiln.sh").ok()

    def run(script, *options, stdin=""):
        options = ("--rm", "-i", USER, "--entrypoint=sh", "--env=HOME=/env", f"--volume={top}/env:/env", *options)
        return docker("run", *options, base, "-c", script, stdin=stdin)

    try:
        script = "! command -v python python3 && sh /kiln.sh --prefix /env/kiln"
        run(script, "--network=none", f"--volume={top}/kiln.sh:/kiln.sh:ro").ok()
        (top / "kiln.sh").unlink()
        yield lambda script, *options, **more: run(f". /env/kiln/bin/activate && {script}", *options, **more)
    finally:
        run("rm -rf /env/kiln /env/.[a-z]*", "--network=none")
        shutil.rmtree(top, ignore_errors=True)


def test_the_install_has_the_images_python_packages_and_files(bare, image):
    theirs = docker("run", "--rm", "--network=none", "-i", image, "python", stdin=FILES).json()
    assert bare("python", "--network=none", stdin=FILES).json() == theirs
    assert len(theirs[1]) > 100
    manifests = [
        result.json()
        for result in (
            bare("cat /env/kiln/etc/torchkiln/image.json", "--network=none"),
            docker("run", "--rm", "--network=none", image, "cat", "/etc/torchkiln/image.json"),
        )
    ]
    assert manifests[0]["lock_digest"] == manifests[1]["lock_digest"]
    assert sorted(map(json.dumps, manifests[0]["slimmed"])) == sorted(map(json.dumps, manifests[1]["slimmed"]))


def test_its_kernel_runs_in_the_environment(bare):
    assert "/env/kiln/bin/train" in bare("python", "--network=none", stdin=KERNEL).ok().out


def test_a_run_begins_in_a_container_is_killed_and_ends_in_the_install(bare, base, image, tmp_path):
    name = f"kiln-test-{uuid.uuid4().hex[:8]}"
    (tmp_path / "users.json").write_text(s3.USERS)
    for folder in ("first", "second", "whole"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder).chmod(0o777)
    docker("network", "create", "--internal", name).ok()
    variables = s3.KEYS | {"AWS_ENDPOINT_URL": f"http://{OSS}:8333", "OMP_NUM_THREADS": "1"}
    options = [
        f"--network={name}",
        f"--volume={TASK}:/task.py:ro",
        *(f"--env={key}={value}" for key, value in variables.items()),
    ]
    train = "train --task=/task.py --max-steps=200 --checkpoint-every=10 --deterministic"
    synced = f"{train} --sync=s3://runs/pets"

    def disk(folder):
        return f"--volume={tmp_path / folder}:/workspace"

    def ask(command):
        return docker(
            "exec", "-i", f"{name}-oss", "/weed", "shell", "-master=127.0.0.1:9333", stdin=command, timeout=100
        ).out

    try:
        server = [f"--name={name}-oss", f"--network={name}", f"--network-alias=runs.{OSS}", "--entrypoint=/weed"]
        server += [
            f"--volume={s3.WEED}:/weed:ro",
            f"--volume={tmp_path}/users.json:/users.json:ro",
            base,
            "server",
            "-dir=/tmp",
        ]
        server += ["-ip=127.0.0.1", "-ip.bind=0.0.0.0", "-s3.config=/users.json", *s3.OPTIONS, f"-s3.domainName={OSS}"]
        docker("run", "--detach", *server).ok()
        docker("run", "--rm", USER, *options, disk("whole"), image, *train.split()).ok()
        wait_until(lambda: "created bucket" in ask("s3.bucket.create -name runs"), "the bucket", every=1)

        slow = "--env=FAULT_STEP_SECONDS=0.3"
        docker("run", "--detach", f"--name={name}", USER, *options, slow, disk("first"), image, *synced.split()).ok()
        wait_until(lambda: re.search(r"save-0*([3-9]|[1-9]\d)-", ask("fs.tree /buckets/runs")), "three saves", every=1)
        docker("kill", name).ok()

        ended = bare(synced, *options, disk("second")).ok()
        assert "resuming after step" in ended.out, ended.out + ended.err
        whole, second = (Folder(tmp_path / folder / "runs/task") for folder in ("whole", "second"))
        assert 0 < second.events("resume")[0]["step"] < 200
        assert second.outcome() == whole.outcome()
    finally:
        docker("rm", "--force", name, f"{name}-oss")
        docker("network", "rm", name)
        if os.getuid():  # or pytest cannot clear its folder
            bare("rm -rf /top/*/runs", "--network=none", f"--volume={tmp_path}:/top")
