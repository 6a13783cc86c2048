"""`kiln export`: exports a finished run's model to ONNX, or uploads it to the Hugging Face Hub."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError
from kiln.inference.trained_run import open_model, open_run
from kiln.system.environment.platform_disks import run_named
from kiln.utils.imports import importing
from kiln.utils.phases import phase


def export(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="Folder of a finished run. With --hub, also one that kiln merge wrote."),
    ],
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="ONNX file to write, such as model.onnx.")] = None,
    hub: Annotated[
        str | None,
        typer.Option(metavar="USER/NAME", help="Repository on the Hugging Face Hub to upload to, with a model card."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public. Default: private.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Export a run's model to ONNX, checked against PyTorch, or upload it to the Hugging Face Hub."""
    if onnx and not hub and not public:
        _to_onnx(run, onnx, as_json=as_json)
    elif hub and not onnx:
        _to_hub(run, hub, public=public, as_json=as_json)
    else:
        raise InputError("export needs one destination.", "give either --onnx FILE, or --hub USER/NAME [--public].")


def _to_hub(run: Path, repository: str, *, public: bool, as_json: bool) -> None:
    finished = open_model(str(run_named(run).absolute()))
    with redirect_stdout(sys.stderr), phase("uploading the model"):
        with importing():
            from kiln.inference.export.hub import upload
            from kiln.tasks.packages import require_packages

        require_packages("text", "huggingface_hub")
        done = upload(finished, repository, public=public)
    said = f"uploaded {len(done.files)} files to {done.url}, which is {'private' if done.private else 'public'}"
    print(json.dumps(asdict(done), indent=2) if as_json else said)


def _to_onnx(run: Path, onnx: Path, *, as_json: bool) -> None:
    finished = open_run(run)
    with redirect_stdout(sys.stderr), phase("exporting the model"):  # a user's task may print
        from kiln.tasks.packages import require_packages

        require_packages("onnx", "onnx", "onnxruntime", "onnxscript")
        from kiln.inference.export.comparison import TOLERANCE
        from kiln.inference.export.writing import export_onnx

        exported = export_onnx(finished, onnx)
    files, comparison = [str(file) for file in exported.files], exported.comparison
    if as_json:
        document = {"files": files, "exporter": exported.exporter, **asdict(comparison), "tolerance": TOLERANCE}
        print(json.dumps(document, indent=2))
        return
    inputs = ", ".join(f"{name} ({_shape(shape)})" for name, shape in comparison.inputs.items())
    trials = " and ".join(map(_shape, comparison.compared_at))
    print(f"wrote {' and '.join(files)}: {inputs} -> {', '.join(comparison.outputs)}")
    print(f"largest difference from torch: {comparison.max_difference:.1e} (tolerance {TOLERANCE}), at {trials}")


def _shape(sizes: list[int] | list[int | str]) -> str:
    return " x ".join(map(str, sizes))
