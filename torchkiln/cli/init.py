"""`torchkiln init`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from torchkiln.customize.init_matrix import init_matrix
from torchkiln.errors import InputError
from torchkiln.matrix.project import MATRIX

Several = list[str] | None


def init(
    folder: Annotated[Path, typer.Argument(help="The root of your repository.")] = Path(),
    name: Annotated[str | None, typer.Option(help="The images' name. By default the folder's.")] = None,
    cell: Annotated[Several, typer.Option(help="A cell to take over; the first is the default.")] = None,
    apt: Annotated[Several, typer.Option(metavar="PACKAGE", help="A system package to add.")] = None,
    requirements: Annotated[str | None, typer.Option(metavar="FILE", help="Your requirements file.")] = None,
    code: Annotated[Several, typer.Option(metavar="PATH", help="A file or folder to put into the image.")] = None,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="A Debian or Ubuntu image to build on.")] = None,
    index: Annotated[Several, typer.Option(metavar="URL", help="A private index; may hold ${VARIABLE}.")] = None,
) -> None:
    """Start a matrix in your own repository. Paths are relative to its root."""
    root = folder.resolve()
    name = name or "-".join(re.findall(r"[a-z0-9]+", root.name.lower())) or "images"
    image = {"name": name, "requirements": requirements, "code": code, "base": base, "indexes": index}
    for path in filter(None, [requirements, *(code or ())]):
        if not (root / path).exists() or not (root / path).resolve().is_relative_to(root):
            raise InputError(f"{path} is not in {root}.", "give its path from the repository's root.")
    if any(re.search(r"[?&#](?!\w+=\$\{\w+\}(&|$))", address) for address in index or ()):
        raise InputError(
            "an --index has a query, which may be a token, and a matrix is committed.",
            "write its value as a variable, in single quotes: 'https://host/simple?token=${TOKEN}'",
        )
    init_matrix(root, image, _words(cell), _words(apt))
    print(f"Wrote {root / MATRIX}, with its locks and Dockerfiles.")
    print("Next, in that folder: `torchkiln lock && torchkiln build`. Commit images/ and lockfiles/.")


def _words(values: Several) -> list[str]:
    return [word for value in values or () for word in value.replace(",", " ").split()]
