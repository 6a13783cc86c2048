from pathlib import Path

import pytest

from kiln.errors import InputError
from kiln.run_files import require_free
from kiln.rundir.folder import RunFolder, is_on_a_volume, output_dir_of
from kiln.settings import Settings

MOUNTS = """\
overlay / overlay rw,lowerdir=/a:/b 0 0
tmpfs /dev tmpfs rw 0 0
shm /dev/shm tmpfs rw,size=65536k 0 0
/dev/sda1 /workspace ext4 rw 0 0
nas:/x /my\\040data nfs4 rw 0 0
"""


@pytest.mark.parametrize(
    ("settings", "out"),
    [
        (Settings(), "runs/digits-small-cnn"),
        (Settings(data=Path("/data/花 卉/")), "runs/花-卉-resnet18"),
        (Settings(data=Path("/data/pets/cat/.."), model="torchvision/vgg11"), "runs/pets-torchvision-vgg11"),
        (Settings(out=Path("/o")), "/o"),
    ],
)
def test_the_default_folder(settings, out):
    assert output_dir_of(settings) == Path(out)


@pytest.mark.parametrize(
    ("folder", "lasts"),
    [("/workspace/runs/a", True), ("/my data", True), ("/workspace2/a", False), ("/dev/shm/a", False)],
)
def test_which_folders_outlast_a_container(folder, lasts):
    assert is_on_a_volume(Path(folder), MOUNTS) == lasts


@pytest.mark.parametrize("content", ["{}", '{"format": 2}', "not JSON"])
def test_someone_elses_files_are_not_moved(tmp_path, content):
    (tmp_path / "settings.json").write_text(content)
    with pytest.raises(InputError, match="not a run folder"):
        require_free(tmp_path)
    assert RunFolder(tmp_path).set_aside() is None
    assert (tmp_path / "settings.json").read_text() == content


def test_two_runs_cannot_write_one_folder(tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(InputError, match="another run"), RunFolder(tmp_path).claimed():
        pass
    with RunFolder(tmp_path).claimed() as folder:
        assert folder.set_aside() is None
