"""`kiln export`: exports a finished run's model to ONNX."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kiln.inference.trained_run import open_run
from kiln.utils.phases import phase


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="Folder of a finished run.")],
    onnx: Annotated[
        Path, typer.Option(metavar="FILE", help="ONNX file to write, such as model.onnx.", show_default=False)
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Export a run's model to ONNX, and check that ONNX Runtime's outputs match PyTorch's."""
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
