"""Each format that a project keeps its requirements in."""

import codecs

import pytest
import uv

from tests.support.commands import call
from tests.support.wheels import make_wheel
from torchkiln.clients.pypi import public_index
from torchkiln.customize.project_files import find_requirements, parse_conda_spec, read_requirements
from torchkiln.customize.solving import for_image
from torchkiln.errors import InputError

PYPROJECT = """\
[project]
name = "my-lab"
version = "1"
requires-python = ">=3.10"
dependencies = ["tiny>=1", "colour; sys_platform == 'win32'"]
[project.optional-dependencies]
fast = ["helper"]
all = ["my_lab[fast]"]
[dependency-groups]
lint = ["tidy"]
dev = [{ include-group = "lint" }]
"""
ENVIRONMENT = """\
name: 实验
dependencies:
  - python=3.10
  - pytorch::pytorch=2.1.0=py3.10_cuda12.1_cudnn8.9.2_0
  - pip:
      - tiny==1.0  # a comment
"""


def wanted(path, *extras, groups=()):
    file = for_image(read_requirements(path, extras, groups), "3.12", "x86_64")
    return sorted(str(line.requirement) for line in file.lines)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_best_kind_of_file_is_found(tmp_path):
    found = []
    for name, text in {
        "requirements-dev.txt": "",
        "setup.py": "",
        "environment.yaml": ENVIRONMENT,
        "requirements.txt": "",
        "pyproject.toml": PYPROJECT,
        "uv.lock": "",
    }.items():
        write(tmp_path / name, text)
        found += find_requirements(tmp_path)
    assert found == ["setup.py", "environment.yaml", "requirements.txt", "pyproject.toml", "uv.lock"]
    (tmp_path / "uv.lock").unlink()
    write(tmp_path / "pyproject.toml", "[tool.ruff]\n")
    assert find_requirements(tmp_path) == ["requirements.txt"]


def test_dependencies_that_only_poetry_can_read_are_not_dropped(tmp_path):
    path = write(tmp_path / "pyproject.toml", '[tool.poetry]\npackage-mode = false\ndependencies = { tiny = "^1" }\n')
    assert find_requirements(tmp_path) == ["pyproject.toml"]
    with pytest.raises(InputError, match="only Poetry"):
        read_requirements(path)
    write(tmp_path / "requirements.txt", "tiny\n")
    assert find_requirements(tmp_path) == ["requirements.txt"]


def test_extras_and_groups(tmp_path):
    path = write(tmp_path / "pyproject.toml", PYPROJECT)
    assert wanted(path) == ["tiny>=1"]
    assert wanted(path, "all", groups=["dev"]) == ["helper", "tidy", "tiny>=1"]
    with pytest.raises(InputError, match="has no extra 'slow'"):
        wanted(path, "slow")


def test_a_source_of_uv_gives_the_address(tmp_path):
    sources = '[tool.uv.sources]\ntiny = { git = "https://git.example.test/tiny", tag = "v1" }\n'
    (direct,) = read_requirements(write(tmp_path / "pyproject.toml", PYPROJECT + sources)).direct
    assert direct.address == "git+https://git.example.test/tiny@v1"


def test_each_source_of_uv_keeps_its_marker_and_its_extra(tmp_path):
    sources = """[tool.uv.sources]
tiny = [
  { url = "https://example.test/windows.zip", marker = "sys_platform == 'win32'" },
  { url = "https://example.test/arm.zip", marker = "platform_machine == 'aarch64'" },
  { url = "https://example.test/fast.zip", extra = "fast" },
]
"""
    file = read_requirements(write(tmp_path / "pyproject.toml", PYPROJECT + sources))
    arm, intel = (for_image(file, "3.12", platform) for platform in ("aarch64", "x86_64"))
    assert [each.address for each in arm.direct] == ["https://example.test/arm.zip"]
    assert (intel.direct, [line.name for line in intel.lines]) == ([], ["tiny"])


def test_an_explicit_index_is_searched_only_if_a_requirement_names_it(tmp_path):
    index = '[[tool.uv.index]]\nname = "{0}"\nurl = "https://{0}.test"\nexplicit = true\n'
    text = PYPROJECT + '[tool.uv.sources]\ntiny = { index = "a" }\n' + index.format("a") + index.format("b")
    assert read_requirements(write(tmp_path / "pyproject.toml", text)).extra_indexes == ["https://a.test"]


def test_uvs_other_settings_for_indexes_are_followed(tmp_path):
    text = '[tool.uv]\nindex-url = "https://a.test"\nextra-index-url = ["https://b.test"]\nfind-links = ["https://c.test"]\n'
    text += '[[tool.uv.index]]\nurl = "https://d.test"\nformat = "flat"\n'
    file = read_requirements(write(tmp_path / "pyproject.toml", PYPROJECT + text))
    assert (file.index, file.extra_indexes) == ("https://a.test", ["https://b.test"])
    assert sorted(file.find_links) == ["https://c.test", "https://d.test"]


