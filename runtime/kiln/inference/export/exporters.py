"""torch's two exporters, and a way to keep them quiet."""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from kiln.inference.export.target import ExportTarget, Positional

Exporter = Callable[[ExportTarget, Path], None]
_OPSET = 18
"""The lowest that the newer exporter writes by itself, and one that torch 2.4 has too."""


def available() -> dict[str, Exporter]:
    """In the order in which to try them."""
    newer = {"torch.export": _by_export} if torch.__version__ >= "2.6" else {}
    return newer | {"TorchScript": _by_tracing}


def _by_export(subject: ExportTarget, file: Path) -> None:
    shapes = tuple(dict.fromkeys(subject.axes[name], torch.export.Dim.AUTO) for name in subject.example)
    _export(subject, file, dynamo=True, dynamic_shapes=(shapes,))


def _by_tracing(subject: ExportTarget, file: Path) -> None:
    choice = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    _export(subject, file, dynamic_axes=subject.axes, **choice)


def _export(subject: ExportTarget, file: Path, **options: Any) -> None:
    torch.onnx.export(
        Positional(subject).eval(),
        tuple(subject.example.values()),
        str(file),
        input_names=list(subject.example),
        output_names=list(subject.expected(subject.example)),
        opset_version=_OPSET,
        **options,
    )


@contextmanager
def silence() -> Iterator[None]:
    """The exporters print, warn, log, and write whole graphs from C++."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in 1, 2:
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield
