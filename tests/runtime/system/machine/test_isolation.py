import sys

import pytest

from kiln.errors import InputError
from kiln.system.isolation import ChildFailed, call
from tests.runtime.system.checks.support import RUNTIME


def test_the_childs_own_output_does_not_spoil_its_answer(capfd):
    assert call("os:system", "printf noise; printf more >&2", seconds=60) == 0
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        ("builtins:int", "x", "ValueError: invalid literal"),
        ("sys:exit", "last words", "exited with 1: last words"),
        ("signal:raise_signal", 9, "killed by signal 9"),
    ],
)
def test_a_failure_carries_the_childs_message(function, argument, message):
    with pytest.raises(ChildFailed, match=message):
        call(function, argument, seconds=60)


def test_a_users_file_does_not_shadow_a_module(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.setattr("sys.path", [str(RUNTIME), *filter(None, sys.path)])
    monkeypatch.chdir(tmp_path)
    assert call("math:sqrt", 9, seconds=60) == 3


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_refused(environ, text):
    environ["KILN_CHECK_TIMEOUT"] = text
    with pytest.raises(InputError, match="KILN_CHECK_TIMEOUT"):
        call("math:sqrt", 9, seconds=60)
