"""`kiln merge`: merges a LoRA adapter into its base model, for a run that was trained with --no-merge."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError
from kiln.inference.trained_run import open_run
from kiln.utils.imports import importing
from kiln.utils.phases import phase


def merge(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="Folder of a finished run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="New folder for the merged model.", show_default=False)],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Where the base model is, if it has moved.", show_default=False)
    ] = None,
) -> None:
    """Merge a run's LoRA adapter into its base model, as a folder that Transformers and vLLM load."""
    finished = open_run(run)
    if finished.is_merged:
        raise InputError(f"{finished.folder} already holds a whole model.", "load that folder as it is.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists.", "give --out a new folder.")
    with importing(), phase("importing PyTorch"):
        from kiln.inference.merge import write_merged

    write_merged(finished, out, base)
    print(f"the merged model is in {out}")
