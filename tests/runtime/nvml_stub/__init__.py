"""A stand-in for the NVIDIA driver's library, loaded by the real pynvml. It has no CUDA: torch still sees no GPU.

subprocess.run(command, env={**os.environ, **stub_environment([Card()], driver="535.104.05")})

In a container, mount `compiled_stub()` and pass its path there as `folder`.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

GB = 2**30


@dataclass(frozen=True)
class Card:
    name: str = "NVIDIA GeForce RTX 3090"
    capability: tuple[int, int] = (8, 6)
    total_bytes: int = 24 * GB
    """0 for a GPU that cannot report its memory."""
    used_bytes: int = 0
    pid: int = 0
    """A process that holds `used_bytes`; 0 for none."""
    error: int = 0
    """NVML's answer when the GPU is opened."""
    mig_slices: int = -1
    """-1 when MIG is off."""
    utilization: int = 0
    """In percent. This and the next two are -1 for a GPU that does not report them."""
    temperature: int = 35
    power_watts: int = 20


def uuid_of(index: int) -> str:
    return f"GPU-{index:x}badc0de-0000-4000-8000-000000000000"


@functools.cache
def compiled_stub() -> Path:
    """The folder that holds libnvidia-ml.so.1. It is compiled once a process, and any user may read it."""
    if not shutil.which("cc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the NVML stub needs a C compiler")
    folder = Path(tempfile.mkdtemp(prefix="nvml-stub-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    for path in (folder, library):
        path.chmod(0o755)
    return folder


def stub_environment(
    gpus: Sequence[Card] = (),
    *,
    driver: str = "580.65.06",
    init_error: int = 0,
    hang: bool = False,
    crash: bool = False,
    log: Path | None = None,
    folder: Path | str | None = None,
) -> dict[str, str]:
    """Variables under which a new process finds this machine. `log` gets the process id of each nvmlInit."""
    return {
        "LD_LIBRARY_PATH": str(folder or compiled_stub()),
        "NVML_STUB_DRIVER": driver,
        "NVML_STUB_INIT_ERROR": str(init_error),
        "NVML_STUB_HANG": "1" if hang else "",
        "NVML_STUB_CRASH": "1" if crash else "",
        "NVML_STUB_LOG": str(log or ""),
        **{f"NVML_STUB_CARD_{index}": _row(index, gpu) for index, gpu in enumerate(gpus)},
        f"NVML_STUB_CARD_{len(gpus)}": "",
    }


def _row(index: int, gpu: Card) -> str:
    memory = (gpu.total_bytes, gpu.total_bytes - gpu.used_bytes, gpu.pid, gpu.used_bytes)
    state = (gpu.error, gpu.mig_slices, gpu.utilization, gpu.temperature, gpu.power_watts * 1000)
    return "|".join(map(str, (gpu.name, uuid_of(index), *gpu.capability, *memory, *state)))
