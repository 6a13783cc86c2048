import codecs

import pytest

from tests.support.commands import CHECKOUT
from tests.support.small import MATRIX, NEW
from torchkiln.errors import InputError
from torchkiln.matrix.mirrors import BUILT_IN_MIRRORS, Mirror, Mirrors
from torchkiln.matrix.model import RunSettings
from torchkiln.matrix.project import Project


def load(tmp_path, content):
    file = tmp_path / "matrix.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Project.load(file).matrix


COMMENTED = "# 我们团队的镜像，修改之后请重新生成锁文件。\n" + MATRIX


@pytest.mark.parametrize(
    "saved",
    [
        COMMENTED.replace("\n", "\r\n").encode(),
        COMMENTED.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + COMMENTED.encode(),
        COMMENTED.encode("utf-16"),
        COMMENTED.encode("gbk"),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "gbk"],
)
def test_a_matrix_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, MATRIX)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('python = "3.12"', "python = 3.10", r"cells\[1\].python: write it in quotes"),
        ("min_driver", "min_drivr", "min_drivr: unknown key; did you mean min_driver"),
        ('torch = "2.1.0"', 'torch = "2.1.0\\nRUN evil"', "is not a release"),
        (f'default_cell = "{NEW}"', 'default_cell = "9"', "default_cell is '9'; the cells are"),
        ('requirements = ["tiny"]', 'requirements = "tiny"', "should be a list"),
        ('requirements = ["tiny"]', 'requirements = ["tiny >"]', r"requirements\[1\]"),
        ('"tini"', '"tini; rm -rf /"', "is not the name of a Debian package"),
        ("[layers]", '[mirrors.o]\npip = "https://ci:pa$s@example.test"\n[layers]', "password as a variable"),
        ("[layers]", "[layers", "not valid TOML.*line"),
        ("[image]", "format = 2\n[image]", "format"),
        ("cuda = [", "runtime = [", "layers.runtime has the name of"),
    ],
)
def test_an_error_is_named_with_its_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, MATRIX.replace(old, new, 1))


def test_a_huge_file_is_refused_unread(tmp_path):
    with pytest.raises(InputError, match="limit of 4 MiB"):
        load(tmp_path, b"#" * 5 * 2**20)


def test_an_unknown_cell_gets_the_nearest():
    with pytest.raises(InputError, match=r"did you mean 2\.14\.1-cuda13\.0"):
        Project.load(CHECKOUT).matrix.cell("2.14.1-cuda13")


@pytest.mark.ci
def test_the_matrix_above_the_current_folder_wins(small, monkeypatch):
    monkeypatch.chdir(small.root / "lockfiles")
    assert Project.find().root == small.root


@pytest.mark.parametrize("size", ["2g", "2G", "2GB", "2Gi", "2 GiB", "2048m"])
def test_sizes_as_docker_and_kubernetes_write_them(size):
    assert RunSettings(shm_size=size).shm_bytes == 2 * 2**30


def test_mirrors_keep_their_order_and_fall_to_the_default(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    known = BUILT_IN_MIRRORS | {"own": Mirror(pip="https://ci:${TOKEN}@example.test/simple")}
    mirrors = Mirrors.named(["own, Aliyun", "default"], known)
    assert mirrors.addresses("pip") == ["https://ci:s3cret@example.test/simple", BUILT_IN_MIRRORS["aliyun"].pip, None]
    assert mirrors.addresses("apt") == [None, BUILT_IN_MIRRORS["aliyun"].apt]
    monkeypatch.delenv("TOKEN")
    with pytest.raises(InputError, match="export TOKEN"):
        mirrors.addresses("pip")


def test_a_value_in_a_code_page_is_refused(tmp_path):
    mounting = MATRIX.replace("shm_size", 'mounts = [{ source = "/数据", target = "/data" }]\nshm_size')
    with pytest.raises(InputError, match="not UTF-8, as TOML must be"):
        load(tmp_path, mounting.encode("gbk"))


@pytest.mark.parametrize("text", ["a = " + "[" * 9999, "a." * 99_999 + "a = 1"], ids=["arrays", "keys"])
def test_deep_nesting_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="nested too deeply"):
        load(tmp_path, text)
