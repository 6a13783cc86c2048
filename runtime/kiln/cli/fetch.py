"""`kiln fetch`: downloads a model, for the cache or for a machine with no network."""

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
        str, typer.Argument(metavar="MODEL", help="A Transformers model, a timm model or torchvision/NAME.")
    ],
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to fill. Default: only the model cache.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Download a model, so that `train --model DIR` needs no network."""
    with redirect_stdout(sys.stderr):
        from kiln.tasks.models.fetch import fetch_model

        fetched = fetch_model(model, to)
    if as_json:
        print(json.dumps(asdict(fetched) | {"folder": str(fetched.folder.absolute())}, indent=2))
    else:
        print(f"{fetched.model} is in {fetched.folder} ({fetched.bytes / 1e6:,.1f} MB).")
        print(f"use it with: train --model {shlex.quote(str(to or model))} --data …")
