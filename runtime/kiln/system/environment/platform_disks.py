"""The disks of AutoDL and SCNet, and which of them are persistent."""

import os
from dataclasses import dataclass
from pathlib import Path

# Variable → its usual folder below ~/.cache, and the variables that would have moved it.
_MODEL_CACHES = {
    "HF_HUB_CACHE": ("huggingface/hub", "HF_HOME"),
    "HF_DATASETS_CACHE": ("huggingface/datasets", "HF_HOME"),
    "TORCH_HOME": ("torch", "TORCH_HOME"),
}


@dataclass(frozen=True, kw_only=True)
class Platform:
    name: str
    lasting: tuple[Path, ...]
    """Persistent disks, which outlive the container. The best one for a run comes first."""
    caches: Path | None
    """The disk for caches: large files, and many of them."""
    loses_system_disk: bool
    passing: tuple[Path, ...] = ()
    """Mounts that are deleted with the container."""
    tensorboard: Path | None = None
    """Where the platform's own TensorBoard looks."""

    def keeps(self, folder: Path) -> bool:
        return any(folder.resolve().is_relative_to(disk.resolve()) for disk in self.lasting)


def find_platform() -> Platform | None:
    # Both platforms log in as root.
    home = Path(os.environ.get("HOME") or "/root")
    data, shared, public, private = (home / name for name in ("autodl-tmp", "autodl-fs", "autodl-pub", "private_data"))
    disks = tuple(disk for disk in (data, shared) if os.path.isdir(disk))  # noqa: PTH112  (never raises)
    if disks or os.path.lexists(public) or "AutoDLContainerUUID" in os.environ:
        # Ordinary instances have the container's id too, but with a region and no deployment.
        is_elastic = "AutoDLDeploymentUUID" in os.environ or (
            "AutoDLContainerUUID" in os.environ and "AutoDLRegion" not in os.environ
        )
        return Platform(
            name="AutoDL",
            lasting=tuple(disk for disk in disks if disk == shared or not is_elastic),
            caches=data if data in disks else None,  # the shared disk holds only 200,000 files
            loses_system_disk=is_elastic,
            passing=(data,) if is_elastic else (),
            tensorboard=home / "tf-logs",
        )
    # Anyone may have a folder of that name.
    if os.path.isdir(private) and (home == Path("/root") or os.path.lexists(home / "public_data")):  # noqa: PTH112
        return Platform(name="SCNet", lasting=(private,), caches=private, loses_system_disk=True)
    return None


def place_model_caches() -> None:
    """Moves model caches to the platform's data disk, except those that the user has set or started to fill."""
    site = find_platform()
    if not site or not (disk := site.caches or next(iter(site.lasting), None)) or os.environ.get("XDG_CACHE_HOME"):
        return
    for variable, (below, parent) in _MODEL_CACHES.items():
        usual = Path(os.environ.get("HOME") or "/root", ".cache", below)
        lasting = disk / ".cache" / below
        if (
            not os.environ.get(variable)
            and not os.environ.get(parent)
            and (_is_filled(lasting) or not _is_filled(usual))
        ):
            os.environ[variable] = str(lasting)


def _is_filled(cache: Path) -> bool:
    return any(path.is_dir() for path in cache.glob("[!.]*"))


def run_named(path: Path) -> Path:
    """A run that `runs_folder` has put on another disk is still found as runs/NAME, or NAME."""
    moved = runs_folder(path.name)
    return moved if not path.exists() and path.parent in (Path(), Path("runs")) and moved.is_dir() else path


def runs_folder(name: str = "") -> Path:
    """`runs/NAME` in the working directory, unless its disk is small or ephemeral. An existing run stays in place."""
    here, site = Path("runs", name), find_platform()
    if not site or not site.lasting or site.keeps(here):
        return here
    if name and ((here / "settings.json").exists() or Path(f"{here}-tune", "study.json").exists()):
        return here
    # Respect a disk that the user has mounted and made the working directory.
    is_own_mount = Path.cwd().stat().st_dev != site.lasting[0].parent.stat().st_dev and os.access(".", os.W_OK)
    if is_own_mount and not any(
        here.resolve().is_relative_to(disk.resolve()) for disk in (*site.passing, Path("/dev"))
    ):
        return here
    return site.lasting[0] / here
