"""`kiln fetch`: downloads a model into the cache, or into a folder for offline use."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def fetch(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="Name of a Transformers or timm model, or torchvision/NAME.")
    ],
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder to copy the model to. Default: the model cache only.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Download a pretrained model, so that `train --model DIR` works offline."""
    with redirect_stdout(sys.stderr):
        from kiln.tasks.models.fetch import fetch_model

        fetched = fetch_model(model, to)
    if as_json:
        print(json.dumps(asdict(fetched) | {"folder": str(fetched.folder.absolute())}, indent=2))
    else:
        print(f"{fetched.model} is in {fetched.folder} ({fetched.bytes / 1e6:,.1f} MB).")
        print(f"use it with: train --model {shlex.quote(str(to or model))} --data …")
