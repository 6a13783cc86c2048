"""`torchkiln verify`."""

from dataclasses import asdict
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import Flavor, Json, Mirror, RequirementsOption, builder_of, print_json, print_table
from torchkiln.clients import daemon
from torchkiln.errors import BuilderError, InputError
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.verify.checks import CHECKS, check_image
from torchkiln.verify.rebuild import check_rebuild


def verify(
    context: typer.Context,
    cell: Annotated[str | None, typer.Argument(help="The matrix's default cell if none is named.")] = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    check: Annotated[list[str] | None, typer.Option(help=f"Only these of: {', '.join(CHECKS)}.")] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Also build it again uncached, and compare.")] = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Check a built image against its locks, and that what it holds really works."""
    if unknown := set(check or ()) - set(CHECKS):
        raise InputError(f"there is no check {min(unknown)!r}.", f"use one of {', '.join(CHECKS)}.")
    builder = builder_of(context, mirror, locked=True)
    recipe = builder.recipe(builder.project.matrix.cell(cell), flavor, requirements)
    if not (image := daemon.inspect(recipe.tag)):
        raise InputError(f"{recipe.tag} is not built.", "run `torchkiln build` with the same cell and options.")
    current = builder.current(recipe)
    if not current and not rebuild:
        progress.warn(f"{recipe.tag} was built from other files than these.")
    if rebuild and not current:
        raise InputError(
            f"{recipe.tag} was built from other files than these.", "check out its commit, or build again."
        )
    findings = check_image(builder, recipe, tuple(check or CHECKS)) + (
        [check_rebuild(builder, recipe)] if rebuild else []
    )
    failed = [finding for finding in findings if finding.result == "failed"]
    if as_json:
        facts = {"cell": recipe.locks.cell.name, "tag": recipe.tag, "image_id": image["Id"], "bytes": image["Size"]}
        print_json(facts | {"ok": not failed, "checks": [asdict(finding) for finding in findings]})
    else:
        print_table(("check", "result", "detail"), [(found.check, found.result, found.detail) for found in findings])
    if failed:
        raise BuilderError(
            f"{recipe.tag} failed: " + "\n".join(f"{finding.check}: {finding.detail}" for finding in failed),
            "build it again with --no-cache; if that changes nothing, mend the matrix where the detail points.",
        )
