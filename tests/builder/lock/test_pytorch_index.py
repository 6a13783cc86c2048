"""Cells whose torch is only on PyTorch's own index, which leaves out hashes, or on a mirror's flat page."""

import pytest

from tests.support.commands import torchkiln
from tests.support.small import NEW, profile
from tests.support.wheels import make_wheel, write_pages
from torchkiln.files import sha256_file


def test_list_says_which_cells_ship_unlocked():
    unlocked = [cell["name"] for cell in torchkiln("list", "--json").json() if not cell["locked"]]
    assert unlocked == ["2.7.1-cuda11.8", "1.13.1-cuda11.6", "1.12.1-cuda11.3"]


@pytest.mark.release
@pytest.mark.parametrize("flat", [False, True], ids=["index", "flat page"])
def test_the_first_use_locks_them_with_the_files_own_hashes(small, flat):
    theirs = small.site.root / "cu121"
    torch = make_wheel(theirs, "torch", "2.1.0+cu121", requires=["helper"])
    make_wheel(theirs, "torchvision", "0.16.0+cu121", requires=["torch==2.1.0"])
    make_wheel(theirs, "helper", "0.1")
    write_pages(theirs, hashes=False)
    small.edit('cuda = "12.1"', 'cuda = "12.1"\nindex = "pytorch"')
    address = f"{small.site.url}/{{cuda}}/" + ("" if flat else "simple")
    small.append(profile("theirs", small.site.url, torch=address, torch_flat=flat))
    assert "stays unlocked" in small("lock").ok().err
    assert not small.lock_file().exists()

    small("fetch", NEW, "--mirror", "theirs").ok()
    wheels = {wheel.name: wheel for wheel in small.locks().wheels.entries}
    assert (wheels["torch"].pin, wheels["torch"].sha256) == ("torch==2.1.0+cu121", sha256_file(torch))
    assert wheels["helper"].version == "1.0"

    small.store.path(wheels["torch"].sha256).unlink()
    small("fetch", NEW, "--mirror", "theirs").ok()
    assert small.store.has(wheels["torch"].sha256)
