"""CUDA libraries that LD_LIBRARY_PATH puts ahead of the wheels' and the driver's own."""

import os
from pathlib import Path

TOOLKIT_LIBRARIES = ("libcudart.so", "libcublas.so", "libcudnn.so", "libnvJitLink.so", "libcusparse.so")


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
