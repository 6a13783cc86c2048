"""What the kernel and the file system say about the processor, memory, compiler and devices."""

import os
import shutil
import sysconfig
from pathlib import Path

SHM = Path("/dev/shm")
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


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
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
