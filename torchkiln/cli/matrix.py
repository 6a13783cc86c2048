"""The commands that work on the matrix: `init`, `add`, `list`, `pick`, `lock` and `render`."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from torchkiln import progress
from torchkiln.cli.options import (
    CELLS_HELP,
    REQUIREMENTS_FORMATS,
    Json,
    Mirror,
    Repeated,
    RequirementsOption,
    chosen_cells,
    load_project,
    print_json,
    print_rows,
    print_table,
)
from torchkiln.clients.store import Store
from torchkiln.customize.cells import PYTHONS, CellMaker
from torchkiln.customize.project_files import find_requirements
from torchkiln.customize.repository import WORKFLOW, add_cell, init_matrix, show_to_git, write_workflow
from torchkiln.customize.requirements import Requirements
from torchkiln.errors import BuilderError, InputError
from torchkiln.image.builder import Builder, WheelBuilder
from torchkiln.lock.locker import Locker, Resolver
from torchkiln.lock.requests import collect_locks, lock_state, nvcc_request, tool_request
from torchkiln.matrix.gpus import GpuModel, detect_gpus, pick_cell
from torchkiln.matrix.mirrors import split_names
from torchkiln.matrix.model import Cell
from torchkiln.matrix.project import BUILT_IN_ROOT, MATRIX_FILE, Project, host_platform
from torchkiln.render import outdated_files, write_rendered

_STATES = {"locked": "locked", "unlocked": "unlocked: the first build locks it", "stale": "stale: run `torchkiln lock`"}


def init(
    folder: Annotated[
        Path, Argument(metavar="[DIR]", help="Root of your repository. Default: the current folder.")
    ] = Path(),
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Name of the images. Default: the folder's name.")
    ] = None,
    cell: Annotated[
        Repeated,
        Option(
            "--cell",
            metavar="CELL",
            help="A cell from `torchkiln list`, or any version of torch. Repeatable; the first becomes the default. "
            "Default: the one that the requirements need.",
        ),
    ] = None,
    apt: Annotated[Repeated, Option(metavar="PACKAGE", help="System package to install. Repeatable.")] = None,
    requirements: Annotated[
        str | None,
        Option(
            "--requirements",
            "-r",
            metavar="FILE",
            help=f"{REQUIREMENTS_FORMATS} Default: the project's own; an empty name takes none.",
        ),
    ] = None,
    extra: Annotated[Repeated, Option(metavar="NAME", help="Extra of the project to install. Repeatable.")] = None,
    group: Annotated[Repeated, Option(metavar="NAME", help="Dependency group to install. Repeatable.")] = None,
    code: Annotated[Repeated, Option(metavar="PATH", help="File or folder to copy into the image. Repeatable.")] = None,
    base: Annotated[str | None, Option(metavar="IMAGE", help="Debian or Ubuntu base image to build on.")] = None,
    index: Annotated[
        Repeated, Option(metavar="URL", help="Private Python index. Write a secret as ${VARIABLE}. Repeatable.")
    ] = None,
    ci: Annotated[
        Literal["github"] | None,
        Option(metavar="SERVICE", help="Also write a workflow that builds, verifies and pushes the image: github."),
    ] = None,
    mirror: Mirror = None,
) -> None:
    """Create a matrix for your own repository.

    Finds its requirements, chooses the cell with the torch that they need, and writes images/matrix.toml with its lock
    files and Dockerfiles. Paths are relative to the repository's root.

    \b
    Examples:
      torchkiln init
      torchkiln init -r pyproject.toml --extra train --code src --apt ffmpeg
    """
    root = folder.resolve()
    if ci and (root / MATRIX_FILE).exists():
        write_workflow(root)
        print(f"Wrote {root / WORKFLOW}.")
        return
    name = name or "-".join(re.findall(r"[a-z0-9]+", root.name.lower())) or "images"
    requirements = _own_requirements(root) if requirements is None else requirements
    if found := re.fullmatch(r"(.+)\[(.*)\]", requirements):
        requirements, extra = found[1], [*(extra or ()), found[2]]
    image = {"name": name, "requirements": requirements, "extras": split_names(extra), "groups": split_names(group)}
    image |= {"code": code or [], "base": base or "", "indexes": index or []}
    for path in filter(None, [requirements, *(code or ())]):
        if not (root / path).exists() or not (root / path).resolve().is_relative_to(root):
            raise InputError(f"{path} is not in {root}.", "give its path from the repository's root.")
    if any(re.search(r"[?&#](?!\w+=\$\{\w+\}(&|$))", address) for address in index or ()):
        raise InputError(
            "an --index URL has a query string, which may hold a token that would be committed with the matrix.",
            "write its value as a variable, in single quotes: 'https://host/simple?token=${TOKEN}'",
        )
    if (extra or group) and not requirements:
        raise InputError("--extra and --group need a project's requirements.", "add --requirements pyproject.toml.")

    def cells_for(draft: Project) -> list[Cell]:
        maker, custom = CellMaker(draft.matrix, draft.mirrors(mirror or ()), Store()), Requirements.of(draft, None)
        if cell:
            return [maker.named(each) for each in split_names(cell)]
        return [maker.for_requirements(custom) if custom else draft.matrix.cell()]

    project = init_matrix(root, image, split_names(apt), cells_for)
    if ci:
        write_workflow(root)
    print(f"Wrote {root / MATRIX_FILE}, for {requirements or 'no requirements of your own'}.")
    _describe(project.matrix.cell())
    custom = Requirements.of(project, None)
    show_to_git(root, custom.folder if custom else None)
    locks = f"{custom.folder.relative_to(root)}/, " if custom else ""
    print(f"Next, in that folder: `torchkiln run -- train SCRIPT.py`. Then commit {locks}images/ and lockfiles/.")


def _own_requirements(root: Path) -> str:
    found = find_requirements(root)
    if len(found) > 1:
        listed = "".join(f"\n  {name}" for name in found[:20])
        raise InputError(f"the project has several files of requirements:{listed}", "choose with --requirements FILE.")
    return found[0] if found else ""


def _describe(cell: Cell) -> None:
    capabilities = f"{cell.architectures[0]}–{cell.architectures[-1]}"
    print(
        f"The cell {cell.name} has Python {cell.python} and torchvision {cell.torchvision}. "
        f"It needs driver {cell.min_driver} or later, and compute capability {capabilities}."
    )
    if not cell.has_runtime:
        progress.warn(f"Python {cell.python} is too old for `train` and the start check: use `python SCRIPT.py`.")


def add(
    context: typer.Context,
    version: Annotated[str, Argument(metavar="TORCH", help="A version of torch, such as 2.9.1 or 2.9.1-cuda12.6.")],
    python: Annotated[
        str | None,
        Option(metavar="VERSION", help="Version of Python. Default: 3.12, or the newest before it with wheels."),
    ] = None,
    default: Annotated[bool, Option("--default", help="Make it the default cell.")] = False,
    mirror: Mirror = None,
) -> None:
    """Add a cell to the matrix.

    Its torchvision, CUDA version, GPU architectures and oldest driver are read from the wheels.

    \b
    Example:
      torchkiln add 2.9.1
    """
    project = load_project(context)
    if python and python not in PYTHONS:
        raise InputError(f"--python cannot be {python!r}.", f"use one of {', '.join(PYTHONS)}.")
    own = [cell for cell in project.matrix.cells if version in (cell.name, cell.torch)]
    maker = CellMaker(Project.load(BUILT_IN_ROOT).matrix, project.mirrors(mirror or ()), Store())
    cell = own[0] if own else maker.named(version, python)
    _describe(add_cell(project, cell, is_default=default).matrix.cell(cell.name))


def list_cells(context: typer.Context, as_json: Json = False) -> None:
    """List the matrix's cells: its PyTorch and CUDA combinations."""
    project = load_project(context)
    report, rows = [], []
    for cell in project.matrix.newest_first():
        state, is_default = lock_state(project, cell), cell == project.matrix.cell()
        versions = {"name": cell.name, "torch": cell.torch, "cuda": cell.cuda, "python": cell.python}
        report.append({**versions, "locked": state == "locked", "default": is_default})
        name = f"{cell.name} (default)" if is_default else cell.name
        capabilities = f"{cell.architectures[0]}–{cell.architectures[-1]}"
        rows.append((name, cell.python, f"{cell.min_driver} or later", capabilities, _STATES[state]))
    if as_json:
        print_json(report)
    else:
        print_table(("cell", "python", "driver", "compute capability", "lock"), rows)


