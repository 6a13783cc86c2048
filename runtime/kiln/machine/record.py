"""What is known about the machine, as plain data: checks and the plan read nothing else."""

from dataclasses import dataclass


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


@dataclass(frozen=True, kw_only=True)
class Machine:
    cpus: float
    """CPUs that this process may use: the lower of its affinity and its cgroup's quota."""
    memory_bytes: int
    """The lower of the host's memory and the cgroup's limit."""
    shm_bytes: int
    """Free space in /dev/shm."""
    cpu_name: str = ""
    cpu_has_bf16: bool = False
    has_compiler: bool = True
    """A C++ compiler and Python's headers, which torch.compile needs."""
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    """The cards that CUDA will show, in CUDA's order."""
