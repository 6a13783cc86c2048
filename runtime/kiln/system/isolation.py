"""Calls a function in a child process, so that a driver that hangs or crashes takes only the child with it."""

import contextlib
import importlib
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from kiln.console import importing
from kiln.errors import InputError

TIMEOUT_VARIABLE = "KILN_CHECK_TIMEOUT"
_ANSWER = "kiln-answer:"
# The parent's own search path: `-m` would let a user's ./random.py or ./torch.py stand in for the real one.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from kiln.system.isolation import answer; answer()"


class ChildFailed(Exception):
    """The call raised, or its process died. The message is the child's own."""


class ChildHung(ChildFailed):
    """The call timed out."""


def call(function: str, *arguments: Any, seconds: float, variables: Mapping[str, str] | None = None) -> Any:
    """Runs `module:name` with JSON arguments and returns its JSON result. KILN_CHECK_TIMEOUT replaces `seconds`."""
    seconds = _time_limit(seconds)
    child = _spawn(function, arguments, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, variables=variables)
    try:
        output, _ = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ChildHung(f"no answer in {seconds:g} s") from None
    finally:
        if child.returncode is None:
            _abandon(child)
    return _result(output, child.returncode)


def start(function: str, *arguments: Any, is_shown: bool = False) -> "subprocess.Popen[str]":
    """Starts a helper process with pipes. Its standard input closes when this process exits, however it does."""
    child = _spawn(function, arguments, stdin=subprocess.PIPE, stderr=None if is_shown else subprocess.DEVNULL)
    assert child.stdin
    os.register_at_fork(after_in_child=child.stdin.close)  # or a data loader worker would keep it open
    return child


def _spawn(
    function: str,
    arguments: tuple[Any, ...],
    *,
    stdin: int,
    stderr: int | None,
    variables: Mapping[str, str] | None = None,
) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, function, json.dumps(arguments), *sys.path],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, **(variables or {})},
        errors="replace",
        start_new_session=True,
    )


def answer() -> None:
    """The child's side of `call`."""
    module, _, name = sys.argv[1].partition(":")
    try:
        with importing():
            function = getattr(importlib.import_module(module), name)
        reply = {"result": function(*json.loads(sys.argv[2]))}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(f"\n{_ANSWER}{json.dumps(reply)}", flush=True)


def _result(output: str, status: int) -> Any:
    for line in output.splitlines():
        if line.startswith(_ANSWER):
            reply, _ = json.JSONDecoder().raw_decode(line.removeprefix(_ANSWER))
            if "error" in reply:
                raise ChildFailed(reply["error"])
            return reply["result"]
    ending = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    raise ChildFailed(": ".join([f"the process {ending}", *output.strip().splitlines()[-1:]]))


def _abandon(child: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    # A process stuck inside the kernel's driver outlives SIGKILL, so this wait has a limit too.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.communicate(timeout=1)


def _time_limit(default: float) -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), 24 * 3600)
    raise InputError(
        f"{TIMEOUT_VARIABLE} is {text!r}, not a number of seconds.", "set it to a positive number, such as 60."
    )