def test_a_pylocks_private_package_comes_from_its_own_index(tmp_path):
    def indexes(*urls):
        text = "".join(f'[[packages]]\nname = "a{n}"\nversion = "1"\nindex = "{url}"\n' for n, url in enumerate(urls))
        file = read_requirements(write(tmp_path / "pylock.toml", text))
        return file.index, file.extra_indexes

    private, mirror = "https://private.test", "https://mirror.test"
    assert indexes(public_index(), private, private) == (None, [private])
    assert indexes(private, mirror, mirror) == (mirror, [private])


def test_an_environments_lines_for_other_systems_are_skipped(tmp_path):
    text = "dependencies:\n- a  # [win]\n- b  # [linux]\n- sel(osx): c\n- sel(unix): d\n"
    assert read_requirements(write(tmp_path / "env.yml", text)).conda == ["b", "d"]


def test_an_environment_may_name_a_file_for_pip_as_condas_manual_does(tmp_path):
    write(tmp_path / "requirements.txt", "tiny\n")
    assert wanted(write(tmp_path / "env.yml", "dependencies:\n- pip:\n  - -r file:requirements.txt\n")) == ["tiny"]


def test_the_pins_of_uvs_lock_and_of_a_pylock_are_kept(tmp_path):
    for name in ("tiny", "colour", "helper", "tidy"):
        make_wheel(tmp_path / "index", name, "1.0")
    write(tmp_path / "pyproject.toml", PYPROJECT)
    options = {"cwd": tmp_path, "env": {"UV_CACHE_DIR": str(tmp_path / "cache")}}
    call(uv.find_uv_bin(), "lock", "--offline", "--no-index", "--find-links=index", **options).ok()
    call(uv.find_uv_bin(), "export", "--frozen", "--no-emit-project", "-o", "pylock.toml", **options).ok()
    assert wanted(tmp_path / "uv.lock", "fast") == ["helper", "helper==1.0", "tiny==1.0", "tiny>=1"]
    assert wanted(tmp_path / "pylock.toml") == ["tidy==1.0", "tiny==1.0"]
    write(tmp_path / "pyproject.toml", PYPROJECT.replace('"tiny>=1"', '"gained @ https://example.test/a.zip"'))
    assert [each.name for each in read_requirements(tmp_path / "uv.lock").direct] == ["gained"]


def test_a_pylock_gives_its_default_groups_and_no_extras(tmp_path):
    package = '[[packages]]\nname = "{}"\nversion = "1"\nmarker = "{}"\n'
    text = package.format("a", "'default' in dependency_groups") + package.format("b", "'gpu' in extras")
    assert wanted(write(tmp_path / "pylock.toml", 'default-groups = ["default"]\n' + text)) == ["a==1"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("numpy", ""),
        ("numpy=1.21", "==1.21.*"),
        ("numpy=2.*", "==2.*"),
        ("conda-forge::numpy=1.21.2=py38h20f2e39_0", "==1.21.2.*"),
        ("numpy 1.21 py38_0", "==1.21.*"),
        ("numpy >= 1.2, <2", "<2,>=1.2"),
        ("NumPy==1.21.2", "==1.21.2"),
        ("numpy[version='>=1.2,<2', build=py*]", "<2,>=1.2"),
        ("numpy=1.21[build=py*]", "==1.21.*"),
        ("numpy 1.20|1.21", "==1.21.*"),
        ("numpy>=1.2.*,<2", "<2,>=1.2"),
    ],
)
def test_condas_versions_become_pips(spec, expected):
    assert parse_conda_spec(spec) == ("numpy", expected)


@pytest.mark.parametrize(
    "saved",
    [
        ENVIRONMENT,
        codecs.BOM_UTF8 + ENVIRONMENT.encode(),
        ENVIRONMENT.replace("\n", "\r\n").encode("utf-16"),
        ENVIRONMENT.encode("gbk"),
    ],
)
def test_an_environment_reads_the_same_however_it_was_saved(saved, tmp_path):
    file = read_requirements(write(tmp_path / "environment.yml", saved))
    assert (file.python, list(map(parse_conda_spec, file.conda))) == ("==3.10.*", [("pytorch", "==2.1.0.*")])
    assert [str(line.requirement) for line in file.lines] == ["tiny==1.0"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies: 3"),
        ("env.yml", "a: [b"),
        ("env.yml", "dependencies:\n- pip: six"),
        ("env.yml", "dependencies: [-six]"),
        ("pyproject.toml", "[project]\ndependencies = 'six'"),
        ("pyproject.toml", "[project]\noptional-dependencies.unused = ['a b']"),
        ("pyproject.toml", "[project]\ndependencies = ['a b']"),
    ],
)
def test_a_damaged_file_is_named(name, text, tmp_path):
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_requirements(write(tmp_path / name, text))


def test_a_frozen_file_leaves_torchs_libraries_to_the_cell(tmp_path):
    path = write(
        tmp_path / "requirements.txt", "torch==2.1.0\nnvidia-cublas-cu11==11.10\ntriton==2.0\nnvidia-dali==1\n"
    )
    assert wanted(path) == ["nvidia-dali==1", "torch==2.1.0"]
