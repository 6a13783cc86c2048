"""`torchkiln lock`."""

import os
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import Json, Mirror, RequirementsOption, chosen_cells, print_json, print_table, project_of
from torchkiln.clients.store import Store
from torchkiln.customize.requirements import Requirements
from torchkiln.image.builder import Builder
from torchkiln.image.wheel_builder import WheelBuilder
from torchkiln.lock import requests
from torchkiln.lock.image_locks import collect
from torchkiln.lock.locker import Locker
from torchkiln.lock.wheels import Resolver
from torchkiln.matrix.model import Cell, Platform
from torchkiln.matrix.project import Project, host_platform


def lock(
    context: typer.Context,
    cells: Annotated[list[str] | None, typer.Argument(metavar="[CELL]...", help="Every cell if none is named.")] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Move every pin to the newest version.")] = False,
    upgrade_package: Annotated[
        list[str] | None, typer.Option("--upgrade-package", "-P", metavar="NAME", help="Move this package's pin.")
    ] = None,
    resolver: Annotated[Resolver, typer.Option(help="What chooses the wheels' versions.")] = Resolver.UV,
    requirements: RequirementsOption = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Bring the lock files up to date with the matrix, keeping their pins where they still fit."""
    project = project_of(context)
    locker = Locker(project.mirrors(mirror or ()), Store(), resolver, upgrade, upgrade_package or ())
    own, builder = Requirements.of(project, requirements), Builder(project, locker.mirrors, locker.store)
    # A file of one's own seldom fits every cell, so with none named it is locked for the default one.
    for cell in chosen_cells(project, cells, everything=not cells and not requirements):
        if not cells and cell.index == "pytorch" and not (project.lockfiles / cell.name).is_dir():
            progress.note(f"{cell.name} stays unlocked until it is named or built: it needs PyTorch's own index.")
            continue
        for platform in _platforms(project, cell):
            for flavor in project.matrix.flavors:
                locks = collect(project, cell, flavor, platform, locker.update)
                is_here = platform == host_platform()
                nvcc = requests.nvcc(project, cell, platform)
                if project.matrix.asks_for_nvcc(flavor) and cell.can_have_nvcc and (is_here or nvcc.path.exists()):
                    locker.update(nvcc)
                if own and (is_here or own.request(locks).path.exists()):
                    own.tell_of_moved_pins(locks, own.update(locks, locker, WheelBuilder(builder).build))
    for request in (requests.tool(project, name, host_platform()) for name in ("crane", "cosign")):
        if request.path.exists():
            locker.update(request)
    locker.check_upgrades_were_found()
    rows = [(os.path.relpath(c.lock, project.root), c.package, c.old, c.new) for c in locker.changes]
    if as_json:
        print_json([dict(zip(("lock", "package", "old", "new"), row, strict=True)) for row in rows])
    elif rows:
        print_table(("lock", "package", "old", "new"), [[value or "-" for value in row] for row in rows])
    else:
        print("The locks are written and up to date; no existing pin moved.")


def _platforms(project: Project, cell: Cell) -> list[Platform]:
    """Of a base image, only this machine's platform is here to be read."""
    return [name for name in cell.platforms if not project.matrix.image.base or name == host_platform()]
