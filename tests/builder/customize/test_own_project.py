"""A repository as it is: the cell that it needs, its own package, wheels that overlap, and a teammate's clone."""

import json
import shutil
import sys
import zipfile

import pytest

from tests.support.commands import CHECKOUT, call, torchkiln
from tests.support.small import NEW, profile
from tests.support.wheels import HANDS_OVER, make_wheel
from torchkiln.lockfile import Wheel, read_lock
from torchkiln.matrix.project import Project, host_platform

pytestmark = pytest.mark.ci
GIT = ("git", "-c", "user.name=t", "-c", "user.email=t@t")


def publish_torch(small, version, vision, cuda="12.8"):
    files = {
        "torch/version.py": f"cuda: Optional[str] = '{cuda}'\n",
        "torch/include/ATen/cuda/CUDAConfig.h": '"-gencode;arch=compute_75,code=sm_75;arch=compute_120,code=sm_120"',
        "torch/lib/ballast": bytes(400_000),
    }
    small.publish("torch", version, files=files)
    small.publish("torchvision", vision, requires=[f"torch=={version}"])


def locked(small, folder="requirements.locks"):
    lock = read_lock(small.root / folder / f"{NEW}-runtime-{host_platform()}.txt", Wheel)
    return {wheel.name: wheel for wheel in lock.entries}


def lock(small, text, *arguments):
    small.write("requirements.txt", text)
    return small("lock", "-r", "requirements.txt", *arguments)


def commit(folder):
    for words in (["init"], ["add", "."], ["commit", "-m", "next"]):
        call(*GIT, *words, cwd=folder).ok()


@pytest.mark.parametrize(
    ("text", "cell"),
    [("tiny", "2.14.1-cuda13.0"), ("torch==2.9.1+cu128", "2.9.1-cuda12.8"), ("server", "2.9.1-cuda12.8")],
)
def test_the_projects_torch_chooses_the_cell_or_makes_one(small, tmp_path, text, cell):
    for versions in (("2.9.1", "0.24.1"), ("2.14.1", "0.29.1"), ("2.15.0", "0.30.0")):
        publish_torch(small, *versions)
    small.publish("server", "0.2", requires=["torch"])
    small.publish("server", "0.20", requires=["torch==2.9.1"])
    (tmp_path / "torchkiln").mkdir()
    (tmp_path / "torchkiln/mirrors.toml").write_text(profile("local", small.site.url))
    (root := tmp_path / "lab").mkdir()
    (root / "requirements.txt").write_text(text)
    torchkiln("init", cwd=root, env=small.env | {"XDG_CONFIG_HOME": str(tmp_path)}).ok()
    matrix = Project.load(root).matrix
    assert ([each.name for each in matrix.cells], matrix.image.requirements) == ([cell], "requirements.txt")


def test_a_new_cell_is_read_from_parts_of_the_wheels(small):
    publish_torch(small, "2.9.1", "0.24.1")
    small("add", "2.9", "--default").ok()
    cell = Project.load(small.root).matrix.cell()
    assert (cell.name, cell.torchvision, cell.min_driver) == ("2.9.1-cuda12.8", "0.24.1", "525.60.13")
    assert cell.architectures == ("7.5", "12.0")
    small("add", "2.9.1").refused(2, "already has")
    small("add", "2.99.0").refused(2, "there is no torch 2.99.0")


def test_a_far_fallback_is_refused_with_the_torch_that_fits(small):
    publish_torch(small, "2.9.1", "0.24.1")
    small.publish("server", "0.2", requires=["torch"])
    small.publish("server", "0.20", requires=["torch==2.9.1"])
    lock(small, "server").refused(2, "server 0.20 needs torch 2.9.1", "server==0.2", "torchkiln add 2.9.1")
    lock(small, "server==0.2").ok()


def test_a_line_for_another_platform_is_not_fetched(small):
    lines = [f'{small.site.url}/gone-1.0-py3-none-any.whl ; sys_platform == "win32"', './gone.zip ; os_name == "nt"']
    lock(small, "\n".join([*lines, f'helper==0.1 ; python_version < "3.9" --hash=sha256:{"0" * 64}', "helper"])).ok()
    assert locked(small)["helper"].version == "1.0"


