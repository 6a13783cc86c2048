"""Exports to a temporary folder, and moves the result into place only if it matches PyTorch."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.errors import InputError
from kiln.inference.export import exporters, failures, graph
from kiln.inference.export.comparison import Comparison, compare
from kiln.inference.export.custom import custom_target
from kiln.inference.export.images import image_target
from kiln.inference.export.target import ExportTarget
from kiln.inference.export.text import text_target
from kiln.inference.trained_run import OWN, TrainedRun


@dataclass(frozen=True, kw_only=True)
class Exported:
    files: list[Path]
    exporter: str
    comparison: Comparison


def export_onnx(run: TrainedRun, file: Path) -> Exported:
    with _staging_folder(file) as name:
        staged = Path(name, file.name)
        target = _target_of(run)
        with exporters.silence():
            exporter, comparison = _stage(target, staged)
        # External weights move first, so the graph is never there without them.
        parts = [path for path in (staged.with_name(f"{file.name}.data"), staged) if path.exists()]
        files = [part.replace(file.with_name(part.name)) for part in parts]
    return Exported(files=files[::-1], exporter=exporter, comparison=comparison)


def _staging_folder(file: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        # A mistake such as --onnx RUN/model.safetensors must not overwrite the weights.
        if file.is_dir() or (file.exists() and file.suffix != ".onnx"):
            raise InputError(f"{file} exists, and is not an ONNX file.", "set --onnx to a name such as model.onnx.")
        if any(path.exists() and path.stat().st_size for path in (file, Path(f"{file}.data"))) and not graph.is_own(
            file
        ):
            raise InputError(
                f"{file} or its .data exists, and was not exported by torchkiln.", "set --onnx to another name."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".kiln-export-", dir=file.parent)
    except OSError as error:
        fix = f"set --onnx to a file in a folder that user {os.getuid()} can write to."
        raise InputError(f"cannot write {file}: {error.strerror}.", fix) from None


def _target_of(run: TrainedRun) -> ExportTarget:
    target = (custom_target if run.task == OWN else image_target if run.takes_images else text_target)(run)
    named = {key: str(run.description[key]) for key in ("task", "model") if key in run.description}
    return replace(target, metadata=named | target.metadata)


def _stage(target: ExportTarget, staged: Path) -> tuple[str, Comparison]:
    errors: list[Exception] = []
    for name, exporter in exporters.available().items():
        try:
            with tempfile.TemporaryDirectory(dir=staged.parent) as scratch:
                exporter(target, raw := Path(scratch, "raw.onnx"))
                graph.finish(raw, target, staged)
            return name, compare(staged, target)
        except Exception as error:  # the exporters and ONNX Runtime raise many exception types
            errors.append(error)
            staged.with_name(f"{staged.name}.data").unlink(missing_ok=True)  # onnx would append to it
            if failures.branches_on_values(error):
                break  # tracing would keep the one branch that it saw, and the trials might not notice
    raise failures.explain(errors) from None
