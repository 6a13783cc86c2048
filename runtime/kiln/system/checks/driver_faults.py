"""Known NVML failures, each with its cause and its fix."""

from collections.abc import Sequence

from kiln.system.checks.finding import Finding
from kiln.system.machine import Fault, FaultKind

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


def explain_fault(fault: Fault, signs: Sequence[str]) -> Finding:
    """`signs` say why a GPU was expected."""
    cause, fix = EXPLANATIONS[fault.kind]
    subject = "the GPU" if fault.card is None else f"GPU {fault.card}"
    sign = signs[0] if signs else "a GPU is expected"
    return Finding("driver", "error", cause.format(sign=sign, subject=subject, detail=fault.detail), fix)
