"""NVIDIA GPUs, by name or as detected here, and the cell that supports a GPU and its driver."""

import json
import re
import subprocess
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from torchkiln.errors import InputError, MachineError
from torchkiln.matrix.model import Cell, Matrix, Platform

# The first match wins, so a name comes before any that is part of it.
_CAPABILITIES = (
    # AutoDL's names for a 3090, a 4080 and a 4090 with more memory.
    (r"v(gpu)? ?48 ?gb? ?350 ?w", "8.6"),
    (r"v(gpu)? ?(32|48) ?gb?", "8.9"),
    (r"(rtx ?)?pro ?[2-6][05]00|(rtx ?)?50[5-9]0", "12.0"),
    (r"gb ?10", "12.1"),
    (r"g?b ?300", "10.3"),
    (r"g?b ?[12]00", "10.0"),
    (r"h ?(100|200|800|20)|gh ?200", "9.0"),
    (r"(rtx ?)?\d{4} ?ada|(rtx ?)?40[5-9]0|l ?(2|4|20|40)", "8.9"),
    (r"a ?(100|800|30)", "8.0"),
    (r"(rtx ?)?a ?([2-6]000|[45]500)|(rtx ?)?30[5-9]0|a ?(2|10|16|40)", "8.6"),
    (r"t ?4|(rtx ?)?20[6-8]0|(gtx ?)?16[356]0|titan ?rtx|quadro ?rtx ?[4-8]000", "7.5"),
    (r"g?v ?100|titan ?v", "7.0"),
    (r"g?p ?100", "6.0"),
    (r"p ?(4|40)|(gtx ?)?10[5-8]0|titan ?xp", "6.1"),
    (r"m ?(40|60)", "5.2"),
    (r"k ?80", "3.7"),
)
# For each compute capability, the driver branch of the first CUDA release to support it.
_FIRST_DRIVER = {
    "7.0": 384,
    "7.5": 410,
    "8.0": 450,
    "8.6": 455,
    "8.9": 520,
    "10.0": 570,
    "10.3": 575,
    "12.0": 570,
    "12.1": 575,
}
_BRANDS = r"nvidia|geforce|tesla"
_NVML_TIMEOUT_SECONDS = 20
_NVML_QUERY = """
import json, pynvml as nvml
try:
    nvml.nvmlInit()
except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
    print("[[], null]")
else:
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    gpus = [(nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle)) for handle in handles]
    print(json.dumps([gpus, nvml.nvmlSystemGetDriverVersion()]))
"""


@dataclass(frozen=True)
class GpuModel:
    name: str
    capability: str

    @classmethod
    def named(cls, typed: str) -> "GpuModel":
        """`3090`, `rtx4090`, `A100-SXM4-40GB`, or a compute capability such as `8.6` or `sm_86`."""
        text = unicodedata.normalize("NFKC", typed).strip().lower()
        if direct := re.fullmatch(r"(\d{1,2})\.(\d)|sm_?(\d{1,2})(\d)a?", text):
            return cls("GPU", ".".join(filter(None, direct.groups())))
        words = " ".join(re.split(rf"[^a-z0-9]+|{_BRANDS}|^\d+x", text))
        for pattern, capability in _CAPABILITIES:
            if re.search(rf"\b({pattern})(?![0-9])", words):
                return cls(typed.strip(), capability)
        raise InputError(
            f"the GPU name {typed!r} is unknown or ambiguous.",
            "give its compute capability, as in --gpu 8.6: `nvidia-smi --query-gpu=compute_cap --format=csv` shows it.",
        )

    @property
    def first_driver(self) -> Version:
        known = [Version(each) for each in _FIRST_DRIVER if Version(each) <= Version(self.capability)]
        return Version(str(_FIRST_DRIVER[str(max(known))] if known else 0))

    def supports(self, architectures: Sequence[str]) -> bool:
        """A binary runs on the same major version, from its own minor up."""
        own = Version(self.capability)
        return any(built.major == own.major and built <= own for built in map(Version, architectures))


def pick_cell(matrix: Matrix, gpus: Sequence[GpuModel], driver: str | None, platform: Platform) -> tuple[Cell, str]:
    """The newest cell that fits, and the reason."""
    if not gpus and not driver:
        return matrix.cell(), "the default cell, since no GPU was detected"
    described = " and ".join(dict.fromkeys(f"the {gpu.name} (compute capability {gpu.capability})" for gpu in gpus))
    cells = [cell for cell in matrix.newest_first() if platform in cell.platforms]
    supporting = [cell for cell in cells if all(gpu.supports(cell.architectures_on(platform)) for gpu in gpus)]
    if not supporting:
        raise MachineError(
            f"no cell supports {described}.", "add a cell that does with `torchkiln add`, or use another GPU."
        )
    first_driver = max((gpu.first_driver for gpu in gpus), default=Version("0"))

    def min_driver(cell: Cell) -> str:
        return max(cell.min_driver, str(first_driver), key=Version)

    fitting = [cell for cell in supporting if not driver or _driver_version(driver) >= Version(min_driver(cell))]
    if not fitting:
        lowest = min(supporting, key=lambda cell: Version(min_driver(cell)))
        if driver and _driver_version(driver) < first_driver:
            cause = f"driver {driver} is too old for {described}, with any cell."
        else:
            cause = f"driver {driver} is too old for every cell" + (f" that supports {described}." if gpus else ".")
        other = (
            "; or add a cell for CUDA 12: torchkiln add 2.10.0"
            if Version(lowest.cuda).major > 12 and first_driver < Version(lowest.min_driver)
            else ""
        )
        raise MachineError(cause, f"upgrade the driver to {min_driver(lowest)} or later, and use {lowest.name}{other}.")
    if not driver:
        reason = f"supports {described}; it needs driver {min_driver(fitting[0])} or later"
    else:
        reason = f"supports {described} and runs on driver {driver}" if gpus else f"runs on driver {driver}"
    return fitting[0], f"the newest cell that {reason}"


def _driver_version(driver: str) -> Version:
    try:
        version = Version(driver.strip().lower().removeprefix("r"))
    except InvalidVersion:
        version = Version("0")
    # Drivers have had three digits for twenty years: a smaller number is the CUDA version printed beside it.
    if version.major < 100:
        raise InputError(
            f"{driver!r} is not a driver version.", 'give "Driver Version" from nvidia-smi, as in 535.104.'
        )
    # A branch alone, such as 525, stands for its current releases.
    return Version(f"{version.major}.999") if len(version.release) == 1 else version


def detect_gpus() -> tuple[list[GpuModel], str | None]:
    """Queries NVML in a child process, because a hung driver cannot be interrupted."""
    fix = "check that `nvidia-smi` works (a reboot often fixes it), or name the cell yourself."
    child = subprocess.Popen([sys.executable, "-P", "-c", _NVML_QUERY], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = child.communicate(timeout=_NVML_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        raise MachineError(f"the NVIDIA driver did not respond in {_NVML_TIMEOUT_SECONDS} s.", fix) from None
    if child.returncode:
        raise MachineError(f"the NVIDIA driver cannot be read: {errors.decode().strip().splitlines()[-1]}", fix)
    gpus, driver = json.loads(output)
    return [GpuModel(name, f"{major}.{minor}") for name, (major, minor) in gpus], driver if gpus else None
