"""Compares the exported file's outputs in ONNX Runtime with the model's in PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from kiln.errors import KilnError
from kiln.inference.export.target import ExportTarget

TOLERANCE = 1e-3
_FIX = "remove randomness and value- or shape-dependent control flow from the model, or serve it with torch."


@dataclass(frozen=True, kw_only=True)
class Comparison:
    inputs: dict[str, list[int | str]]
    outputs: list[str]
    max_difference: float
    compared_at: list[list[int]]
    """The first input's shape in each trial."""


def compare(file: Path, target: ExportTarget) -> Comparison:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # by default it pins a thread to each of the host's cores
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    inputs = {value.name: value.shape for value in session.get_inputs()}
    differences: list[float] = []
    for trial in target.trials:
        expected = target.expected(trial)
        found = session.run(list(expected), {name: trial[name].numpy() for name in inputs})
        differences += map(_difference, found, (tensor.double().numpy() for tensor in expected.values()))
    if (largest := max(differences)) > TOLERANCE:
        raise KilnError(f"the exported model differs from torch by {largest:.2g}, which is over {TOLERANCE}.", _FIX)
    return Comparison(
        inputs=inputs,
        outputs=[value.name for value in session.get_outputs()],
        max_difference=largest,
        compared_at=[list(trial[next(iter(inputs))].shape) for trial in target.trials],
    )


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        raise KilnError(f"the exported model gives the shape {found.shape}, where torch gives {expected.shape}.", _FIX)
    # Masked scores may be infinite on both sides. A NaN agrees with nothing.
    gaps = np.where(found == expected, 0, np.abs(found - expected))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))
