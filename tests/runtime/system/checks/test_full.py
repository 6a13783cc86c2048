"""The ways in which the slow trials fail. tests/runtime/cli/test_check.py has them pass."""

from kiln.system.checks.full import check_collective, check_compile
from tests.runtime.system.checks.support import gpu, machine


def test_what_cannot_be_compiled_for_is_not_an_error():
    assert check_compile(machine(gpus=(gpu("T4", (7, 5)),))).level == "info"
    assert check_compile(machine(has_compiler=False)).level == "warning"


def test_a_failed_rank_gives_its_cause_without_a_traceback(environ):
    environ["GLOO_SOCKET_IFNAME"] = "no-such-link"
    finding = check_collective(machine())
    assert finding.level == "error"
    assert "no-such-link" in finding.cause
    assert "Traceback" not in finding.cause