def test_wheels_that_install_the_same_file(small):
    small.publish("nvidia-cublas", "2.0", files={"nvidia/lib/libcublas.so": "13"})
    small.publish("nvidia-cublas-cu12", "1.0", files={"nvidia/lib/libcublas.so": "12"})
    small.publish("vision-python", "1.0", files={"cv2/cv2.so": "with windows"})
    small.publish("vision-python-headless", "1.0", files={"cv2/cv2.so": ""})
    for name in ("jwt-one", "other-jwt"):
        small.publish(name, "1.0", files={"jwt/api.py": name, "jwt/b.py": "", "setup.py": name})
    small.publish(
        "boost",
        "1.0",
        requires=["nvidia-cublas-cu12", "vision-python", "jwt-one"],
        files={"boost/a.py": "", "setup.py": ""},
    )
    lock(small, "boost\nvision-python-headless\nother-jwt").ok()
    kept = {name for name in locked(small) if name.startswith(("nvidia", "vision")) or "jwt" in name}
    assert kept == {"nvidia-cublas", "vision-python", "other-jwt"}
    lock(small, "jwt-one\nother-jwt").refused(2, "both install jwt/api.py")


def test_a_fix_is_locked_as_it_is_announced(small):
    assert "new lock files" in small("lock", NEW).ok().out
    small.publish("helper", "2.0")
    small("lock", NEW, "-P", "helper>=3").refused(2, "helper>=3")
    assert small("lock", NEW, "-P", "helper>=2", "--json").json()[0]["new"] == "2.0"


def test_a_fix_takes_no_other_package_back_by_years(small):
    small.publish("client", "2.1")
    small.publish("client", "2.30", requires=["wire<3"])
    small.publish("wire", "2.0")
    lock(small, "client").ok()
    lock(small, "client", "-P", "wire>=3").refused(2, "wire>=3", "--upgrade-package")
    small.publish("wire", "3.0")
    lock(small, "client", "-P", "wire>=3").refused(2, "wire<3")
    assert locked(small)["client"].version == "2.30"
    small.publish("client", "2.31", requires=["wire"])
    lock(small, "client", "-P", "wire>=3").ok()
    assert [locked(small)[name].version for name in ("client", "wire")] == ["2.31", "3.0"]


def test_a_library_of_the_image_is_left_out_rather_than_taken_back_by_years(small):
    small.publish("tables", "1.0", requires=["disk"])
    small.publish("tables", "5.0", requires=["disk<2"])
    small.publish("disk", "1.0")
    small.publish("disk", "2.0")
    small.publish("tuner", "0.2")
    small.publish("tuner", "1.0", requires=["tables"])
    small.edit('["tiny"]', '["tables", "tiny", "tuner"]')
    assert "leaves out tables, tuner," in lock(small, "disk==2.0").ok().err
    assert ("tables" in locked(small), "tiny" in locked(small)) == (False, True)


def test_the_projects_own_package_is_linked_and_an_edit_keeps_the_lock(small, tmp_path):
    project = (
        '[project]\nname = "my-lab"\nversion = "1"\ndependencies = ["tiny"]\n[project.scripts]\ngo = "my_lab:go"\n'
    )
    small.write("pyproject.toml", project)
    small.write("src/my_lab/__init__.py", "value = 1")
    small.publish("my-lab", "1", requires=["not-there"])  # a release of the same version
    lock(small, "-e .").ok()
    small.write("src/my_lab/__init__.py", "value = 2")
    small("fetch", "-r", "requirements.txt", "--locked").ok()
    with zipfile.ZipFile(small.store.path(locked(small)["my-lab"].sha256)) as wheel:
        wheel.extractall(site := tmp_path / "site-packages")
    program = f"import site; site.addsitedir({str(site)!r}); import my_lab; print(my_lab.value)"
    assert call(sys.executable, "-c", program, env={"TORCHKILN_WORKSPACE": str(small.root)}).ok().out == "2\n"
    assert "go = my_lab:go" in (site / "my_lab-1.dist-info/entry_points.txt").read_text()


