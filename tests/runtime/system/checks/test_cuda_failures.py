"""The messages are written as torch and CUDA word them; no GPU produced them here."""

import pytest

from kiln.system.checks.failures import explain_cuda_failure
from tests.runtime.system.checks.support import machine

START = "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before? "
SYMBOL = "ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4\nmore"


@pytest.mark.parametrize(
    ("message", "cause", "fix"),
    [
        (START + "Error 804: forward compatibility was attempted on non supported HW", "804", "compat"),
        (START + "Error 803: system has unsupported display driver / cuda driver combination", "803", "reboot"),
        (START + "Error 802: system not yet initialized", "802", "fabricmanager"),
        (START + "Error 34: CUDA driver is a stub library", "stub", "stubs folder"),
        (START + "Error 2: out of memory", "out of memory", "stop the processes"),
        ("CUDA error: CUDA driver version is insufficient for CUDA runtime version", "35", "upgrade the driver"),
        ("The NVIDIA driver on your system is too old (found version 12020).", "35", "upgrade the driver"),
        ("CUDA error: no kernel image is available for execution on the device", "architecture", "image"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "out of memory", "another GPU"),
        ("CUDA error: all CUDA-capable devices are busy or unavailable", "exclusive", "stop that process"),
        ("CUDA error: uncorrectable ECC error encountered", "hardware fault", "another machine"),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", "cannot open", "nvidia_uvm"),
        ("AssertionError: Torch not compiled with CUDA enabled", "no torch with CUDA", "install"),
        ("no answer in 135 s", "hangs", "KILN_CHECK_TIMEOUT"),
        ("the process was killed by signal 9 (Killed)", "lack of memory", "memory limit"),
        (SYMBOL, "undefined symbol", "another machine"),
    ],
)
def test_cause_and_fix(message, cause, fix):
    explained_cause, explained_fix = explain_cuda_failure(message, machine())
    assert cause in explained_cause
    assert "\n" not in explained_cause
    assert fix in explained_fix


def test_a_system_cuda_is_blamed_only_for_what_has_no_other_cause():
    polluted = machine(system_cuda_dirs=("/usr/local/cuda/lib64",))
    assert "remove /usr/local/cuda/lib64 from" in explain_cuda_failure(SYMBOL, polluted)[1]
    assert "fabricmanager" in explain_cuda_failure(START + "Error 802", polluted)[1]
