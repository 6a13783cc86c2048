"""What other people's code expects of the real default image."""

import pytest

from tests.support.commands import docker
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.ci

OPENCV_LIBRARIES = "libGL.so.1 libglib-2.0.so.0 libgthread-2.0.so.0 libxcb.so.1"


def test_tokenizers_opencvs_libraries_and_the_programs_that_messages_advise(image):
    script = f"""
        jq --version; unzip -v; python -c 'import sentencepiece, tiktoken'
        for name in {OPENCV_LIBRARIES}; do python -c "import ctypes; ctypes.CDLL('$name')"; done"""
    docker("run", "--rm", "--network=none", image, "sh", "-ec", script).ok()


def test_a_script_that_pip_installs_for_another_user_than_root_is_found(image, tmp_path):
    files = {"mine/cli.py": "def main():\n    print('found')\n"}
    wheel = make_wheel(tmp_path, "mine", "1", files=files, scripts={"mine": "mine.cli:main"})
    options = ["--rm", "--network=none", "--user=12345", f"--volume={wheel}:/{wheel.name}:ro"]
    assert docker("run", *options, image, "sh", "-c", f"pip install -q /{wheel.name} && mine").ok().out == "found\n"
