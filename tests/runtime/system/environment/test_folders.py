"""prepare() in a child that is not root, so that permissions really refuse. Folders stand in for /tmp and /dev/shm."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kiln.system import environment
from tests.runtime.system.checks.support import RUNTIME

STRANGER = 12345
CHILD = f"""
import getpass, json, os, pathlib, sys
from kiln.system.environment import prepare
from kiln.system import environment
root = pathlib.Path(sys.argv[1])
environment.TEMPORARY, environment.SHARED_MEMORY = (root / "tmp",), root / "shm"
if os.getuid() == 0:
    os.setuid({STRANGER})
states = [dict(os.environ)]
for _ in range(2):
    prepare()
    states.append(dict(os.environ))
assert states[1] == states[2], "a second call changed something"
assert getpass.getuser()
print(json.dumps(dict(states[1].items() - states[0].items())))
"""


@pytest.fixture
def root():
    # Not tmp_path, which other users cannot enter.
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def prepared(root, *, writable, files=(), **variables):
    """The variables that changed, but for those that always turn Hub kernels off."""
    for name in ("home", "tmp", "shm", "work", *writable):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for path in root.rglob("*"):
        path.chmod(0o777 if str(path.relative_to(root)) in writable else 0o555)
    environment = {"PYTHONPATH": str(RUNTIME), "HOME": str(root / "home"), "CUDA_DEVICE_ORDER": "x", **variables}
    command = [sys.executable, "-c", CHILD, root]
    printed = subprocess.run(command, env=environment, cwd=root / "work", stdout=subprocess.PIPE, check=True).stdout
    return {name: value for name, value in json.loads(printed).items() if not name.endswith("_KERNELS")}


def places(root, changed):
    """Variable → the top folder that it now points into."""
    return {name: Path(value).relative_to(root).parts[0] for name, value in changed.items() if value.startswith("/")}


def test_what_works_is_left_alone(root):
    assert places(root, prepared(root, writable=["home", "tmp"])) == {}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become a user who has no name")
def test_a_user_without_a_passwd_entry_gets_a_name_and_a_home(root):
    changed = prepared(root, writable=["tmp"], HOME="")
    assert changed["USER"] == changed["LOGNAME"] == f"user{STRANGER}"
    assert Path(changed["HOME"]).stat().st_uid == STRANGER
    assert prepared(root, writable=["home", "tmp"], USER="ada") == {"LOGNAME": "ada"}


@pytest.mark.parametrize(
    ("writable", "expected"),
    [
        (["tmp", "shm", "work"], {"HOME": "tmp"}),
        (["shm", "work"], {"HOME": "work", "TMPDIR": "shm"}),
        (["shm"], {"HOME": "shm", "TMPDIR": "shm"}),
        ([], {}),
    ],
)
def test_a_read_only_root(root, writable, expected):
    assert places(root, prepared(root, writable=writable)) == expected


def test_a_cache_variable_that_cannot_be_written_moves(root):
    names = ["XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TRITON_CACHE_DIR", "MPLCONFIGDIR", "JUPYTER_RUNTIME_DIR"]
    changed = prepared(root, writable=["home", "tmp"], **dict.fromkeys(names, str(root / "work")))
    assert places(root, changed) == dict.fromkeys(names, "tmp")


def test_a_read_only_model_cache_stays_in_use(root):
    changed = prepared(root, writable=["home", "tmp"], files=["models/hub/model"], HF_HOME=str(root / "models"))
    assert set(places(root, changed)) == {"HF_MODULES_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"}


@pytest.mark.parametrize("variables", [{}, {"HF_HOME": "~/.cache/huggingface"}])
def test_caches_mounted_below_a_read_only_home_stay_in_use(root, variables):
    files = ["home/.cache/huggingface/hub/model"]
    changed = prepared(root, writable=["tmp", "home/.cache/torch"], files=files, **variables)
    assert places(root, changed)["HOME"] == "tmp"
    assert changed["HF_HOME"] == str(root / "home/.cache/huggingface")
    assert changed["TORCH_HOME"] == str(root / "home/.cache/torch")


def test_a_scratch_name_that_is_a_link_is_skipped(root):
    (root / "tmp").mkdir()
    (root / "tmp" / f".kiln-{os.getuid() or STRANGER}").symlink_to(root / "home/open")
    changed = prepared(root, writable=["tmp", "shm", "home/open"])
    assert places(root, changed)["HOME"] == "shm"


def test_compiled_code_leaves_a_noexec_mount(environ, tmp_path, monkeypatch):
    """statvfs is stood in for, since mounting takes privileges."""
    for name in ("tmp", "work"):
        (tmp_path / name).mkdir()
    flags = lambda path: os.ST_NOEXEC if path.is_relative_to(tmp_path / "tmp") else 0  # noqa: E731
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=flags(path)))
    monkeypatch.setattr(environment, "TEMPORARY", (tmp_path / "tmp",))
    monkeypatch.chdir(tmp_path / "work")
    environ.clear()
    environ["HOME"] = str(tmp_path / "tmp/home")
    environment.place_folders()
    assert places(tmp_path, environ) == {"HOME": "tmp", "TORCHINDUCTOR_CACHE_DIR": "work", "TRITON_CACHE_DIR": "work"}
