"""The small matrix, on a real daemon."""

import json
import shutil
from collections import namedtuple

import pytest

from tests.support.commands import call, docker, inspect
from tests.support.small import NAME, NEW, OLD, TAG, Small
from tests.support.web import serve
from torchkiln.clients.store import Store
from torchkiln.errors import DiskFullError
from torchkiln.files import sha256_file
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import LayerFile, LayerStack, load_image
from torchkiln.image.step import tar_stream
from torchkiln.matrix.project import Project, host_platform
from torchkiln.verify import first_difference

pytestmark = pytest.mark.ci

SITE_PACKAGES = "/opt/conda/lib/python3.12/site-packages"


def sh(script, *options, image=TAG):
    return docker("run", "--rm", "--network=none", *options, image, "sh", "-ec", script).ok().out


SBOM = f"sbom/{NAME}-{NEW}-runtime.cdx.json"


def layers(image):
    return inspect(image)["RootFS"]["Layers"]


def test_the_image_has_its_wheels_tini_a_compiler_and_headers(built):
    assert sh("tiny; cat /proc/1/comm; dpkg --audit").split() == ["tiny", "tini"]
    sh("echo '#include <Python.h>' | g++ -x c++ -I/opt/conda/include/python3.12 -c -o /dev/null -")


def test_bytecode_is_shipped_and_only_the_runtimes_is_checked(built):
    flags = "python -c 'import {0}; print(open({0}.__spec__.cached, \"rb\").read()[4])'"
    assert sh("; ".join(map(flags.format, ("json", "torch", "kiln"))), "--read-only").split() == ["1", "1", "3"]


def test_layers_go_from_stable_to_volatile(built):
    history = docker("history", "--format", "{{.CreatedBy}}", TAG).ok().out.replace("torchkiln: ", "").split()
    assert history[::-1] == ["system", "python", "cuda", "torch", "libraries", "runtime"]


def test_slimming_keeps_record_true_and_is_in_the_manifest(built):
    assert "libstatic.a" not in sh(f"cd {SITE_PACKAGES}; ls nvidia_cublas; cat nvidia_cublas-*/RECORD")
    manifest = json.loads(sh("cat /etc/torchkiln/image.json"))
    assert [(item["file"], item["bytes"]) for item in manifest["slimmed"]] == [("nvidia_cublas/libstatic.a", 300_000)]
    assert (manifest["cell"], manifest["min_driver"]) == (NEW, "525.60.13")
    assert manifest["lock_digest"] == built.locks().digest


def test_a_second_build_does_nothing(built):
    assert built("build", "--mirror", "nowhere").ok().err == ""


@pytest.mark.release
def test_cells_share_the_blobs_of_the_same_groups(built):
    built("build", OLD).ok()
    same = [one == other for one, other in zip(layers(TAG), layers(f"{NAME}:{OLD}-runtime"), strict=True)]
    assert same == [True, True, True, False, True, False]


def test_a_changed_runtime_rebuilds_one_layer(built, tmp_path):
    changed = built.copy(tmp_path, "changed")
    changed.write("runtime/kiln/new.py", "")
    shown = changed("build", "--mirror", "nowhere").ok().err
    assert [line for line in shown.splitlines() if line.endswith("...")] == ["build runtime ..."]
    before, after = layers(TAG), layers(f"{NAME}-changed:{NEW}-runtime")
    assert (after[:-1], after[-1] != before[-1]) == (before[:-1], True)
    project = Project.load(built.root)
    recipe = Builder(project, project.mirrors(["local"]), built.store).recipe(project.matrix.cell())
    found = first_difference(TAG, f"{NAME}-changed:{NEW}-runtime", recipe, built.store)
    assert found == "/etc/torchkiln/image.json differs in its contents (layer runtime)"


def test_the_same_inputs_give_the_same_image_id(built, tmp_path):
    """Uncached, and from another folder, umask, time zone, time and mirror."""
    first = inspect(TAG)["Id"]
    with serve(shutil.copytree(built.site.root, tmp_path / "site")) as site:
        other = Small.create(tmp_path / "else where", site)
        shutil.copytree(built.root / "lockfiles", other.root / "lockfiles", dirs_exist_ok=True)
        for file in other.root.rglob("*"):
            file.chmod(0o700)
        result = other("verify", "--check=files", "--rebuild", "--json", env={"TZ": "Asia/Shanghai"}, umask=0o077)
        assert site.requests
    assert "build system" in result.err
    assert result.json()["checks"][-1]["detail"] == f"an uncached build has the same ID, {first}"


@pytest.mark.release
def test_plain_docker_builds_the_same_files_from_the_laid_out_contexts(built, tmp_path):
    plain = built.copy(tmp_path, "plain")
    (report,) = plain("fetch", "--contexts", tmp_path / "out", "--json").json()
    # The base and Python take `docker build` minutes, so the builder's own images stand in for their four steps.
    project = Project.load(plain.root)
    recipe = Builder(project, project.mirrors(["local"]), plain.store).recipe(project.matrix.cell())
    steps = recipe.final_step.build_order()
    for step, ready in zip(steps[:4], (steps[1], steps[1], steps[3], steps[3]), strict=True):
        (dockerfile,) = (tmp_path / "out").glob(f"*/??-{step.name}/Dockerfile")
        dockerfile.write_text(f"FROM {ready.tag}\n")
    call(report["script"]).ok()
    theirs = f"{NAME}-plain:{NEW}-runtime"
    listing = """cd /
        find etc opt -xdev ! -name 'host*' ! -name resolv.conf ! -path 'etc/torchkiln/*' >/tmp/all
        xargs -d '\\n' stat -c '%n %a %u:%g %F' </tmp/all | sort
        cat /tmp/all | while read -r f; do [ ! -f "$f" ] || [ -L "$f" ] || echo "$f"; done |
            xargs -d '\\n' cksum | sort"""
    assert set(sh(listing, image=theirs).splitlines()) ^ set(sh(listing).splitlines()) == set()
    assert inspect(theirs)["Config"]["Labels"]["io.torchkiln.cell"] == NEW


