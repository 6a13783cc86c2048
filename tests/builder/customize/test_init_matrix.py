import pytest

from tests.support.commands import call, torchkiln
from torchkiln.customize.local_projects import folder_digest
from torchkiln.customize.repository import checkout_of, code_files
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
    for name, text in (
        kept
        | {
            ".env": "TOKEN=s3cret",
            "keys.env": "TOKEN=s3cret",
            ".my.cnf": "",
            ".env.distributed": "TOKEN=s3cret",
            "deploy/server.key": key,
            "deploy/identity": key,
            "uv.locks/lock.txt": "",
        }
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    torchkiln("init", "--name=lab", "--code=.", "--code=test.key", "--ci=github", cwd=tmp_path).ok()
    call("git", "init", cwd=tmp_path).ok()
    call("git", "add", "--force", ".", cwd=tmp_path).ok()
    assert code_files(Project.load(tmp_path)).keys() == kept.keys()


def commit(folder):
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "next"]):
        call("git", *words, cwd=folder).ok()


def write(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("ignored", ["images/\n*.txt\nwheels/", "*.json\n*.lock*\nlockfiles\nimages/*", "*"])
def test_git_sees_what_a_clone_needs_and_no_more(tmp_path, ignored):
    call("git", "init", cwd=tmp_path).ok()
    write(tmp_path, ".gitignore", text=ignored)
    write(tmp_path, "requirements.txt")
    torchkiln("init", "--name=lab", "--cell=2.14.1", cwd=tmp_path).ok()
    write(tmp_path, "images/expected.json", "requirements.locks/lock.txt", "requirements.locks/built/a.txt")
    needed = {path for name in ("images", "lockfiles", "requirements.locks") for path in (tmp_path / name).rglob("*.*")}
    write(tmp_path, "images/cat.png", "requirements.locks/wheels/a.whl")
    listed = call("git", "ls-files", "--others", "--exclude-standard", "*/*", cwd=tmp_path).ok().out.split()
    assert {tmp_path / name for name in listed} == {path for path in needed if path.is_file()}


def test_a_compiled_project_is_built_again_for_its_own_files_and_not_for_the_matrix(tmp_path):
    write(tmp_path, "setup.py", text="ext_modules = []")
    write(tmp_path, "CMakeLists.txt", "lab/__init__.py", "lab/configs/a.yaml")
    commit(tmp_path)
    digests = [folder_digest(tmp_path)]
    write(tmp_path, "images/matrix.toml", "README.md")
    commit(tmp_path)
    assert folder_digest(tmp_path) == digests[0]
    for name in ("CMakeLists.txt", "lab/configs/a.yaml"):
        write(tmp_path, name, text="changed")
        digests.append(folder_digest(tmp_path))
    assert len(set(digests)) == 3


def test_a_revision_has_its_submodules(tmp_path):
    write(root := tmp_path / "lab", "vendor/glaze/mix.py", text="first")
    write(root, ".gitmodules", text='[submodule "glaze"]\npath = vendor/glaze\nurl = https://example.test/glaze\n')
    commit(root / "vendor/glaze")
    torchkiln("init", "--code=vendor", cwd=root).ok()
    commit(root)
    write(root, "vendor/glaze/mix.py", text="second")
    commit(root / "vendor/glaze")
    assert code_files(Project.load(checkout_of(root, "HEAD", tmp_path))) == {"vendor/glaze/mix.py": b"first"}
