"""The real Python, uv and scripts, with the small matrix's wheels. No Docker daemon is reachable."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.commands import CHECKOUT, call, hear_ctrl_c
from tests.support.small import NEW, OLD
from torchkiln.image.recipe import Recipe
from torchkiln.install import HEADER_BYTES, Environment
from torchkiln.lock.requests import collect_locks, lock_state
from torchkiln.matrix.project import Project

PACKAGES = "import importlib.metadata as m; print(*sorted(f'{d.name}=={d.version}' for d in m.distributions()))"
LOCKED = "helper==1.0 nvidia-cublas==1.0 tiny==1.0 torch==2.1.0 torchkiln-runtime==0 torchvision==0.16.0"


@pytest.fixture
def install(small, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-daemon")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    small.write("runtime/kiln/system/environment.py", "print('export PREPARED=yes')\n")
    return lambda *arguments: small("install", *arguments)


def inside(prefix, command):
    return call("sh", "-c", f'. "$0/bin/activate" && {command}', prefix).ok().out.strip()


def packages(prefix):
    return inside(prefix, f'python -c "{PACKAGES}"')


@pytest.mark.ci
def test_an_install_matches_the_lock_and_a_rerun_repairs_it(install, small, tmp_path):
    prefix = tmp_path / "我的 env"
    assert install("--prefix", prefix, "--json").json()["cell"] == NEW
    assert packages(prefix) == LOCKED
    assert inside(prefix, "echo $PREPARED $(tiny)") == "yes tiny"
    site = prefix / "lib/python3.12/site-packages"
    manifest = json.loads((prefix / "etc/torchkiln/image.json").read_text())
    assert manifest["lock_digest"] == small.locks().digest
    assert [item["file"] for item in manifest["slimmed"]] == ["nvidia_cublas/libstatic.a"]
    assert not (site / "nvidia_cublas/libstatic.a").exists()

    small.publish("extra", "2.0")
    small.write("more.txt", "extra\n")
    small.store.path(small.locks().wheels.entries[1].sha256).unlink()
    small.site.requests.clear()
    install("--prefix", prefix, "--requirements", "more.txt").ok()
    assert packages(prefix) == f"extra==2.0 {LOCKED}"
    assert not small.store.has(small.locks().wheels.entries[1].sha256), "what is installed was downloaded again"

    foreign = small.publish("helper", "9.0")
    call(CHECKOUT / ".venv/bin/uv", "pip", "install", "--no-index", "--python", prefix / "bin/python", foreign).ok()
    assert "pip can uninstall them: extra" in install("--prefix", prefix).ok().err
    assert packages(prefix) == f"extra==2.0 {LOCKED}"
    assert json.loads((prefix / "etc/torchkiln/image.json").read_text()) == manifest

    for lost in (prefix / "bin/tiny", site / "torch/__init__.py"):
        lost.unlink()
    assert install("--prefix", prefix).ok().err.count("has lost files") == 2
    assert inside(prefix, "python -c 'import torch' && tiny") == "tiny" and (site / "torch/__init__.py").exists()
    assert "has lost files" not in install("--prefix", prefix).ok().err

    install(OLD, "--prefix", prefix).refused(2, f"holds {NEW}")
    install("--prefix", prefix.rename(tmp_path / "moved")).refused(2, "cannot be moved")


@pytest.mark.release
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_bundle_needs_no_python_and_resumes_after_each_interruption(install, small, tmp_path, number):
    install("--bundle", bundle := tmp_path / "kiln.sh").ok()
    shutil.rmtree(small.cache)
    (tools := tmp_path / "tools").mkdir()
    for name in "sh uname getconf realpath wc dirname find stat mkdir tail head sha256sum tar chmod env rm mv".split():  # noqa: SIM905
        (tools / name).symlink_to(shutil.which(name))
    prefix = tmp_path / "env"
    command, environ = [tools / "sh", bundle, f"--prefix={prefix}"], {"PATH": str(tools), "HOME": str(tmp_path)}
    for sign in (".torchkiln-work/python/bin", ".torchkiln-work/stage", "lib/python3.12/site-packages/torch"):
        with subprocess.Popen(command, env=environ, start_new_session=True, preexec_fn=hear_ctrl_c) as process:
            while not (prefix / sign).exists():
                assert process.poll() is None
                time.sleep(0.002)
            os.killpg(process.pid, number)
        assert process.returncode in (-signal.SIGKILL, 130)
    assert subprocess.run(command, env=environ).returncode == 0
    assert packages(prefix) == LOCKED
    assert not (prefix / ".torchkiln-work").exists()


@pytest.mark.release
def test_a_damaged_bundle_is_refused(install, tmp_path):
    install("--bundle", bundle := tmp_path / "kiln.sh").ok()
    whole, prefix = bundle.read_bytes(), tmp_path / "env"
    (tmp_path / "header.sh").write_bytes(whole[:HEADER_BYTES])
    call(CHECKOUT / ".venv/conda/bin/shellcheck", "--severity=warning", tmp_path / "header.sh").ok()
    bundle.write_bytes(whole[:-1])
    call("sh", bundle, "--prefix", prefix).refused(2, "upload it again")
    assert not prefix.exists()
    for place in (HEADER_BYTES + 10_000, len(whole) - 100):
        bundle.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        call("sh", bundle, "--prefix", prefix).refused(2, "is damaged")


@pytest.mark.release
def test_a_wrong_place_is_refused_before_any_download(install, small, tmp_path):
    small("lock").ok()
    small.site.requests.clear()
    (tmp_path / "work").mkdir()
    (notes := tmp_path / "work/notes.txt").write_text("my torchkiln")
    install("--prefix", notes.parent).refused(2, "is not empty")
    install("--prefix", notes).refused(2, "cannot write")
    install("--prefix", tmp_path / "a:b").refused(2, "cannot hold")
    install("--bundle", notes).refused(2, "is not a bundle")
    install("", "--prefix", tmp_path / "env").refused(2, "no cell ''")
    install().refused(2, "--prefix and --bundle")
    lock = small.lock_file()
    lock.write_text(re.sub(r"\.whl \d+", f".whl {10**15}", lock.read_text()))
    install("--prefix", tmp_path / "env").refused(3, "not enough disk space")
    assert (notes.read_text(), small.site.requests, (tmp_path / "env").exists()) == ("my torchkiln", [], False)


def test_every_cell_runs_on_glibc_2_28():
    project = Project.load(CHECKOUT)
    for cell in (cell for cell in project.matrix.cells if lock_state(project, cell) == "locked"):
        assert Environment(Recipe(project, collect_locks(project, cell, "dev", "x86_64"))).glibc_minor <= 28, cell.name


def test_the_downloads_go_to_a_rented_machines_data_disk(tmp_path):
    (tmp_path / "autodl-tmp").mkdir()
    program = "from torchkiln.matrix.project import cache_folder; print(cache_folder())"
    found = call(
        sys.executable, "-c", program, env={"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "TORCHKILN_CACHE": ""}
    )
    assert found.ok().out == f"{tmp_path}/autodl-tmp/.cache/torchkiln\n"
