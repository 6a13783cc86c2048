"""Sets up environment variables for any user id, a read-only root file system, a mirror, and no unlocked code."""

import logging
import os
import pwd

from kiln.system.environment.folders import place_folders
from kiln.system.environment.mirror import apply_mirror
from kiln.system.environment.platform_disks import place_model_caches

_HUB = "https://huggingface.co"
_IGNORING_THE_SWITCH = ("quantization-bitsandbytes", "rwkv", "yoso", "mra", "cv-utils")
NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "0",
    # These are loaded whatever that switch says. With a folder that does not exist, each falls back to its own code.
    "LOCAL_KERNELS": ":".join(f"kernels-community/{name}=/hub-kernels-are-off" for name in _IGNORING_THE_SWITCH),
}
"""Transformers and bitsandbytes would download native code that no lock covers. The images set these too."""


def prepare() -> None:
    """Call it before torch is imported. A second call changes nothing."""
    _name_the_user()
    place_model_caches()
    place_folders()
    apply_mirror()
    turn_hub_kernels_off()
    if os.environ.get("HF_ENDPOINT", _HUB).rstrip("/") not in (_HUB, ""):
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # Xet bypasses a mirror, for hosts that may be blocked
    # CUDA otherwise orders different GPU models by their estimated speed, which NVML cannot reproduce.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def wants_hub_kernels() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def turn_hub_kernels_off() -> None:
    if not wants_hub_kernels():
        for name, value in NO_HUB_KERNELS.items():
            os.environ.setdefault(name, value)
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing them
    elif os.environ.get("LOCAL_KERNELS") == NO_HUB_KERNELS["LOCAL_KERNELS"]:
        del os.environ["LOCAL_KERNELS"]


def _name_the_user() -> None:
    """torch calls getpass.getuser(), which fails for a user id that has no passwd entry."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        name = os.environ.get("USER") or os.environ.get("LOGNAME") or f"user{os.getuid()}"
        for variable in ("USER", "LOGNAME"):
            os.environ[variable] = os.environ.get(variable) or name
