"""What the errors of CUDA and torch mean, and what mends them."""

import re

from kiln.system.checks.driver_faults import HUNG_DRIVER, LOST_CARD, RELOAD_DRIVER
from kiln.system.checks.system_cuda import check_system_cuda
from kiln.system.machine import Machine

_NO_COMPAT = (
    "take the compat folder out of LD_LIBRARY_PATH (or remove cuda-compat), and use an image that fits the driver."
)

# The first pattern that matches wins.
KNOWN = (
    (
        r"error 804|forward compatibility was attempted",
        "a forward-compatibility libcuda is loaded, which this card does not support (error 804)",
        _NO_COMPAT,
    ),
    (
        r"error 803|unsupported display driver",
        "the libcuda that was loaded does not match the kernel's driver (error 803)",
        f"take any compat folder out of LD_LIBRARY_PATH. If the driver was just upgraded, {RELOAD_DRIVER}",
    ),
    (
        r"error 802|system not yet initialized",
        "the machine's NVSwitch fabric is not up (error 802)",
        "on the host, start nvidia-fabricmanager, of the same version as the driver.",
    ),
    (
        r"error 35\b|driver version is insufficient|driver on your system is too old",
        "the driver is too old for this torch's CUDA (error 35)",
        "upgrade the driver, or use an image with an older CUDA.",
    ),
    (
        r"error 34\b|stub library",
        "the toolkit's stub of libcuda is loaded in place of the driver's (error 34)",
        "take the stubs folder out of LD_LIBRARY_PATH.",
    ),
    (
        r"no kernel image",
        "this torch has no kernel image for the card's architecture",
        "use an image whose CUDA supports the card; `torchkiln list` shows them.",
    ),
    (
        r"out of memory|ALLOC_FAILED",
        "the card is out of memory before training has begun",
        "end the processes that hold it (`nvidia-smi` on the host), or choose another card with CUDA_VISIBLE_DEVICES.",
    ),
    (
        r"busy or unavailable",
        "the card is in exclusive mode and another process has it",
        "end that process, or choose another card with CUDA_VISIBLE_DEVICES.",
    ),
    (r"fallen off the bus|GPU is lost|uncorrectable ECC", "the card has a hardware fault", LOST_CARD),
    (
        r"unspecified launch failure|CUDA error: unknown error|launch timed out",
        "the card stopped answering, and may have fallen off the bus",
        f"run it again. If `nvidia-smi` no longer shows the card, {LOST_CARD}",
    ),
    (
        r"device-side assert|illegal memory access|illegal instruction|misaligned address",
        "a kernel failed on the card, from a bad index or a bug in it",
        "run it again with --compile off and CUDA_LAUNCH_BLOCKING=1; if --device cpu works, try another card.",
    ),
    (
        r"CUDA driver error: operation not supported",
        "the driver refuses an operation, as vGPU profiles do with expandable segments",
        "unset PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF, and pass --allocator default.",
    ),
    (
        r"CachingAllocator option|Unrecognized key .* allocator|Unknown allocator backend",
        "torch refuses the options of its allocator",
        "correct or unset PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF.",
    ),
    (r"driver/library version mismatch", "the driver's library and kernel module differ", RELOAD_DRIVER),
    (
        r"found no NVIDIA driver|libcuda\.so.*cannot open",
        "NVML works, but the driver's libcuda.so.1 cannot be loaded",
        "start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
    ),
    (
        r"CUDA unknown error|no CUDA GPUs are available|no CUDA-capable device|invalid device ordinal",
        "NVML sees the card, but CUDA cannot open it",
        "check CUDA_VISIBLE_DEVICES and that /dev/nvidia-uvm exists (`modprobe nvidia_uvm` on the host), "
        "then start the container again.",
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
    return gist(message), "start the container again; if it fails again, try another machine."


def gist(message: str) -> str:
    """One line of an error: the first, or the last where a worker's traceback was passed on."""
    lines = message.strip().splitlines() or [""]
    return lines[-1 if "Traceback" in message else 0].strip().rstrip(".")[:300]
