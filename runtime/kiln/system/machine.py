"""Reads the CPU quota, memory, shared memory and GPUs into one record, of which checks and the plan are functions.

A parent's limit binds its children (Slurm and Kubernetes set it there), so every level is read.
"""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from kiln.system import isolation

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
EXPANDABLE_SEGMENTS = "expandable_segments:True"

ROOT = Path("/")

SHM = Path("/dev/shm")
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}

TOOLKIT_LIBRARIES = ("libcudart.so", "libcublas.so", "libcudnn.so", "libnvJitLink.so", "libcusparse.so")

# Without persistence mode, the driver wakes every GPU before it answers.
NVML_SECONDS = 20
TORCH_SECONDS = 120

__all__ = ["Fault", "FaultKind", "Gpu", "GpuProcess", "Machine", "probe"]


@dataclass(frozen=True, kw_only=True)
class GpuProcess:
    pid: int
    used_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    uuid: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    processes: tuple[GpuProcess, ...] = ()
    mig_parent: str | None = None
    """For a MIG instance, the UUID of its parent GPU."""


class FaultKind(Enum):
    NO_LIBRARY = "no library"
    NO_BINDING = "no binding"
    NOT_LOADED = "not loaded"
    MISMATCH = "mismatch"
    NO_PERMISSION = "no permission"
    LOST = "lost"
    NO_MIG_SLICE = "no MIG slice"
    HUNG = "hung"
    OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Why NVML could not describe the driver, or one GPU."""

    kind: FaultKind
    detail: str = ""
    card: int | None = None
    """The GPU's index in nvidia-smi; None if the whole driver has failed."""
    place: int | None = None
    """The GPU's N in cuda:N, where CUDA_VISIBLE_DEVICES may have made that differ from `card`."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    cpus: float
    """CPUs that this process may use: the lower of its affinity and its cgroup's quota."""
    memory_bytes: int
    """The lower of the host's memory and the cgroup's limit."""
    shm_bytes: int
    """Free space in /dev/shm."""
    omp_threads: int | None = None
    """The number of threads that OMP_NUM_THREADS asks for."""
    cpu_name: str = ""
    cpu_has_bf16: bool = False
    has_compiler: bool = True
    """A C++ compiler and Python's headers, which torch.compile needs."""
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    """The GPUs that CUDA will show, in CUDA's order."""
    faults: tuple[Fault, ...] = ()
    """Of the driver, or of GPUs that CUDA would otherwise show."""
    gpu_count: int = 0
    """The number of GPUs and MIG instances, before CUDA_VISIBLE_DEVICES selects among them."""
    cuda_visible_devices: str | None = None
    gpu_signs: tuple[str, ...] = ()
    """Device files and variables which say that this process was meant to have a GPU."""
    host_has_driver: bool = False
    """The host has NVIDIA's kernel driver, whether or not this container was given a GPU."""
    system_cuda_dirs: tuple[str, ...] = ()
    """Folders on LD_LIBRARY_PATH whose CUDA libraries would be loaded in place of the wheels'."""
    has_compat_driver: bool = False
    """A forward-compatibility libcuda is on LD_LIBRARY_PATH, so the driver's version is not the limit."""
    sees_one_gpu: bool = False
    """CUDA is shown only the GPU that --device names, which is therefore cuda:0."""
    ranks: int = 1
    """The job's world size."""
    device_index: int = 0
    """The index in `gpus` of this rank's GPU."""
    expandable_segments_failure: str | None = None
    """What an allocation with expandable segments raised on the GPU to train on."""

    def index_of(self, device: str) -> int:
        """The index in `gpus` of the GPU that --device names."""
        return 0 if self.sees_one_gpu else int(device.partition(":")[2] or self.device_index)


def cpu_limits(root: Path = ROOT) -> list[float]:
    limits = []
    for group in _groups("cpu", root):
        v2 = _words(group / "cpu.max")
        quota = v2 or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        # No limit is written "max" in v2 and "-1" in v1.
        if len(quota) == 2 and all(word.isdigit() and int(word) > 0 for word in quota):
            limits.append(int(quota[0]) / int(quota[1]))
    return limits


def memory_limits(root: Path = ROOT) -> list[int]:
    return [
        int(word)
        for group in _groups("memory", root)
        for word in _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        if word.isdigit()
    ]


def cpu_seconds(root: Path = ROOT) -> float | None:
    """What this process's own group has used."""
    for group in _groups("cpuacct", root):
        if (microseconds := _table(group / "cpu.stat").get("usage_usec")) is not None:
            return microseconds / 1e6
        if nanoseconds := _words(group / "cpuacct.usage"):
            return int(nanoseconds[0]) / 1e9
    return None


