"""The small matrix, on a real daemon."""

import json
import shutil
from collections import namedtuple

import pytest

from tests.support.commands import call, docker, inspect
from tests.support.registry import registry
from tests.support.small import NAME, NEW, OLD, Small, fill_index
from tests.support.web import serve
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import DiskFullError
from torchkiln.image.builder import Builder
from torchkiln.matrix.project import Project

TAG = f"{NAME}:{NEW}-runtime"
SITE_PACKAGES = "/opt/conda/lib/python3.12/site-packages"


@pytest.fixture(scope="module")
def built(tmp_path_factory, tidy_images):
    """Never locked by hand: the first build does that."""
    folder = tmp_path_factory.mktemp("built")
    fill_index(folder / "site")
    with serve(folder / "site") as site:
        small = Small.create(folder, site)
        (report,) = small("build", "--json").json()
        assert report == {"cell": NEW, "tag": TAG, "image_id": inspect(TAG)["Id"]}
        yield small


def sh(script, *options, image=TAG):
    return docker("run", "--rm", "--network=none", *options, image, "sh", "-ec", script).ok().out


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


def test_cells_share_the_blobs_of_the_same_groups(built):
    built("build", OLD).ok()
    same = [one == other for one, other in zip(layers(TAG), layers(f"{NAME}:{OLD}-runtime"), strict=True)]
    assert same == [True, True, True, False, True, False]


def test_a_changed_runtime_rebuilds_one_layer(built, tmp_path):
    changed = Small(shutil.copytree(built.root, tmp_path / "project"), built.cache, built.site)
    changed.edit(f'name = "{NAME}"', f'name = "{NAME}-changed"')
    changed.write("runtime/kiln/new.py", "")
    shown = changed("build", "--mirror", "nowhere").ok().err
    assert [line for line in shown.splitlines() if line.endswith("...")] == ["build runtime ..."]
    before, after = layers(TAG), layers(f"{NAME}-changed:{NEW}-runtime")
    assert (after[:-1], after[-1] != before[-1]) == (before[:-1], True)


def test_the_same_inputs_give_the_same_image_id(built, tmp_path):
    """Uncached, and from another folder, umask, time zone, time and mirror."""
    first = inspect(TAG)["Id"]
    with serve(shutil.copytree(built.site.root, tmp_path / "site")) as site:
        other = Small.create(tmp_path / "else where", site)
        shutil.copytree(built.root / "lockfiles", other.root / "lockfiles", dirs_exist_ok=True)
        for file in other.root.rglob("*"):
            file.chmod(0o700)
        result = other("build", "--no-cache", "--locked", "--json", env={"TZ": "Asia/Shanghai"}, umask=0o077)
        assert site.requests
    assert "build system" in result.err
    assert result.json()[0]["image_id"] == first


def test_plain_docker_builds_the_same_files_and_settings_from_the_laid_out_contexts(built, tmp_path):
    plain = Small(shutil.copytree(built.root, tmp_path / "project"), built.cache, built.site)
    plain.edit(f'name = "{NAME}"', f'name = "{NAME}-plain"')
    (report,) = plain("fetch", "--contexts", tmp_path / "out", "--json").json()
    call(report["script"]).ok()
    theirs = f"{NAME}-plain:{NEW}-runtime"
    listing = """cd /
        find etc opt usr var workspace -xdev ! -name 'host*' ! -name resolv.conf ! -path 'etc/torchkiln/*' >/tmp/all
        xargs -d '\\n' stat -c '%n %a %u:%g %F' </tmp/all | sort
        grep -E '^(etc|opt|var)' /tmp/all | while read -r f; do [ ! -f "$f" ] || [ -L "$f" ] || echo "$f"; done |
            xargs -d '\\n' cksum | sort"""
    assert set(sh(listing, image=theirs).splitlines()) ^ set(sh(listing).splitlines()) == set()
    for key in ("Env", "Entrypoint", "Cmd", "WorkingDir"):
        assert inspect(theirs)["Config"][key] == inspect(TAG)["Config"][key]


def test_an_image_store_that_wants_every_layer_gets_the_same_image(built, monkeypatch):
    """Stands in for containerd's store: this daemon is sent the whole archives that one needs."""
    first = inspect(TAG)["Id"]
    stages = docker("images", "--format", "{{.Repository}}:{{.Tag}}", "torchkiln-stage").ok().out.split()
    project = Project.load(built.root)
    builder = Builder(project, project.mirrors(["local"]), Store(built.cache))
    recipe = builder.recipe(project.matrix.cell())
    docker("rmi", TAG, *(step.tag for step in recipe.last.in_order()[4:] if step.tag in stages)).ok()
    monkeypatch.setattr(daemon, "knows_layers_by_hash", lambda: False)
    assert builder.build(recipe).image_id == first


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
    with pytest.raises(DiskFullError, match=r"no room for building .* 1\.0 MB free"):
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


def test_push_needs_the_login_and_then_uses_it(built, tmp_path):
    env = {"DOCKER_CONFIG": str(tmp_path / "docker")}
    with registry(tmp_path / "registry", login=("ci", "s3cret")) as address:
        built("push", "--registry", f"{address}/team", env=env).refused(1, f"docker login {address}")
        docker("login", address, "--username=ci", "--password-stdin", stdin="s3cret", env=env).ok()
        result = built("push", "--registry", f"https://{address}/team/", "--json", env=env)
        (pushed,) = result.json()
        assert "s3cret" not in result.err + result.out
        assert (pushed["cell"], pushed["reference"]) == (NEW, f"{address}/team/{TAG}")
        by_digest = f"{address}/team/{NAME}@{pushed['digest']}"
        docker("pull", by_digest, env=env).ok()
    assert inspect(by_digest)["Id"] == inspect(TAG)["Id"]
    docker("rmi", by_digest)


def test_a_registry_that_takes_no_uploads(built, tmp_path):
    with registry(tmp_path, read_only=True) as address:
        built("push", "--registry", f"{address}/team").refused(1, "refused")


@pytest.mark.parametrize("text", ["team", "localhost/Team", "me:a/s3cret@localhost/team"])
def test_what_is_no_registry(small, text):
    assert "s3cret" not in small("push", "--registry", text).refused(2, "HOST/NAMESPACE").err
