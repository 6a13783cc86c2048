"""What goes into which layer, from the least to the most often changed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torchkiln.image.step import ContextFile
from torchkiln.lock.entries import Wheel

LIBRARIES = "libraries"


@dataclass(frozen=True)
class Layer:
    name: str
    wheels: Mapping[str, ContextFile] = field(default_factory=dict)
    """By file name."""
    files: Mapping[str, ContextFile] = field(default_factory=dict)
    """By absolute path in the image."""
    editable: bool = False
    """People edit this code in a container, so Python must check its bytecode against the source."""


def by_filename(wheels: Iterable[Wheel]) -> dict[str, ContextFile]:
    return {wheel.filename: wheel for wheel in wheels}


def group_wheels(wheels: Iterable[Wheel], patterns: Mapping[str, Iterable[str]]) -> list[Layer]:
    """Each wheel in the first group that names it, and the rest in `libraries`. Empty groups are left out."""
    groups: dict[str, list[Wheel]] = {name: [] for name in (*patterns, LIBRARIES)}
    for wheel in wheels:
        named = (group for group in patterns if any(fnmatchcase(wheel.name, pattern) for pattern in patterns[group]))
        groups[next(named, LIBRARIES)].append(wheel)
    return [Layer(name, by_filename(members)) for name, members in groups.items() if members]
