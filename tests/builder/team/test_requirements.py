import io
import tarfile

import pytest

from tests.support.commands import call, torchkiln
from tests.support.small import NEW, OLD
from tests.support.web import serve
from tests.support.wheels import make_wheel, write_pages
from torchkiln.lock.entries import Wheel
from torchkiln.lock.file import read_lock
from torchkiln.matrix.project import host_platform

# A build backend that needs nothing, and hands over a wheel that lies beside it.
SOURCE = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": "import glob, shutil\n"
    "def build_wheel(to, config_settings=None, metadata_directory=None):\n"
    "    return shutil.copy(*glob.glob('*.whl'), to).rpartition('/')[2]\n",
}


def fetch(small, text, *arguments, **options):
    small.write("requirements.txt", text)
    return small("fetch", "--requirements", "requirements.txt", *arguments, **options)


def added(small):
    lock = read_lock(small.root / f"requirements.locks/{NEW}-runtime-{host_platform()}.txt", Wheel)
    wheels = lock.beyond(small.locks().wheels)
    assert all(small.store.has(wheel.sha256) for wheel in wheels)
    return [wheel.pin for wheel in wheels]


def test_only_what_the_cell_lacks_is_added_and_the_cells_pins_hold(small):
    small("lock", NEW).ok()
    small.publish("helper", "2.0")
    small.publish("mine", "1.0", requires=["helper", "torch"])
    fetch(small, 'mine\ntorch==2.1.0+cu121\npywin32; sys_platform == "win32"\ntiny<1; python_version < "3.12"').ok()
    assert added(small) == ["mine==1.0"]


def test_a_changed_file_is_locked_again_around_its_pins_unless_locked(small):
    small.publish("mine", "1.0")
    fetch(small, "mine").ok()
    small.publish("mine", "2.0")
    small.publish("more", "1.0")
    fetch(small, "mine\nmore", "--locked").refused(2, "stale")
    fetch(small, "mine\nmore").ok()
    assert added(small) == ["mine==1.0", "more==1.0"]


def test_a_conflict_names_both_pins_and_the_cell_that_fits(small):
    small("lock").ok()
    fetch(small, "\ntorch==2.0.0").refused(
        2, "requirements.txt:2 wants torch==2.0.0", "has torch==2.1.0", f"cell {OLD}"
    )
    small.publish("picky", "1.0", requires=["torch<2.1"])
    fetch(small, "picky").refused(2, "torch<2.1", "torch==2.1.0", f"cell {OLD}")
    fetch(small, "helper>5").refused(2, "helper>5", "helper==1.0", "no other cell fits")


def test_an_old_projects_file_is_sent_to_its_cell(tmp_path):
    (tmp_path / "old.txt").write_text("--extra-index-url https://download.pytorch.org/whl/cu113\ntorch==1.12.1+cu113\n")
    result = torchkiln("lock", "--requirements", tmp_path / "old.txt")
    result.refused(2, "torch==1.12.1+cu113", "torch==2.14.1", "cell 1.12.1-cuda11.3")


def test_a_private_index_with_its_password_in_the_environment(small, tmp_path):
    make_wheel(tmp_path / "private", "secret-sauce", "1.0")
    write_pages(tmp_path / "private")
    with serve(tmp_path / "private", login="ci:s3cret") as private:
        index = private.url.replace("//", "//ci:${TOKEN}@")
        fetch(small, f"--extra-index-url {index}/simple\nsecret_sauce", env={"TOKEN": "s3cret"}).ok()
    assert added(small) == ["secret-sauce==1.0"]
    assert not [file for file in small.root.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]


def test_a_hash_in_the_file_binds(small):
    small.publish("mine", "1.0")
    fetch(small, f"mine==1.0 --hash=sha256:{'0' * 64}").refused(2, "does not list the hash")


def test_a_git_requirement_is_built_once_and_kept_beside_the_lock(small, tmp_path):
    repository = tmp_path / "repository"
    make_wheel(repository, "from-git", "1.0", requires=["helper"])
    for name, text in SOURCE.items():
        (repository / name).write_text(text)
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "first"]):
        call("git", *command, cwd=repository).ok()
    fetch(small, f"git+{repository.as_uri()}").ok()
    repository.rename(tmp_path / "gone")
    small.publish("more", "1.0")
    fetch(small, f"git+{repository.as_uri()}\nmore").ok()
    assert added(small) == ["from-git==1.0", "more==1.0"]


@pytest.mark.parametrize("tag", ["py3-none-any", f"cp311-abi3-linux_{host_platform()}"], ids=["pure", "compiled"])
def test_a_source_only_package_is_built_or_refused_with_the_reason(small, tmp_path, tag):
    wheel = make_wheel(tmp_path / "made", "old", "1.0", tag=tag)
    folder = small.site.root / "simple/old"
    folder.mkdir()
    with tarfile.open(folder / "old-1.0.tar.gz", "w:gz") as archive:
        archive.add(wheel, f"old-1.0/{wheel.name}")
        for name, text in SOURCE.items():
            member = tarfile.TarInfo(f"old-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    (folder / "index.html").write_text('<!DOCTYPE html><a href="old-1.0.tar.gz">old-1.0.tar.gz</a>')
    if tag.endswith("any"):
        fetch(small, "old").ok()
        assert added(small) == ["old==1.0"]
    else:
        fetch(small, "old").refused(2, "requirements.txt:1", "compiled code")


def test_a_local_wheel(small):
    wheel = make_wheel(small.root / "vendor", "vendored", "1.0", tag=f"cp312-cp312-linux_{host_platform()}")
    fetch(small, f"./vendor/{wheel.name}").ok()
    assert added(small) == ["vendored==1.0"]


def test_a_hash_on_an_address_binds(small):
    wheel = small.publish("mine", "1.0")
    fetch(small, f"mine @ {small.site.url}/{wheel.name} --hash=sha256:{'0' * 64}").refused(2, "cannot make a wheel")


def test_torchaudio_is_held_to_the_cells_torch(small):
    for version in ("2.1.0", "2.2.0"):
        small.publish("torchaudio", version)
    fetch(small, "torchaudio").ok()
    assert added(small) == ["torchaudio==2.1.0"]


def test_a_private_package_never_comes_from_the_public_index(small):
    small.publish("sauce", "9.0")
    make_wheel(small.site.root / "private", "sauce", "1.0")
    write_pages(small.site.root / "private")
    small.edit("[flavors", f'indexes = ["{small.site.url}/private/simple"]\n[flavors')
    fetch(small, f"--extra-index-url {small.site.url}/other\nsauce>=2").refused(2, "sauce")
    fetch(small, "sauce").ok()
    assert added(small) == ["sauce==1.0"]
