"""Sets up environment variables for any user id, a read-only root file system, and a mirror."""

import os
import pwd

from kiln.system.environment.folders import place_folders
from kiln.system.environment.mirror import apply_mirror
from kiln.system.environment.platform_disks import place_model_caches

_HUB = "https://huggingface.co"


def prepare() -> None:
    """Call it before torch is imported. A second call changes nothing."""
    _name_the_user()
    place_model_caches()
    place_folders()
    apply_mirror()
    if os.environ.get("HF_ENDPOINT", _HUB).rstrip("/") not in (_HUB, ""):
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # Xet bypasses a mirror, for hosts that may be blocked
    # CUDA otherwise orders different GPU models by their estimated speed, which NVML cannot reproduce.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def _name_the_user() -> None:
    """torch calls getpass.getuser(), which fails for a user id that has no passwd entry."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        name = os.environ.get("USER") or os.environ.get("LOGNAME") or f"user{os.getuid()}"
        for variable in ("USER", "LOGNAME"):
            os.environ[variable] = os.environ.get(variable) or name
