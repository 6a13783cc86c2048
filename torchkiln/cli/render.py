"""`torchkiln render`."""

from typing import Annotated

import typer

from torchkiln.cli.options import Json, print_json, project_of
from torchkiln.errors import BuilderError
from torchkiln.render import tree


def render(
    context: typer.Context,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; fail if a file would change.")] = False,
    as_json: Json = False,
) -> None:
    """Write each cell's Dockerfiles and run settings to images/."""
    project = project_of(context)
    changed = [str(path.relative_to(project.root)) for path in (tree.drift if check else tree.render)(project)]
    if as_json:
        print_json({"changed": changed})
    if check and changed:
        listing = "".join(f"\n  {path}" for path in changed[:10]) + ("\n  …" if len(changed) > 10 else "")
        raise BuilderError(f"these files differ from the matrix:{listing}", "run `torchkiln render`, and commit them.")
    if not as_json:
        print(f"Rendered {len(changed)} files." if changed else "The rendered files are up to date.")
