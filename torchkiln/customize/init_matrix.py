"""Creating a user's matrix from the built-in one."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from torchkiln.errors import InputError
from torchkiln.files import write_text
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import MATRIX, SHIPPED, Project
from torchkiln.render import tree


def init_matrix(root: Path, image: Mapping[str, Any], cells: Sequence[str], apt: Sequence[str]) -> Project:
    """`image` holds keys of `[image]`. The built-in locks are copied too, so that the first pins are tested ones."""
    if (root / MATRIX).exists():
        raise InputError(f"{root / MATRIX} already exists.", "edit it, or remove it to start again.")
    shipped = Project.load(SHIPPED)
    chosen = [shipped.matrix.cell(name) for name in dict.fromkeys(cells)] or [shipped.matrix.cell()]
    document: Any = tomlkit.parse((SHIPPED / MATRIX).read_text("utf-8"))
    document["image"].update({key: value for key, value in image.items() if value}, default_cell=chosen[0].name)
    packages = document["flavors"][BASE_FLAVOR]["apt"]
    packages.extend(name for name in dict.fromkeys(apt) if name not in packages)
    for position in reversed(range(len(shipped.matrix.cells))):
        if shipped.matrix.cells[position] not in chosen:
            del document["cells"][position]
    # Validate before anything is written, so that a bad value leaves nothing behind.
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "matrix.toml"), tomlkit.dumps(document))
        try:
            Project.load(Path(folder, "matrix.toml"))
        except InputError as error:
            raise InputError("these values cannot be used:\n" + error.cause.partition("\n")[2], "fix them.") from None
    write_text(root / MATRIX, tomlkit.dumps(document))
    pythons = [f"python/{cell.python}-*" for cell in chosen]
    compilers = [f"nvcc/{cell.cuda}-*" for cell in chosen]
    for pattern in ("system/*", "tools/*", *pythons, *compilers, *(f"{cell.name}/*" for cell in chosen)):
        for lock in shipped.lockfiles.glob(pattern):
            if not (copy := root / lock.relative_to(SHIPPED)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(lock, copy)
    project = Project.load(root)
    tree.render(project)
    return project
