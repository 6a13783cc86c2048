"""What an earlier check in this container has passed and printed, cached in an environment variable.

A variable needs no writable disk, reaches every child and rank, and is gone when the container restarts.
Only passes are cached: a failure may have been fixed since.
"""

import hashlib
import os
import re
import sys

from kiln.system.checks.finding import Finding
from kiln.system.machine import Machine
from kiln.system.machine.allocator import EXPANDABLE_SEGMENTS

VARIABLE = "KILN_CHECKED"


def exists() -> bool:
    return bool(os.environ.get(VARIABLE))


def has_passed(machine: Machine, index: int) -> bool:
    return _pass_key(machine, index) in _keys()


def record_pass(machine: Machine, index: int) -> None:
    _add(_pass_key(machine, index))


def takes_expandable_segments(machine: Machine, index: int) -> bool:
    return _digest(_pass_key(machine, index), EXPANDABLE_SEGMENTS) in _keys()


def record_expandable_segments(machine: Machine, index: int) -> None:
    _add(_digest(_pass_key(machine, index), EXPANDABLE_SEGMENTS))


def was_printed(finding: Finding) -> bool:
    return _finding_key(finding) in _keys()


def record_printed(finding: Finding) -> None:
    _add(_finding_key(finding))


def _pass_key(machine: Machine, index: int) -> str:
    # sbatch carries variables to other machines, and a shell can switch to another Python or other libraries.
    return _digest(machine.gpus[index].uuid, machine.driver, sys.prefix, os.environ.get("LD_LIBRARY_PATH"))


def _finding_key(finding: Finding) -> str:
    # Free memory changes every second, which must not make a finding new.
    return _digest(os.uname().nodename, finding.check, re.sub(r"[0-9.]+ [MG]B", "", finding.cause))


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _keys() -> list[str]:
    return os.environ.get(VARIABLE, "").split()


def _add(key: str) -> None:
    os.environ[VARIABLE] = " ".join(dict.fromkeys([*_keys(), key]))
