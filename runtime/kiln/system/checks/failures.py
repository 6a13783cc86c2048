"""Known faults of NVML, CUDA, NCCL and shared memory, each with its cause and its fix."""

import re
from collections.abc import Mapping, Sequence

from kiln.errors import Finding, size
from kiln.system.environment import parse_version
from kiln.system.machine import Fault, FaultKind, Machine

_SHARED_MEMORY = "shared-memory"
ENOUGH_BYTES = 512 * 2**20
MORE_SHARED_MEMORY = "start the container with `--shm-size 8g`; on Kubernetes, mount a Memory emptyDir at /dev/shm."

GIVE_A_GPU = (
    "start the container with `--gpus all` (Docker, with NVIDIA's container toolkit), `--nv` (Apptainer) "
    "or NVIDIA_VISIBLE_DEVICES=all (Enroot and Pyxis), or ask the platform for a GPU."
)
RELOAD_DRIVER = "reboot the host, or reload its nvidia kernel modules, and restart the container."
LOST_GPU = "reboot the host or rent another machine; `dmesg | grep Xid` on the host gives the reason."
HUNG_DRIVER = "reboot the host or rent another machine. If it is only slow, raise KILN_CHECK_TIMEOUT (seconds)."

EXPLANATIONS = {
    FaultKind.NO_LIBRARY: ("{sign}, but the driver's library libnvidia-ml.so.1 cannot be loaded.", GIVE_A_GPU),
    FaultKind.NO_BINDING: ("{sign}, but this Python has no pynvml to query the driver.", "install nvidia-ml-py."),
    FaultKind.NOT_LOADED: (
        "NVIDIA's library is installed, but its kernel module is not loaded.",
        "load it on the host (`modprobe nvidia`); after a kernel update, reinstall the driver.",
    ),
    FaultKind.MISMATCH: (
        "driver/library version mismatch: the driver was upgraded, and the old kernel module is still loaded.",
        RELOAD_DRIVER,
    ),
    FaultKind.NO_PERMISSION: (
        "this user has no permission to open /dev/nvidia*.",
        "add the group that owns those files, such as with `docker run --group-add video`.",
    ),
    FaultKind.LOST: ("{subject} has fallen off the bus or needs a reset ({detail}).", LOST_GPU),
    FaultKind.NO_MIG_SLICE: (
        "{subject} is in MIG mode, and has no MIG instance that this process may use.",
        "ask the platform for a MIG instance, or to turn MIG off on that GPU.",
    ),
    FaultKind.HUNG: ("the NVIDIA driver hangs: {detail}.", HUNG_DRIVER),
    FaultKind.OTHER: (
        "the NVIDIA driver cannot query {subject}: {detail}.",
        "restart the container, which may have lost its devices. If `nvidia-smi` fails on the host too, reboot it.",
    ),
}

_SYSTEM_CUDA = "system-cuda"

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

_FIRST_DRIVER_TO_SHARE_HOST_MEMORY = (580,)
"""Older ones fail NCCL's cuMem host buffers on GPUs with no P2P: https://github.com/NVIDIA/nccl/issues/1838"""
_FIRST_DRIVER_TO_DENY_P2P = (550, 40, 7)
"""Older ones claim P2P for the GeForce RTX 40 series, which has none, and NCCL hangs."""

# The first pattern that matches wins.
_FIXES = (
    (
        r"Duplicate GPU",
        "give each rank its own GPU: start one `train` per node, or one per GPU with its own CUDA_VISIBLE_DEVICES.",
    ),
    (r"/dev/shm|shared memory segment", MORE_SHARED_MEMORY),
    (r"peer access is not supported", "set NCCL_CUMEM_HOST_ENABLE=0, and failing that NCCL_P2P_DISABLE=1."),
    (
        r"socket|interface|Bootstrap",
        "set NCCL_SOCKET_IFNAME to the interface that connects the nodes, and open their firewalls to each other.",
    ),
    (r"ibv_|NET/IB", "start the container with `--ulimit memlock=-1` and /dev/infiniband, or set NCCL_IB_DISABLE=1."),
)
_ANY_FIX = "set NCCL_DEBUG=INFO to see the link that fails. Try NCCL_P2P_DISABLE=1, or a larger --shm-size."


def check_shared_memory(machine: Machine) -> Finding:
    free = f"shared memory (/dev/shm) has {size(machine.shm_bytes)} free"
    if machine.shm_bytes >= ENOUGH_BYTES:
        return Finding(_SHARED_MEMORY, "ok", f"{free}.")
    cause = f"{free}: `train` can load data with that, but your own DataLoader workers or NCCL may crash."
    return Finding(_SHARED_MEMORY, "warning", cause, MORE_SHARED_MEMORY)


def explain_fault(fault: Fault, signs: Sequence[str]) -> Finding:
    """`signs` say why a GPU was expected."""
    cause, fix = EXPLANATIONS[fault.kind]
    subject = "the GPU" if fault.card is None else f"GPU {fault.card}"
    sign = signs[0] if signs else "a GPU is expected"
    return Finding("driver", "error", cause.format(sign=sign, subject=subject, detail=fault.detail), fix)


def check_system_cuda(machine: Machine) -> Finding:
    if not machine.system_cuda_dirs:
        return Finding(_SYSTEM_CUDA, "ok", "no other CUDA is on LD_LIBRARY_PATH.")
    folders = ", ".join(machine.system_cuda_dirs)
    cause = f"LD_LIBRARY_PATH puts the CUDA libraries in {folders} ahead of torch's own."
    return Finding(_SYSTEM_CUDA, "warning", cause, f"remove {folders} from LD_LIBRARY_PATH: torch ships its own CUDA.")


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


def nccl_variables(machine: Machine, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for this driver and these GPUs. The user's own choices stay."""
    try:
        driver = parse_version(machine.driver or "")
    except ValueError:
        return {}
    wanted = {"NCCL_CUMEM_HOST_ENABLE": "0"} if driver < _FIRST_DRIVER_TO_SHARE_HOST_MEMORY else {}
    has_rtx_40 = any(re.search(r"RTX 40[5-9]0", gpu.name) for gpu in machine.gpus)
    if has_rtx_40 and driver < _FIRST_DRIVER_TO_DENY_P2P and "NCCL_P2P_LEVEL" not in environ:
        wanted["NCCL_P2P_DISABLE"] = "1"
    return {name: value for name, value in wanted.items() if name not in environ}


def explain_nccl_failure(message: str) -> tuple[str, str]:
    """The cause, as a clause, and the fix. torch puts NCCL's own account last, after "Last error:"."""
    kind, last = re.search(r"\bnccl[A-Z]\w+(?=: )", message), gist(message.partition("Last error:")[2])
    cause = ": ".join(filter(None, [kind[0], last])) if kind else gist(message)
    return cause, next((fix for pattern, fix in _FIXES if re.search(pattern, cause, re.IGNORECASE)), _ANY_FIX)
