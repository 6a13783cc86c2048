"""The start check in the real default image. NVML is the compiled stub: no GPU is needed."""

import json

import pytest

from tests.runtime.nvml_stub import Card, compiled_stub, stub_environment
from tests.support.commands import docker

pytestmark = pytest.mark.ci


def run(image, *command, options=()):
    return docker("run", "--rm", "--network=none", *options, image, *command)


def with_driver(version):
    variables = stub_environment([Card()], driver=version, folder="/stub")
    return [f"--volume={compiled_stub()}:/stub:ro", *(f"--env={name}={value}" for name, value in variables.items())]


def test_with_no_gpu_one_line_says_so_and_torch_stays_unimported(image):
    result = run(image, "echo", "hello", options=["--env=PYTHONPROFILEIMPORTTIME=1"]).ok()
    messages = [line for line in result.err.splitlines() if not line.startswith("import time:")]
    imported = {line.split("|")[-1].strip() for line in result.err.splitlines()}
    assert (result.out, len(messages), "GPU" in messages[0]) == ("hello\n", 1, True)
    assert "kiln.entry" in imported
    assert "torch" not in imported


def test_an_old_driver_stops_train_and_names_an_image_that_works(image):
    run(image, "train", options=with_driver("535.104.05")).refused(3, "580", "535.104", "-cuda12.")


def test_for_a_shell_it_only_warns_and_a_variable_silences_it(image):
    result = run(image, "sh", "-c", "exit 5", options=with_driver("535.104.05"))
    assert (result.status, "535.104" in result.err) == (5, True)
    assert run(image, "true", options=[*with_driver("535.104.05"), "--env=KILN_SKIP_CHECK=1"]).ok().err == ""


@pytest.mark.release
def test_a_gpu_that_nvml_shows_and_cuda_cannot_use_is_never_a_run_on_the_cpu(image):
    run(image, "train", options=with_driver("580.65.06")).refused(3)


@pytest.mark.release
def test_the_full_check_compiles_as_any_user(image):
    report = json.loads(run(image, "kiln", "check", "--full", "--json", options=["--user=12345"]).ok().out)
    assert report["ok"]
    assert [finding["level"] for finding in report["findings"] if finding["check"] == "compile"] == ["ok"]
