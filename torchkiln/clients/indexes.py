"""The package indexes to search for wheels."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, replace

from torchkiln.matrix.mirrors import PYTORCH_INDEX, Mirrors, expand
from torchkiln.matrix.model import Cell


@dataclass(frozen=True)
class ExtraSources:
    """Extra indexes and links, from the matrix or a requirements file."""

    indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    main: str | None = None
    """Replaces the default index, but not the index of a --mirror."""
    trusted_hosts: tuple[str, ...] = ()
    like_pip: bool = False
    """Search later indexes when the first one that has a package has no matching version."""
    prereleases: bool = False


@dataclass(frozen=True)
class Indexes:
    """The indexes to use with one mirror profile."""

    main: str | None
    extra: ExtraSources
    torch: str | None = None
    """Only for cells whose torch comes from PyTorch's own index."""
    torch_flat: bool = False

    @property
    def main_for_uv(self) -> str | None:
        """The index that uv resolves from. Source distributions must be downloaded from the same one."""
        return self.main or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or configured_index()

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.main or "the default index", self.torch)))


def indexes_for(mirrors: Mirrors, extra: ExtraSources, cell: Cell | None = None) -> list[Indexes]:
    extra = replace(extra, indexes=tuple(map(expand, extra.indexes)), find_links=tuple(map(expand, extra.find_links)))
    found = []
    for profile in mirrors.profiles:
        torch = None
        if cell and cell.index == "pytorch":
            torch = expand(profile.torch or PYTORCH_INDEX).replace("{cuda}", cell.cuda_tag)
        main = profile.pip or extra.main
        found.append(Indexes(main and expand(main), extra, torch, profile.torch_flat))
    return list(dict.fromkeys(found))


@functools.cache
def configured_index() -> str | None:
    """The index that this machine's pip is set to. uv does not read pip's configuration."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    keys = (f"{section}.index-url" for section in (":env:", "download", "install", "global"))
    return next((settings[key].strip("'") for key in keys if key in settings), None)