@pytest.mark.release
def test_a_damaged_download_never_reaches_an_image(built, small):
    small.publish("tiny", "1.1")
    small.edit(f'name = "{NAME}"', f'name = "{NAME}-damaged"')
    small("fetch").ok()
    tiny = next(wheel for wheel in small.locks().wheels.entries if wheel.name == "tiny")
    small.store.path(tiny.sha256).write_bytes(b"rotten")
    small("build").refused(1, tiny.filename, "locked hash")
    assert not small.store.has(tiny.sha256)


def test_a_build_that_cannot_fit_is_refused_before_it_starts(built, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**6))
    project = Project.load(built.root)
    builder = Builder(project, project.mirrors(["local"]), Store(built.cache), no_cache=True)
    with pytest.raises(DiskFullError, match=r"not enough disk space for building .* 1\.0 MB free"):
        builder.build(builder.recipe(project.matrix.cell()))


def test_run_is_the_caller_in_this_folder_with_the_matrixs_settings(built, tmp_path):
    folder = tmp_path / 'a folder, "quoted": 数据'
    folder.mkdir()
    script = "cat >in; touch $HF_HOME/model; ulimit -n; df --output=size -m /dev/shm | tail -1; echo $KILN_SEED; exit 7"
    env = {"HF_HOME": str(tmp_path / "models"), "TORCH_HOME": str(tmp_path / "torch"), "KILN_SEED": "5"}
    result = built("run", "--", "sh", "-c", script, cwd=folder, env=env, stdin="hello")
    assert (result.status, result.out.split()) == (7, ["4321", "256", "5"])
    assert (folder / "in").read_text() == "hello"
    assert (tmp_path / "models/model").exists()


def test_labels_and_the_bill_of_materials(built):
    labels = inspect(TAG)["Config"]["Labels"]
    assert (labels["org.opencontainers.image.title"], labels["org.opencontainers.image.version"]) == tuple(
        TAG.split(":")
    )
    components = json.loads((built.root / SBOM).read_text())["components"]
    listed = {item["purl"]: item["hashes"][0]["content"] for item in components if item["type"] != "operating-system"}
    assert listed["pkg:pypi/tiny@1.0"] == sha256_file(built.site.root / "tiny-1.0-py3-none-any.whl")
    assert {purl.partition("@")[0] for purl in listed} >= {"pkg:conda/python", "pkg:deb/debian/tini"}


def test_verify_names_what_was_tampered_with(built, tmp_path):
    other = built.copy(tmp_path, "tampered")
    other("verify").refused(2, "is not built")
    changes = {
        f"{SITE_PACKAGES}/tiny/cli.py": b"changed",
        f"{SITE_PACKAGES}/stray.pth": b"",
        "/usr/bin/pgrep": b"changed",
        "/opt/conda/lib/python3.12/this.py": b"changed",
    }
    (tmp_path / "layer").write_bytes(b"".join(tar_stream({path[1:]: data for path, data in changes.items()})))
    layer = LayerFile.of(tmp_path / "layer")
    tampered = LayerStack.starting_at(TAG, host_platform()).with_layer("x", layer)
    load_image(tampered, f"{NAME}-tampered:{NEW}-runtime", built.store)
    result = other("verify", "--check=files", "--check=system", "--check=architectures")
    result.refused(
        1, "tiny/cli.py has changed", "stray.pth belongs to no", "pgrep has changed", "this.py has", "architectures:"
    )


def test_custom_requirements_code_and_mirror(built, tmp_path):
    team = Small(shutil.copytree(built.root, tmp_path / "project"), built.cache, built.site)
    team.edit(f'name = "{NAME}"', f'name = "{NAME}-team"\ncode = ["lab"]\nmirror = "aliyun"')
    team.write("lab/net.py", "import mine\nprint('net', mine.__version__)")
    team.write("extra.txt", "mine\r\n")
    team.publish("mine", "3.0")
    for command in (["init"], ["add", "lab"]):
        call("git", *command, cwd=team.root).ok()
    (report,) = team("build", "--requirements", "extra.txt", "--json").json()
    assert report["tag"] == f"{NAME}-team:{NEW}-runtime-extra"
    assert (layers(report["tag"])[:-3], len(layers(report["tag"]))) == (layers(TAG)[:-1], len(layers(TAG)) + 2)
    shown = sh("python -c 'import lab.net'; echo $KILN_MIRROR; grep -c aliyun /etc/pip.conf", image=report["tag"])
    assert shown.split() == ["net", "3.0", "aliyun", "1"]


@pytest.mark.parametrize("site", ["compose", "docker"])
def test_a_written_job_really_runs(built, tmp_path, site):
    script = 'echo "$(ulimit -n)" $(df --output=size -m /dev/shm | tail -1) >out'
    (tmp_path / "job").write_text(built("spec", "--for", site, "--gpus", "0", "--", "sh", "-c", script).ok().out)
    if site == "docker":
        call("sh", "job", cwd=tmp_path).ok()
    else:
        compose = ["docker-compose", "--file", "job"]
        try:
            call(*compose, "up", "--exit-code-from", NAME, cwd=tmp_path).ok()
        finally:
            call(*compose, "down", cwd=tmp_path)
    assert (tmp_path / "out").read_text().split() == ["4321", "256"]
