import re

import pytest

from tests.support.commands import CHECKOUT, torchkiln
from tests.support.small import NEW, OLD
from torchkiln.errors import InputError
from torchkiln.render import dockerfile_quote


def test_the_committed_files_have_not_drifted():
    assert torchkiln("render", "--check", "--json").json() == {"changed": []}


def test_every_image_turns_hub_kernels_off_as_its_entry_point_does():
    from kiln.system.environment import NO_HUB_KERNELS

    files = list(CHECKOUT.glob("images/*/Dockerfile.image-*"))
    assert files
    assert all(f'{name}="{value}"' in file.read_text() for file in files for name, value in NO_HUB_KERNELS.items())


def test_the_dockerfiles_are_classic():
    files = list(CHECKOUT.glob("images/*/Dockerfile.*"))
    assert files
    assert [file for file in files if re.search(r"<<|--mount|--chmod|--link|# *syntax", file.read_text())] == []


@pytest.mark.ci
def test_check_notices_an_edit_and_writes_nothing(small):
    small("render").ok()
    small.edit("FROM ${PARENT}", "FROM other", f"images/{NEW}/Dockerfile.stack")
    small("render", "--check").refused(1, f"images/{NEW}/Dockerfile.stack")
    assert "FROM other" in (small.root / f"images/{NEW}/Dockerfile.stack").read_text()


@pytest.mark.ci
def test_a_dropped_cells_files_go_and_the_users_own_stay(small):
    small("render").ok()
    small.write(f"images/{OLD}/Dockerfile.mine", "FROM scratch\n")
    small.edit('torch = "2.0.0"', 'torch = "2.0.1"')
    small("render").ok()
    assert [file.name for file in (small.root / "images" / OLD).iterdir()] == ["Dockerfile.mine"]


def test_text_stays_text():
    assert dockerfile_quote('a "b" $HOME \\') == '"a \\"b\\" \\$HOME \\\\"'
    with pytest.raises(InputError):
        dockerfile_quote("a\nRUN b")