def pick(
    context: typer.Context,
    gpu: Annotated[
        Repeated,
        Option(metavar="NAME", help="GPU model or compute capability: 3090, A100-SXM4-40GB or 8.6. Repeatable."),
    ] = None,
    driver: Annotated[str | None, Option(metavar="VERSION", help="NVIDIA driver version, such as 535.104.")] = None,
    as_json: Json = False,
) -> None:
    """Print the newest cell that supports a GPU and its driver.

    A cell is one PyTorch and CUDA combination. Without --gpu, this machine's GPUs and driver are detected.

    \b
    Examples:
      torchkiln pick
      torchkiln pick --gpu 4090 --driver 535.104
    """
    matrix = load_project(context).matrix
    if gpu:
        cell, reason = pick_cell(matrix, [GpuModel.named(name) for name in gpu], driver, "x86_64")
    else:
        gpus, own_driver = detect_gpus()
        cell, reason = pick_cell(matrix, gpus, driver or own_driver, host_platform())
    if as_json:
        print_json({"cell": cell.name, "reason": reason})
    else:
        print(cell.name)
        progress.note(reason)


def lock(
    context: typer.Context,
    cells: Annotated[
        Repeated, Argument(metavar="[CELL]...", help=f"{CELLS_HELP} Default: all, or the default cell with -r.")
    ] = None,
    upgrade: Annotated[bool, Option("--upgrade", help="Upgrade every package to its newest version.")] = False,
    upgrade_package: Annotated[
        Repeated,
        Option(
            "--upgrade-package", "-P", metavar="NAME", help="Upgrade this package; versions may follow. Repeatable."
        ),
    ] = None,
    resolver: Annotated[Resolver, Option(metavar="NAME", help="Resolver for Python packages: uv or pip-tools.")] = "uv",
    requirements: RequirementsOption = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Update the lock files to match the matrix.

    Pinned versions are kept wherever they still satisfy the requirements.

    \b
    Examples:
      torchkiln lock
      torchkiln lock --upgrade-package transformers
    """
    project = load_project(context)
    locker = Locker(project.mirrors(mirror or ()), Store(), resolver, upgrade, upgrade_package or ())
    custom, builder = Requirements.of(project, requirements), Builder(project, locker.mirrors, locker.store)
    # A requirements file seldom resolves in every cell, so by default it is locked for the default cell only.
    for cell in chosen_cells(project, cells, everything=not cells and not requirements):
        if not cells and cell.index == "pytorch" and not (project.lockfiles / cell.name).is_dir():
            progress.note(f"{cell.name} stays unlocked until it is named or built: it needs PyTorch's own index.")
            continue
        # A custom base image must be read, so only this machine's platform can be locked on it.
        for platform in (name for name in cell.platforms if not project.matrix.image.base or name == host_platform()):
            for flavor in project.matrix.flavors:
                locks = collect_locks(project, cell, flavor, platform, locker.update)
                is_here = platform == host_platform()
                nvcc = nvcc_request(project, cell, platform)
                if project.matrix.asks_for_nvcc(flavor) and cell.can_have_nvcc and (is_here or nvcc.path.exists()):
                    locker.update(nvcc)
                if custom and (is_here or custom.request(locks).path.exists()):
                    custom.update(locks, locker, WheelBuilder(builder).build)
    for request in (tool_request(project, name, host_platform()) for name in ("crane", "cosign")):
        if request.path.exists():
            locker.update(request)
    locker.check_upgrades_were_found()
    rows = [asdict(change) | {"lock": os.path.relpath(change.lock, project.root)} for change in locker.changes]
    if rows or as_json:
        print_rows(rows if as_json else _once_each(rows), ("lock", "package", "old", "new"), as_json)
    elif locker.created:
        print(f"Wrote {len(locker.created)} new lock files.")
    else:
        print("The lock files are up to date; no pinned version changed.")


def _once_each(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A pin moves in each flavor and on each platform."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault((row["package"], row["old"], row["new"]), []).append(row)
    return [
        first | {"lock": f"{first['lock']} and {len(rest)} more"} if rest else first for first, *rest in groups.values()
    ]


def render(
    context: typer.Context,
    check: Annotated[bool, Option("--check", help="Write nothing; fail if a file would change.")] = False,
    as_json: Json = False,
) -> None:
    """Write each cell's Dockerfiles and run settings to images/."""
    project = load_project(context)
    changed = [str(path.relative_to(project.root)) for path in (outdated_files if check else write_rendered)(project)]
    if as_json:
        print_json({"changed": changed})
    if check and changed:
        listing = "".join(f"\n  {path}" for path in changed[:10]) + ("\n  …" if len(changed) > 10 else "")
        raise BuilderError(f"these files differ from the matrix:{listing}", "run `torchkiln render`, and commit them.")
    if not as_json:
        print(f"Rendered {len(changed)} files." if changed else "The rendered files are up to date.")
