"""Known CUDA and torch errors, each with its cause and its fix."""

import re

from kiln.system.checks.driver_faults import HUNG_DRIVER, LOST_GPU, RELOAD_DRIVER
from kiln.system.checks.system_cuda import check_system_cuda
from kiln.system.machine import Machine

_NO_COMPAT = (
    "remove the compat folder from LD_LIBRARY_PATH (or uninstall cuda-compat), and use an image that suits the driver."
)

# The first pattern that matches wins.
KNOWN = (
    (
        r"error 804|forward compatibility was attempted",
        "a forward-compatibility libcuda is loaded, which this GPU does not support (error 804)",
        _NO_COMPAT,
    ),
    (
        r"error 803|unsupported display driver",
        "the libcuda that was loaded does not match the kernel's driver (error 803)",
        f"remove any compat folder from LD_LIBRARY_PATH. If the driver was just upgraded, {RELOAD_DRIVER}",
    ),
    (
        r"error 802|system not yet initialized",
        "the machine's NVSwitch fabric is not up (error 802)",
        "on the host, start nvidia-fabricmanager in the same version as the driver.",
    ),
    (
        r"error 35\b|driver version is insufficient|driver on your system is too old",
        "the driver is too old for this torch's CUDA (error 35)",
        "upgrade the driver, or use an image with an older CUDA.",
    ),
    (
        r"error 34\b|stub library",
        "the CUDA toolkit's stub libcuda is loaded instead of the driver's (error 34)",
        "remove the stubs folder from LD_LIBRARY_PATH.",
    ),
    (
        r"no kernel image",
        "this torch has no kernel image for the GPU's architecture",
        "use an image whose CUDA supports this GPU; `torchkiln list` shows the images.",
    ),
    (
        r"out of memory|ALLOC_FAILED",
        "the GPU is out of memory before training has started",
        "stop the processes that use it (`nvidia-smi` on the host), or select another GPU with CUDA_VISIBLE_DEVICES.",
    ),
    (
        r"busy or unavailable",
        "the GPU is in exclusive mode, and another process is using it",
        "stop that process, or select another GPU with CUDA_VISIBLE_DEVICES.",
    ),
    (r"fallen off the bus|GPU is lost|uncorrectable ECC", "the GPU has a hardware fault", LOST_GPU),
    (
        r"unspecified launch failure|CUDA error: unknown error|launch timed out",
        "the GPU stopped responding, and may have fallen off the bus",
        f"run it again. If `nvidia-smi` no longer shows the GPU, {LOST_GPU}",
    ),
    (
        r"device-side assert|illegal memory access|illegal instruction|misaligned address",
        "a CUDA kernel failed, from an out-of-range index or a bug in the kernel",
        "run it again with --compile off and CUDA_LAUNCH_BLOCKING=1; if --device cpu works, try another GPU.",
    ),
    (
        r"CUDA driver error: operation not supported",
        "the driver does not support an operation; vGPU profiles lack expandable segments",
        "unset PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF, and pass --allocator default.",
    ),
    (
        r"CachingAllocator option|Unrecognized key .* allocator|Unknown allocator backend",
        "torch rejects the CUDA allocator options",
        "correct or unset PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF.",
    ),
    (
        r"driver/library version mismatch",
        "the driver's library and kernel module have different versions",
        RELOAD_DRIVER,
    ),
    (
        r"found no NVIDIA driver|libcuda\.so.*cannot open",
        "NVML works, but the driver's libcuda.so.1 cannot be loaded",
        "start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
    ),
    (
        r"CUDA unknown error|no CUDA GPUs are available|no CUDA-capable device|invalid device ordinal",
        "NVML sees the GPU, but CUDA cannot open it",
        "check CUDA_VISIBLE_DEVICES and that /dev/nvidia-uvm exists (`modprobe nvidia_uvm` on the host), "
        "then restart the container.",
    ),
    (
        r"not compiled with CUDA|No module named 'torch'",
        "this Python has no torch with CUDA",
        "install a CUDA build of torch, or use a torchkiln image.",
    ),
    (r"no answer in \S+ s", "torch or the driver hangs", HUNG_DRIVER),
    (
        r"killed by signal 9\b",
        "torch was killed, most likely for lack of memory",
        "raise the container's memory limit.",
    ),
)


def explain_cuda_failure(message: str, machine: Machine) -> tuple[str, str]:
    """The cause, as a clause, and the fix."""
    for pattern, cause, fix in KNOWN:
        if re.search(pattern, message, re.IGNORECASE):
            return cause, fix
    if machine.system_cuda_dirs:
        # It breaks in many ways: an undefined symbol, a cuDNN version, a cuBLAS status, a crash.
        return f"{gist(message)}, with a system CUDA on LD_LIBRARY_PATH", check_system_cuda(machine).fix
    return gist(message), "restart the container; if it still fails, try another machine."


def gist(message: str) -> str:
    """One line of an error: the first, or the last if it holds a worker's traceback."""
    lines = message.strip().splitlines() or [""]
    return lines[-1 if "Traceback" in message else 0].strip().rstrip(".")[:300]
