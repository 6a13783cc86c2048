"""The CPU and memory limits and use of this process's cgroups, v1 and v2.

A parent's limit binds its children (Slurm and Kubernetes set it there), so every level is read.
"""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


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
