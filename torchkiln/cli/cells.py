"""`torchkiln list` and `torchkiln pick`."""

from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import Json, print_json, print_table, project_of
from torchkiln.launch.gpus import machine_gpus
from torchkiln.lock.image_locks import state
from torchkiln.matrix.gpus import GpuModel, pick
from torchkiln.matrix.project import host_platform

_STATES = {"locked": "locked", "unlocked": "unlocked: the first build locks it", "stale": "stale: run `torchkiln lock`"}


def list_cells(context: typer.Context, as_json: Json = False) -> None:
    """List the matrix's cells: its PyTorch and CUDA combinations."""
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


def pick_cell(
    context: typer.Context,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="GPU model or compute capability: 3090, A100-SXM4-40GB or 8.6. Repeatable."),
    ] = None,
    driver: Annotated[
        str | None, typer.Option(metavar="VERSION", help="NVIDIA driver version, such as 535.104.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the newest cell that supports a GPU and its driver.

    A cell is one PyTorch and CUDA combination. Without --gpu, this machine's GPUs and driver are detected.

    \b
    Examples:
      torchkiln pick
      torchkiln pick --gpu 4090 --driver 535.104
    """
    matrix = project_of(context).matrix
    if gpu:
        picked = pick(matrix, [GpuModel.named(name) for name in gpu], driver, "x86_64")
    else:
        gpus, own_driver = machine_gpus()
        picked = pick(matrix, gpus, driver or own_driver, host_platform())
    if as_json:
        print_json({"cell": picked.cell.name, "reason": picked.reason})
    else:
        print(picked.cell.name)
        progress.note(picked.reason)
