"""The wheels that a Jupyter kernel needs beyond an environment's, from the lock of a flavor that has them."""

import zipfile
from collections.abc import Iterator

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.image.builder import Builder
from torchkiln.image.context import verified
from torchkiln.image.recipe import Recipe
from torchkiln.lock.entries import Wheel
from torchkiln.lock.image_locks import collect
from torchkiln.lock.locker import Locker

_KERNEL = "ipykernel"


def kernel_wheels(builder: Builder, recipe: Recipe) -> tuple[Wheel, ...]:
    """Downloads the wheels too, since their dependencies are only in their metadata."""
    project, locks = recipe.project, recipe.locks
    have = {wheel.name for wheel in recipe.wheels}
    flavors = [
        name
        for name, flavor in project.matrix.flavors.items()
        if any(Requirement(text).name == _KERNEL for text in flavor.requirements)
    ]
    if _KERNEL in have or not flavors:
        return ()
    with_kernel = collect(
        project, locks.cell, flavors[0], locks.platform, Locker(builder.mirrors, builder.store).fill_in
    )
    spare = {wheel.name: wheel for wheel in with_kernel.flavor_wheels.entries if wheel.name not in have}
    found: list[Wheel] = []
    wanted = {_KERNEL}
    while wheels := [spare.pop(name) for name in sorted(wanted) if name in spare]:
        builder.fetcher(recipe).fetch(wheels)
        found += wheels
        wanted = {name for wheel in wheels for name in _needs(builder, wheel)}
    return tuple(found)


def _needs(builder: Builder, wheel: Wheel) -> Iterator[str]:
    """The lock holds only what this platform needs, so the other markers do not matter."""
    with zipfile.ZipFile(verified(builder.store, wheel)) as archive:
        name = next(name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/METADATA"))
        lines = parse_email(archive.read(name))[0].get("requires_dist", [])
    for requirement in map(Requirement, lines):
        if "extra" not in str(requirement.marker):
            yield canonicalize_name(requirement.name)