def memory_used(root: Path = ROOT) -> int | None:
    """Memory that the kernel cannot reclaim: it excludes the page cache, and includes shared memory."""
    for group in _groups("memory", root):
        stat = _table(group / "memory.stat")
        for own, shared in (("anon", "shmem"), ("total_rss", "total_shmem")):
            if own in stat:
                return stat[own] + stat.get(shared, 0)
    return None


def _table(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors.

    A container often has its own group mounted as the top, while /proc still gives the host's path.
    The deeper folders are then absent, and the top holds the limit.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(path.lstrip("/"))
        yield from (top / level for level in (group, *group.parents) if ".." not in level.parts)


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cpu_model(cpuinfo: Path = Path("/proc/cpuinfo")) -> tuple[str, bool]:
    """The processor's name, and whether it has bf16 instructions."""
    fields: dict[str, str] = {}
    try:
        with cpuinfo.open() as lines:
            # The first processor is enough, and reading all of a large host's is slow.
            for line in iter(lambda: lines.readline().strip(), ""):
                key, _, value = line.partition(":")
                fields[key.strip()] = value.strip()
    except OSError:
        pass
    flags = fields.get("flags", fields.get("Features", "")).split()
    return fields.get("model name", os.uname().machine), not BF16_FLAGS.isdisjoint(flags)


def omp_threads() -> int | None:
    """OMP_NUM_THREADS may list a number for each level of nesting. OpenMP ignores an invalid one, such as 0."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_shm_bytes() -> int:
    return shutil.disk_usage(SHM).free if os.access(SHM, os.W_OK) else 0


def has_compiler() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return shutil.which(os.environ.get("CXX", "g++")) is not None and os.access(headers, os.R_OK)


def gpu_device_files() -> list[str]:
    # /dev/nvidiactl alone does not mean a GPU: NVIDIA_VISIBLE_DEVICES=none mounts it too.
    return sorted(str(path) for path in Path("/dev").glob("nvidia[0-9]*"))


def has_nvidia_driver() -> bool:
    return os.access("/proc/driver/nvidia/version", os.F_OK)


def boot_id() -> str:
    """The same in all containers of a machine, until it reboots. Empty where it is hidden."""
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip()


def system_cuda_dirs(search_path: str) -> tuple[str, ...]:
    return tuple(
        str(folder)
        for folder in _folders(search_path)
        if {"site-packages", "dist-packages"}.isdisjoint(folder.parts) and _holds(folder, TOOLKIT_LIBRARIES)
    )


def without_system_cuda(search_path: str) -> str:
    """A folder that also has the driver's library stays."""
    unwanted = {folder for folder in map(Path, system_cuda_dirs(search_path)) if not _holds(folder, ("libcuda.so.",))}
    return os.pathsep.join(entry for entry in search_path.split(os.pathsep) if Path(entry) not in unwanted)


def has_compat_driver(search_path: str) -> bool:
    return any("compat" in folder.parts and _holds(folder, ("libcuda.so",)) for folder in _folders(search_path))


def _folders(search_path: str) -> list[Path]:
    return list(dict.fromkeys(Path(entry) for entry in search_path.split(os.pathsep) if entry))


def _holds(folder: Path, libraries: tuple[str, ...]) -> bool:
    try:
        return any(path.name.startswith(libraries) for path in folder.iterdir())
    except OSError:
        return False


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: str | None = None
    cards: tuple[Gpu | Fault, ...] = ()
    """In PCI bus order. A broken GPU keeps its index."""
    fault: Fault | None = None


def read_driver() -> Driver:
    try:
        reply = isolation.call("kiln.system.nvml:describe", seconds=NVML_SECONDS)
    except isolation.ChildHung as error:
        return Driver(fault=Fault(kind=FaultKind.HUNG, detail=str(error)))
    except isolation.ChildFailed as error:
        kind = FaultKind.NO_BINDING if "No module named 'pynvml'" in str(error) else FaultKind.OTHER
        return Driver(fault=Fault(kind=kind, detail=str(error)))
    if "fault" in reply:
        return Driver(fault=_fault(reply))
    gpus = tuple(_fault(entry) if "fault" in entry else _gpu(entry) for entry in reply["cards"])
    return Driver(version=reply["version"], cards=gpus)


def read_gpus_through_torch() -> tuple[Gpu, ...]:
    """Only the visible GPUs, in CUDA's order. Raises ChildFailed if CUDA cannot start."""
    return tuple(map(_gpu, isolation.call("kiln.system.machine:describe_gpus", seconds=TORCH_SECONDS)))


def describe_gpus() -> list[dict[str, Any]]:
    """Runs in a child process."""
    import torch

    torch.cuda.init()  # raises with CUDA's reason, where device_count() would only say 0
    selection, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        try:
            free, _ = torch.cuda.mem_get_info(index)
        except RuntimeError:  # a GPU that is full or taken must not hide the others
            free = 0
        gpus.append(
            {
                "name": properties.name,
                # Older torch gives no UUID. This selects the GPU in CUDA_VISIBLE_DEVICES just as well.
                "uuid": selection.split(",")[index].strip() if selection else str(index),
                "capability": (properties.major, properties.minor),
                "total_bytes": properties.total_memory,
                "free_bytes": free,
                "processes": [],
            }
        )
    return gpus


def _fault(reply: dict[str, Any]) -> Fault:
    return Fault(kind=FaultKind(reply["fault"]), detail=reply.get("detail", ""), card=reply.get("card"))


def _gpu(reply: dict[str, Any]) -> Gpu:
    processes = tuple(GpuProcess(pid=pid, used_bytes=used) for pid, used in reply["processes"])
    return Gpu(**{**reply, "capability": tuple(reply["capability"]), "processes": processes})


Device = Gpu | Fault


def hides_all_gpus(selection: str | None) -> bool:
    """Whether CUDA_VISIBLE_DEVICES is one of the usual ways to ask for no GPU. "NoDevFiles" is Slurm's."""
    return selection is not None and selection.strip().lower() in {"", "-1", "none", "void", "nodevfiles"}


def visible_gpus(devices: Sequence[Device], selection: str | None) -> list[Device]:
    chosen = list(devices) if selection is None else _select(devices, selection)
    # A process gets one MIG instance, and then no whole GPU.
    slices = [device for device in chosen if isinstance(device, Gpu) and device.mig_parent]
    return [slices[0]] if slices else chosen


def gpu_signs(environ: Mapping[str, str], device_files: Sequence[str]) -> tuple[str, ...]:
    signs = [f"{path} exists" for path in device_files[:1]]
    for name in ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if name in environ and not hides_all_gpus(environ[name]):
            signs.append(f"{name} is {environ[name]}")
    if environ.get("SLURM_GPUS_ON_NODE", "0") not in {"", "0"}:
        signs.append(f"SLURM_GPUS_ON_NODE is {environ['SLURM_GPUS_ON_NODE']}")
    return tuple(signs)


def _select(devices: Sequence[Device], selection: str) -> list[Device]:
    """CUDA's rules: the list ends at the first entry that names no GPU, and a repeat empties it."""
    positions: list[int] = []
    for entry in selection.split(","):
        position = _position(devices, entry.strip())
        if position is None:
            break
        if position in positions:
            return []
        positions.append(position)
    return [devices[position] for position in positions]


def _position(devices: Sequence[Device], entry: str) -> int | None:
    if number := re.match(r"\+?[0-9]+", entry):
        return int(number[0]) if int(number[0]) < len(devices) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    gpus = {position: device for position, device in enumerate(devices) if isinstance(device, Gpu)}
    if matches := [position for position, gpu in gpus.items() if gpu.uuid.startswith(entry)]:
        return matches[0] if len(matches) == 1 else None
    # The parent GPU's UUID, alone or in the older form MIG-GPU-<uuid>/<instance>/<instance>.
    parent = entry.removeprefix("MIG-").partition("/")[0]
    if not parent.startswith("GPU-"):
        return None
    return next((position for position, gpu in gpus.items() if (gpu.mig_parent or "").startswith(parent)), None)


def usable_cpus() -> float:
    return min([len(os.sched_getaffinity(0)), *cpu_limits()])


def probe() -> Machine:
    """The machine as it is now. A driver that fails or hangs is recorded in `faults`."""
    driver = read_driver()
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = visible_gpus(driver.cards, selection)
    broken = tuple(replace(gpu, place=place) for place, gpu in enumerate(visible) if isinstance(gpu, Fault))
    search_path = os.environ.get("LD_LIBRARY_PATH", "")
    cpu_name, cpu_has_bf16 = cpu_model()
    return Machine(
        cpus=usable_cpus(),
        memory_bytes=min([memory_bytes(), *memory_limits()]),
        shm_bytes=free_shm_bytes(),
        omp_threads=omp_threads(),
        cpu_name=cpu_name,
        cpu_has_bf16=cpu_has_bf16,
        has_compiler=has_compiler(),
        driver=driver.version,
        gpus=tuple(gpu for gpu in visible if isinstance(gpu, Gpu)),
        faults=(driver.fault,) if driver.fault else broken,
        gpu_count=len(driver.cards),
        cuda_visible_devices=selection,
        gpu_signs=gpu_signs(os.environ, gpu_device_files()),
        host_has_driver=has_nvidia_driver(),
        system_cuda_dirs=system_cuda_dirs(search_path),
        has_compat_driver=has_compat_driver(search_path),
    )
