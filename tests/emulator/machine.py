"""An emulated machine: its cards and driver, and the variables that put a process on it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).resolve().parent
_NATIVE = _HERE / "native"
_DRIVER, _NVML, _KERNELS = "libcuda.so.1", "libnvidia-ml.so.1", "kernels.so"


class Card(NamedTuple):
    """From NVIDIA's data sheets. The rates, of dense half-precision products and of memory, drive only the clock."""

    name: str
    capability: int
    mib: int
    multiprocessors: int
    tflops: int
    gb_per_second: int


CARDS = {
    "v100": Card("Tesla V100-SXM2-32GB", 70, 32768, 80, 125, 900),
    "t4": Card("Tesla T4", 75, 15360, 40, 65, 320),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 81920, 108, 312, 2039),
    "3090": Card("NVIDIA GeForce RTX 3090", 86, 24576, 82, 71, 936),
    "4090": Card("NVIDIA GeForce RTX 4090", 89, 24564, 128, 165, 1008),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 81559, 132, 989, 3350),
    "5090": Card("NVIDIA GeForce RTX 5090", 120, 32607, 170, 210, 1792),
}
# The newest CUDA of each driver branch, as cuDriverGetVersion gives it.
_CUDA_OF_DRIVER = {450: 11000, 470: 11040, 525: 12000, 530: 12010, 535: 12020, 545: 12030, 550: 12040, 555: 12050}
_CUDA_OF_DRIVER |= {560: 12060, 570: 12080, 575: 12090, 580: 13000, 590: 13010, 595: 13020}


class CannotEmulate(Exception):
    def __init__(self, cause, fix):
        super().__init__(f"error: {cause}.\nfix:   {fix}.")


@dataclass(frozen=True)
class Machine:
    gpu: str = "3090"
    count: int = 1
    mib: int | None = None
    """Each GPU's memory. Default: the card's."""
    driver: str = "580.65.06"
    utilization: int = 90
    """What NVML reports for a GPU in use."""
    counting: bool = False
    """Skips large floating-point work, and puts a modelled clock behind time.perf_counter and CUDA's events."""
    inductor: bool = False
    """torch.compile uses Inductor and Triton, whose launches can only be counted. Otherwise it stops at AOTAutograd."""

    def variables(self):
        """To add to a process's environment. Its children inherit the machine, and each call makes a new one."""
        card, driver_cuda, libraries = CARDS[self.gpu], self._driver_cuda(), build()
        settings = card._asdict() | {
            "mib": self.mib or card.mib,
            "count": self.count,
            "driver": self.driver,
            "driver_cuda": driver_cuda,
            "utilization": self.utilization,
            "counting": int(self.counting),
            "inductor": int(self.inductor),
            "kernels": libraries / _KERNELS,
            "startup": _HERE / "startup",
            "state": _new_state_folder(),
        }
        return {f"CUDA_EMU_{name.upper()}": str(value) for name, value in settings.items()} | {
            "LD_PRELOAD": _put_first(libraries / _DRIVER, "LD_PRELOAD"),
            "LD_LIBRARY_PATH": _put_first(libraries, "LD_LIBRARY_PATH"),
        }

    def _driver_cuda(self):
        if not re.fullmatch(r"\d{3}(\.\d+)*", self.driver) or int(self.driver[:3]) < min(_CUDA_OF_DRIVER):
            raise CannotEmulate(f"{self.driver} is not a driver version from 450 on", "give one such as 535.104.05")
        return max(cuda for branch, cuda in _CUDA_OF_DRIVER.items() if branch <= int(self.driver[:3]))


def is_emulated():
    """Whether this process is on an emulated machine."""
    return "CUDA_EMU_STATE" in os.environ


def cache_folder():
    return Path(os.environ.get("CUDA_EMU_CACHE") or _temporary_folder())


@cache
def build():
    """Returns the folder of the compiled libraries, which is cached by their sources and the installed torch."""
    torch = importlib.util.find_spec("torch")
    packages = Path(torch.origin).parents[1] if torch else None
    if not packages or not any(packages.glob("nvidia/*/lib/libcudart.so.1[23]")):
        raise CannotEmulate("the emulator needs a CUDA 12 or 13 wheel of torch", "use a Python that has one")
    version = importlib.metadata.version("torch")
    sources = [path.read_bytes() for path in (Path(__file__), *sorted(_NATIVE.glob("*.[ch]*")))]
    digest = hashlib.sha256(b"".join([f"{packages} {version}".encode(), *sources])).hexdigest()
    folder = cache_folder() / digest[:16]
    if not (folder / _NVML).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _NVML).exists():
                _compile(packages, version, folder)
                (folder / _NVML).symlink_to(_DRIVER)
    return folder


def _compile(packages, version, folder):
    if not shutil.which("g++"):
        raise CannotEmulate("the emulator is compiled at its first start, and there is no g++", "apt install g++")
    print("cuda emulator: compiling, once for this torch", file=sys.stderr)
    # Only Triton's wheel has CUDA's crt/ headers.
    headers = ["torch/include", "nvidia/*/include", "triton/backends/nvidia/include"]
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC"]
    compiler += [f"-isystem{path}" for pattern in headers for path in sorted(packages.glob(pattern))]
    # The driver's parts are compiled as one, since their headers take most of the time.
    first, *others = (path for path in sorted(_NATIVE.glob("*.cpp")) if path.name != "kernels.cpp")
    driver = ["-O1", first, *(f"-include{path}" for path in others), f"-Wl,-soname,{_DRIVER}", "-o", folder / _DRIVER]
    has_new_abi = tuple(map(int, version.split(".")[:2])) >= (2, 7)
    kernels = ["-O1", _NATIVE / "kernels.cpp", f"-D_GLIBCXX_USE_CXX11_ABI={has_new_abi:d}", "-o", folder / _KERNELS]
    kernels += [f"-L{packages / 'torch/lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    compiling = [subprocess.Popen([*compiler, *arguments]) for arguments in (driver, kernels)]
    if [process.wait() for process in compiling] != [0, 0]:
        raise CannotEmulate(f"the emulator does not compile with torch {version}", "use g++ 12, and torch 2.4 or later")


def _temporary_folder():
    return Path(tempfile.gettempdir(), f"cuda-emulator-{os.getuid()}")


def _new_state_folder():
    """For the files that a machine's processes share. It is removed after the process that asked for it has ended."""
    machines = _temporary_folder() / "machines"
    machines.mkdir(parents=True, exist_ok=True)
    for old in machines.iterdir():
        if not Path("/proc", old.name.partition("-")[0]).exists():
            shutil.rmtree(old, ignore_errors=True)
    return tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=machines)


def _put_first(path, variable):
    others = [each for each in os.environ.get(variable, "").split(os.pathsep) if each and each != str(path)]
    return os.pathsep.join([str(path), *others])
