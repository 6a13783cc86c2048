import pytest

from tests.support.commands import call, torchkiln
from torchkiln.customize.repository import code_files
from torchkiln.errors import InputError
from torchkiln.matrix.project import Project


def test_init_gives_a_matrix_that_is_locked_and_rendered(tmp_path):
    root = tmp_path / "My Lab"
    torchkiln("init", root, "--cell", "2.10.0-cuda12.8,2.4.1-cuda12.1").ok()
    cells = [(cell["name"], cell["locked"], cell["default"]) for cell in torchkiln("list", "--json", cwd=root).json()]
    assert cells == [("2.10.0-cuda12.8", True, True), ("2.4.1-cuda12.1", True, False)]
    assert Project.load(root).matrix.image.name == "my-lab"
    torchkiln("render", "--check", cwd=root).ok()
    torchkiln("init", root).refused(2, "already exists")


def test_init_writes_its_options_into_the_matrix(tmp_path):
    index = "https://ci:${TOKEN}@pypi.example.test/simple"
    choices = ["--name=lab", "--apt=ffmpeg", '--code=src "x"', "--base=ubuntu:22.04", f"--index={index}"]
    (tmp_path / 'src "x"').mkdir()
    torchkiln("init", *choices, cwd=tmp_path).ok()
    matrix = Project.load(tmp_path).matrix
    assert (matrix.image.code, matrix.image.indexes) == (('src "x"',), (index,))
    assert "ffmpeg" in matrix.flavors["runtime"].apt
    assert "FROM ubuntu:22.04" in (tmp_path / "images/2.14.1-cuda13.0/Dockerfile.base").read_text()


@pytest.mark.parametrize(
    "choice", ["--name=Lab Images", "--apt=a;b", "--code=/etc", "--index=https://ci:s3cret@example.test/simple"]
)
def test_a_bad_choice_leaves_nothing_behind(tmp_path, choice):
    assert "s3cret" not in torchkiln("init", choice, cwd=tmp_path).refused(2).err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("index", "advice"),
    [
        ("https://example.test/simple?token=s3cret", "https://host/simple?token=${TOKEN}"),
        ("https://ci:s3cret@example.test/simple", "https://user:${TOKEN}@host"),
    ],
)
def test_a_token_stays_out_of_the_matrix_and_the_advice_works(tmp_path, index, advice):
    assert "s3cret" not in torchkiln("init", f"--index={index}", cwd=tmp_path).refused(2, advice).err
    torchkiln("init", f"--index={advice}", cwd=tmp_path).ok()


@pytest.mark.ci
def test_only_tracked_code_is_copied(small):
    small.edit("[flavors", 'code = ["src"]\n[flavors')
    small.write("src/模型.py", "x = 1")
    small.write("src/.env", "TOKEN=s3cret")
    with pytest.raises(InputError, match="git init"):
        code_files(Project.load(small.root))
    call("git", "init", cwd=small.root).ok()
    call("git", "add", "src/模型.py", cwd=small.root).ok()
    assert code_files(Project.load(small.root)) == {"src/模型.py": b"x = 1"}


def test_committing_the_locks_does_not_change_the_code_and_credentials_stay_out(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64
    kept = {"train.py": "", ".env.example": "", "images/logo.svg": "", "test.key": key}
    for name, text in (kept | {".env": "TOKEN=s3cret", "deploy/server.key": key, "uv.locks/lock.txt": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    torchkiln("init", "--name=lab", "--code=.", "--code=test.key", "--ci=github", cwd=tmp_path).ok()
    call("git", "init", cwd=tmp_path).ok()
    call("git", "add", "--force", ".", cwd=tmp_path).ok()
    assert code_files(Project.load(tmp_path)).keys() == kept.keys()
