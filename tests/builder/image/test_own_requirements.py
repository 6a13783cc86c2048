"""Requirements that need a container: those with compiled code, and their import."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.commands import CHECKOUT, docker, inspect
from tests.support.small import NAME, NEW
from tests.support.wheels import HANDS_OVER, make_wheel
from torchkiln.image.oci import BlobCache
from torchkiln.matrix.project import host_platform

pytestmark = pytest.mark.release

# It compiles with the image's g++ against the cell's torch, and names a requirement only once it runs.
BACKEND = """
import os, subprocess, sysconfig, zipfile

def get_requires_for_build_wheel(config_settings=None):
    return ["late-tool"]

def build_wheel(to, config_settings=None, metadata_directory=None):
    import early_tool, late_tool, torch
    said = " ".join([torch.__version__, config_settings["speed"], os.environ["FLAVOR"]])
    subprocess.run(["g++", "-shared", "-fPIC", f'-DSAID="{said}"', "said.cpp", "-o", "said.so"], check=True)
    name = f"fast-1.0-cp312-cp312-linux_{os.uname().machine}.whl"
    with zipfile.ZipFile("skeleton.zip") as skeleton, zipfile.ZipFile(f"{to}/{name}", "w") as wheel:
        for inner in skeleton.namelist():
            wheel.writestr(inner, skeleton.read(inner))
        wheel.write("said.so", "fast/said.so")
    return name
"""
MODULE = "import ctypes\nsaid = ctypes.c_char_p.in_dll(ctypes.CDLL(__path__[0] + '/said.so'), 'said').value.decode()"


def publish_fast(small, tmp_path, code):
    for name in ("early-tool", "late-tool"):
        small.publish(name, "1.0")
    tag = f"cp312-cp312-linux_{host_platform()}"
    skeleton = make_wheel(tmp_path, "fast", "1.0", tag=tag, files={"fast/__init__.py": MODULE})
    system = '[build-system]\nrequires = ["early-tool", "torch==9"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {"pyproject.toml": system, "backend.py": BACKEND, "said.cpp": code, "setup.py": "import torch"}
    small.publish_source("fast", "1.0", files | {"skeleton.zip": skeleton.read_bytes()})


@pytest.fixture
def team(built, tmp_path):
    team = built.copy(tmp_path, "own")
    team.edit("[flavors", 'build_env = { FLAVOR = "mint" }\n[flavors')
    return team


def build(team, text):
    team.write("extra.txt", text)
    return team("build", "--requirements", "extra.txt")


TAG = f"{NAME}-own:{NEW}-runtime-extra"


def test_compiled_code_is_built_once_in_the_cell_with_its_settings(team, tmp_path):
    def said():
        return docker("run", "--rm", "--network=none", TAG, "python", "-c", "import fast; print(fast.said)").ok().out

    publish_fast(team, tmp_path, "const char *said = SAID")
    build(team, "fast -C speed=high").refused(2, "extra.txt:1", "error: expected", "build_env")
    publish_fast(team, tmp_path, "const char *said = SAID;")
    build(team, "fast --config-settings speed=high").ok()
    assert said() == "2.1.0 high mint\n"
    assert len(list(team.root.glob(f"extra.locks/built/{NEW}-{host_platform()}/fast-1.0-*.whl"))) == 1
    assert "build a wheel" not in build(team, "fast --config-settings speed=high\nhelper").ok().err
    build(team, 'fast --config-settings="speed=very low"').ok()
    assert said() == "2.1.0 very low mint\n"
    docker("run", "--rm", "--network=none", TAG, "sh", "-c", "! python -c 'import early_tool'").ok()


def test_two_local_images_are_compared_with_one_export(team):
    team.publish("fine", "1.0")
    plain = team("build", "--json").json()[0]["tag"]
    build(team, "fine").ok()
    found = team("diff", plain, TAG, "--json").json()
    assert found["packages"] == [{"kind": "pypi", "name": "fine", "old": None, "new": "1.0"}]
    assert len(found["layers"]) > 1 and found["bytes_to_pull"] > 0
    shutil.rmtree(BlobCache(team.store).folder)  # as for an image that was pulled
    again = team("diff", plain, TAG, "--json")
    assert (again.json(), len(re.findall("read the layers.*done", again.err))) == (found, 1)


def test_a_requirement_that_does_not_import_fails_the_build_and_the_last_image_stays(team):
    team.publish("fine", "1.0")
    team.publish("broken", "1.0", files={"broken/__init__.py": "import forgotten"})
    team.publish("crashing", "1.0", files={"crashing/__init__.py": "import os; os.abort()"})
    team.publish("for-gpus", "1.0", files={"for_gpus/__init__.py": "import ctypes; ctypes.CDLL('libcuda.so.1')"})
    assert "for-gpus cannot be imported without a GPU" in build(team, "fine\nfor-gpus").ok().err
    before = inspect(TAG)["Id"]
    for _ in range(2):
        build(team, "fine\nbroken").refused(2, "broken==1.0: import broken", "No module named 'forgotten'")
    build(team, "crashing").refused(2, "crashing==1.0: import crashing crashed Python")
    assert inspect(TAG)["Id"] == before
    build(team, "broken  # torchkiln: no-import").ok()
    build(team, "broken").refused(2, "broken==1.0: import broken")


def test_a_wheel_that_was_built_without_torch_is_built_again_where_there_is_an_engine(team, tmp_path):
    wheel = make_wheel(tmp_path, "optional", "1.0")
    team.publish_source("optional", "1.0", HANDS_OVER | {wheel.name: wheel.read_bytes(), "setup.py": "import torch"})
    team.write("extra.txt", "optional")
    lock = ("lock", "--requirements", "extra.txt")
    assert "built without torch" in team(*lock, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).ok().err
    next(team.root.glob("extra.locks/*.txt")).unlink()
    output = team(*lock).ok().err
    assert ("build a wheel" in output, "built without torch" in output) == (True, False)


def test_a_moved_pin_that_breaks_a_library_of_the_image_gives_a_warning(team):
    team.publish("tiny", "0.5", files={"tiny/__init__.py": "import forgotten"})
    team.publish("picky", "1.0", requires=["tiny<1"])
    assert "the image's tiny does not work" in build(team, "picky").ok().err


def test_a_terminated_build_leaves_no_container(team):
    def containers(*filters):
        return set(docker("ps", "--all", "--no-trunc", "--format={{.Command}}", *filters).ok().out.splitlines())

    team.publish("sleepy", "1.0", files={"sleepy/__init__.py": "import time; time.sleep(600)"})
    team.write("extra.txt", "sleepy")
    command = [sys.executable, CHECKOUT / "build.py", "build", "--requirements", "extra.txt"]
    with subprocess.Popen(command, cwd=team.root, env=os.environ | team.env) as process:
        while not any("sleepy" in each for each in containers("--filter=status=running")):
            assert process.poll() is None
            time.sleep(0.2)
        process.terminate()
    assert (process.returncode, [each for each in containers() if "sleepy" in each]) == (143, [])
