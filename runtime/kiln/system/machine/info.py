"""What is known about the machine, as plain data: checks and the plan read nothing else."""

from dataclasses import dataclass
from enum import Enum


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
    card_count: int = 0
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
    narrowed: bool = False
    """CUDA is shown only the GPU that --device names, which is therefore cuda:0."""
    ranks: int = 1
    """The job's world size."""
    own_card: int = 0
    """The index in `gpus` of this rank's GPU."""
    expandable_segments_failure: str | None = None
    """What an allocation with expandable segments raised on the GPU to train on."""

    def index_of(self, device: str) -> int:
        """The index in `gpus` of the GPU that --device names."""
        return 0 if self.narrowed else int(device.partition(":")[2] or self.own_card)
