"""`torchkiln list`."""

import typer

from torchkiln.cli.options import Json, print_json, print_table, project_of
from torchkiln.lock.image_locks import state

_STATES = {"locked": "locked", "unlocked": "unlocked: the first build locks it", "stale": "stale: run `torchkiln lock`"}


def list_cells(context: typer.Context, as_json: Json = False) -> None:
    """Show the cells of the matrix."""
    project = project_of(context)
    states = {cell: state(project, cell) for cell in project.matrix.newest_first()}
    default = project.matrix.cell()
    if as_json:
        facts = ("name", "torch", "cuda", "python")
        print_json(
            [
                {key: getattr(cell, key) for key in facts} | {"locked": found == "locked", "default": cell == default}
                for cell, found in states.items()
            ]
        )
        return
    rows = [
        (
            cell.name + (" (default)" if cell == default else ""),
            cell.python,
            f"{cell.min_driver} or later",
            f"{cell.architectures[0]}–{cell.architectures[-1]}",
            _STATES[found],
        )
        for cell, found in states.items()
    ]
    print_table(("cell", "python", "driver", "compute capability", "lock"), rows)
