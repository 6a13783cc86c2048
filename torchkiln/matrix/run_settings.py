"""How to start a container of the image, on any platform."""

import re
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from torchkiln.matrix.table import Table, matching

_SIZE = r"(?i)(\d+) ?([kmg])(?:i?b|i)?"


class Mount(Table):
    source: Annotated[str, matching(r"[^\n\0]+", "a path")]
    """A path on the host. `~` is the home folder, and a relative path starts at the current one."""
    target: Annotated[str, matching(r"/[^\n\0]*", "an absolute path")]
    """An absolute path in the container."""
    read_only: bool = False
    """Mount it read-only."""


class RunSettings(Table):
    shm_size: Annotated[str, matching(_SIZE, 'a size such as "8g" or "512m"')] = "8g"
    """Size of `/dev/shm`, the shared memory that data loader workers and NCCL use."""
    ulimits: dict[Annotated[str, matching(r"[a-z]+", "a limit such as memlock")], int] = Field(default_factory=dict)
    """Resource limits by name, such as `memlock`. Each sets the soft and the hard limit; -1 is unlimited."""
    gpus: Literal["all"] | NonNegativeInt = "all"
    """Number of GPUs for the container, or `all`. Job specs for Kubernetes, Slurm and SCNet read `all` as 1."""
    mounts: tuple[Mount, ...] = ()
    """Host paths to mount into the container."""
    stop_timeout: PositiveInt = 60
    """Seconds between the stop signal and the kill."""

    @property
    def shm_bytes(self) -> int:
        ((count, unit),) = re.findall(_SIZE, self.shm_size)
        return int(count) * 1024 ** (1 + "kmg".index(unit.lower()))
