import re
import signal
import sys

import pytest

from tests.runtime.nvml_stub import Card, stub_environment
from tests.runtime.system.checks.support import needs_no_gpu, run_python

ENTRY = ("-m", "kiln.entry")


@needs_no_gpu
def test_with_no_gpu_it_prints_one_line_and_execs_the_command():
    result = run_python(*ENTRY, "sh", "-c", 'printf "[%s]" "$@"; exit 7', "sh", "two words", "--help")
    assert (result.returncode, result.stdout) == (7, "[two words][--help]")
    assert result.stderr == "info: no GPU found; using the CPU.\n"


@needs_no_gpu
def test_with_no_gpu_no_process_imports_anything_heavy(tmp_path):
    for name in ("torch", "typer", "rich", "numpy"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'a').write({name!r})")
    # `-m` puts the working folder first on the search path, which the probe's child is given too.
    assert run_python(*ENTRY, "true", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "imported").exists()


@needs_no_gpu
def test_train_below_a_shell_does_not_print_it_again():
    script = "from kiln.system.checks import require_usable_machine as r; r(device='auto', out=None); print('trained')"
    result = run_python(*ENTRY, "sh", "-c", '"$0" -c "$1"', sys.executable, script)
    assert (result.stdout, len(result.stderr.splitlines())) == ("trained\n", 1)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"NVML_STUB_INIT_ERROR": "18"}, "mismatch"),
        ({"NVML_STUB_HANG": "1", "KILN_CHECK_TIMEOUT": "0.5"}, "hangs"),
        ({"KILN_CHECK_TIMEOUT": "soon"}, "not a number"),
    ],
)
def test_trouble_only_warns(variables, words):
    result = run_python(*ENTRY, "echo", "ran", **stub_environment([Card()]) | variables)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert re.fullmatch(f"warning: .*{words}.*\nfix: .*\n", result.stderr)


@pytest.mark.parametrize(
    ("command", "skip", "probed"),
    [
        ("train", "", False),
        ("kiln train", "", False),
        ("kiln check", "", False),
        ("kiln data", "", True),
        ("kiln data", "1", False),
    ],
)
def test_who_is_checked_for(tmp_path, command, skip, probed):
    program, *arguments = command.split()
    (tmp_path / program).write_text("#!/bin/sh\necho $CUDA_DEVICE_ORDER\n")
    (tmp_path / program).chmod(0o755)
    variables = stub_environment(log=tmp_path / "log")
    result = run_python(*ENTRY, program, *arguments, **variables, PATH=str(tmp_path), KILN_SKIP_CHECK=skip)
    assert (result.stdout, (tmp_path / "log").exists()) == ("PCI_BUS_ID\n", probed)


@pytest.mark.parametrize(
    ("command", "status"),
    [([], 127), ([""], 127), (["trian"], 127), (["./absent"], 127), (["./data"], 126), (["/"], 126)],
)
def test_a_command_that_cannot_run_is_one_message(tmp_path, command, status):
    (tmp_path / "data").touch()
    result = run_python(*ENTRY, *command, cwd=tmp_path, KILN_SKIP_CHECK="1")
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch("error: .*\nfix: .*\n", result.stderr)


def test_the_command_does_not_inherit_pythons_ignored_signals():
    result = run_python(*ENTRY, "sh", "-c", "kill -PIPE $$", KILN_SKIP_CHECK="1")
    assert result.returncode == -signal.SIGPIPE
