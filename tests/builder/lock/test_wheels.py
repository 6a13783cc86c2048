import sys

import pytest

from tests.support.commands import call
from tests.support.small import NEW, OLD
from tests.support.wheels import make_wheel
from torchkiln.files import sha256_file
from torchkiln.matrix.project import host_platform

pytestmark = pytest.mark.ci


def test_a_lock_has_each_files_true_hash_and_pip_takes_it(small, tmp_path):
    small("lock").ok()
    wheels = small.locks().wheels
    assert wheels.pins == ["helper==1.0", "nvidia-cublas==1.0", "tiny==1.0", "torch==2.1.0", "torchvision==0.16.0"]
    assert all(sha256_file(small.site.root / wheel.filename) == wheel.sha256 for wheel in wheels.entries)
    assert "127.0.0.1" not in small.lock_file().read_text()
    options = ["--require-hashes", "--index-url", f"{small.site.url}/simple", "--dest", tmp_path / "got"]
    call(sys.executable, "-m", "pip", "download", *options, "-r", small.lock_file()).ok()
    assert len(list((tmp_path / "got").iterdir())) == 5


def test_a_changed_matrix_makes_the_lock_stale_and_locking_keeps_the_other_pins(small):
    small("lock").ok()
    small.publish("helper", "2.0")
    small.publish("extra", "1.0")
    small.edit('["tiny"]', '["tiny", "extra"]')
    for command in ("build", "fetch"):
        small(command).refused(2, "stale", "torchkiln lock")
    assert [cell["locked"] for cell in small("list", "--json").json()] == [False, False]
    changes = small("lock", "--json").json()
    assert {(change["package"], change["old"], change["new"]) for change in changes} == {("extra", None, "1.0")}
    assert "helper==1.0" in small.locks().wheels.pins


@pytest.mark.release
def test_one_package_moves_in_every_cell(small):
    small("lock").ok()
    small.publish("helper", "2.0")
    small.publish("tiny", "2.0")
    shown = small("lock", "--upgrade-package", "Helper").ok().out
    assert [line.split()[1:] for line in shown.splitlines()[1:]] == [["and", "1", "more", "helper", "1.0", "2.0"]]
    for cell in (NEW, OLD):
        assert {"helper==2.0", "tiny==1.0"} <= set(small.locks(cell).wheels.pins)
    small("lock", "--upgrade-package", "helpr").refused(2, "did you mean helper")


@pytest.mark.release
def test_the_best_wheel_for_the_images_python_and_glibc_is_the_one_locked(small):
    machine = host_platform()
    best = f"cp312-cp312-manylinux_2_28_{machine}"
    for tag in (
        f"cp312-abi3-manylinux2014_{machine}",
        f"cp312-cp312-manylinux_2_39_{machine}",
        "cp311-cp311-win_amd64",
    ):
        make_wheel(small.site.root, "tiny", "1.0", tag=tag)
    small.publish("tiny", "1.0", tag=best)
    small("fetch").ok()
    (tiny,) = (wheel for wheel in small.locks().wheels.entries if wheel.name == "tiny")
    assert tiny.filename == f"tiny-1.0-{best}.whl"
    assert small.store.has(tiny.sha256)


@pytest.mark.release
def test_pip_tools_writes_the_same_lock(small):
    host_python = f"{sys.version_info.major}.{sys.version_info.minor}"
    small.edit('python = "3.12"', f'python = "{host_python}"')
    small.serve_conda(python=[f"{host_python}.0"])
    small("lock", NEW).ok()
    by_uv = small.lock_file().read_text()
    small.lock_file().unlink()
    small("lock", NEW, "--resolver", "pip-tools").ok()
    assert small.lock_file().read_text() == by_uv


@pytest.mark.release
def test_a_conflict_names_both_sides(small):
    small.edit('["tiny"]', '["tiny", "picky"]')
    small.publish("picky", "1.0", requires=["torch<1"])
    small("lock").refused(2, "picky", "torch<1", "torch==2.1.0")


@pytest.mark.release
def test_an_index_that_is_down_is_not_called_a_conflict(small):
    small("lock", "--mirror", "nowhere").refused(1, "cannot resolve", "--mirror")