def test_a_clone_with_an_empty_cache_builds_the_same_wheel_from_the_locked_commit(small, tmp_path):
    make_wheel(repository := tmp_path / "repository", "from-git", "1.0")
    # Like any real backend, it stamps the wheel with the time.
    stamp = "import time, zipfile\nwith zipfile.ZipFile(*glob.glob('*.whl'), 'a') as wheel:\n"
    stamp += "    wheel.comment = b'%f' % time.time()\n"
    for name, text in (HANDS_OVER | {"backend.py": HANDS_OVER["backend.py"] + stamp}).items():
        (repository / name).write_text(text)
    commit(repository)
    small.write(".gitignore", "wheels/\n*.whl\n")
    small.write("pyproject.toml", '[project]\nname = "lab"\nversion = "1"\n')
    lock(small, f"git+{repository.as_uri()}\n-e .").ok()
    commit(small.root)
    wheel = locked(small)["from-git"]
    make_wheel(repository, "from-git", "1.0", files={"from_git/more.py": ""})
    commit(repository)

    shutil.move(small.root, first := tmp_path / "first")
    call("git", "clone", first, small.root).ok()
    for each in (wheel, locked(small)["lab"]):
        small.store.path(each.sha256).unlink(missing_ok=True)
    small("fetch", "-r", "requirements.txt", "--locked").ok()
    assert small.store.has(wheel.sha256)
    shutil.rmtree(small.root / "requirements.locks/built")
    small.store.path(locked(small)["lab"].sha256).unlink()
    small("fetch", "-r", "requirements.txt").refused(2, "lab-1-py3-none-any.whl was built", "git add")


def test_condas_packages_become_wheels_or_programs(small):
    small.serve_conda(python=["3.12.1"])
    file = small.site.root / "conda/linux-64/repodata.json"
    packages = json.loads(file.read_text())["packages.conda"]
    for name, depends in {"tiny": ["python"], "ffmpeg": []}.items():
        packages[f"{name}-1.0-0.conda"] = packages["python-3.12.1-0.conda"] | {"name": name, "depends": depends}
    file.write_text(json.dumps({"packages.conda": packages}))
    small.write("environment.yml", "dependencies: [python=3.12, pytorch=2.1, pytorch-cuda=12.1, tiny=1, ffmpeg]")
    said = small("lock", "-r", "environment.yml").ok().err
    assert "as wheels: pytorch -> torch==2.1.*, tiny==1.*" in said
    assert "from conda-forge: ffmpeg" in said and "left to the image: pytorch-cuda" in said
    assert "ffmpeg==" in (small.root / f"environment.locks/conda-{host_platform()}.txt").read_text()


def test_two_revisions_differ_in_their_packages_and_layers(small):
    small("lock", NEW).ok()
    commit(small.root)
    shutil.copyfile(small.lock_file(), small.root / "old.txt")
    small.publish("helper", "2.0")
    small("lock", NEW, "-P", "helper").ok()
    by_revision, by_file = (
        small("diff", *names, "--json").json() for names in (["HEAD"], ["old.txt", small.lock_file()])
    )
    assert (
        by_revision["packages"]
        == by_file["packages"]
        == [{"kind": "pypi", "name": "helper", "old": "1.0", "new": "2.0"}]
    )
    assert (by_revision["layers"], by_file["layers"]) == (["libraries", "runtime"], ["libraries"])
    small("diff", "old.txt").refused(2, "a lock cannot be compared with a revision")
    small.write("uv.lock", "version = 1\n")
    assert "delete" not in small("diff", "uv.lock", "uv.lock").refused(2, "not one of torchkiln's locks").err
    small("diff", "no-such-thing").refused(2, "no file, git revision or image")


def test_actionlint_accepts_the_workflow(tmp_path):
    torchkiln("init", "--ci", "github", cwd=tmp_path).ok()
    tools = CHECKOUT / ".venv/conda/bin"
    call(tools / "actionlint", f"-shellcheck={tools}/shellcheck", tmp_path / ".github/workflows/torchkiln.yml").ok()
