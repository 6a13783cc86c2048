"""PyTorch's two ONNX exporters, and a context manager that silences them."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from kiln.inference.export.target import ExportTarget, Positional
from kiln.utils.printing import discarding

Exporter = Callable[[ExportTarget, Path], None]
_OPSET = 18
"""The lowest opset that the torch.export exporter writes natively. torch 2.4 supports it too."""


def available() -> dict[str, Exporter]:
    """The exporters, in order of preference."""
    newer = {"torch.export": _by_export} if torch.__version__ >= "2.6" else {}
    return newer | {"TorchScript": _by_tracing}


def _by_export(target: ExportTarget, file: Path) -> None:
    shapes = tuple(dict.fromkeys(target.axes[name], torch.export.Dim.AUTO) for name in target.example)
    _export(target, file, dynamo=True, dynamic_shapes=(shapes,))


def _by_tracing(target: ExportTarget, file: Path) -> None:
    choice = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    _export(target, file, dynamic_axes=target.axes, **choice)


def _export(target: ExportTarget, file: Path, **options: Any) -> None:
    torch.onnx.export(
        Positional(target).eval(),
        tuple(target.example.values()),
        str(file),
        input_names=list(target.example),
        output_names=list(target.expected(target.example)),
        opset_version=_OPSET,
        **options,
    )


@contextmanager
def silence() -> Iterator[None]:
    """The exporters print, warn, log, and write whole graphs from C++."""
    with discarding(1, 2) as nowhere, ExitStack() as stack:
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield
