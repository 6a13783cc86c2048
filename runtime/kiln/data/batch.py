"""Samples stacked into tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kiln.data.source import Sample, Unreadable
from kiln.errors import InputError


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, Tensor]
    weights: Tensor
    # Kept on the host, so that nothing waits for the device to learn them.
    total_weight: float
    samples: int
    """Those with any weight."""
    unreadable: tuple[Unreadable, ...] = ()

    def __len__(self) -> int:
        return len(self.weights)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, weights=change(self.weights))

    def split(self, most: int) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        """Tensors and weights of micro-batches, as even as can be: a lone sample would break batch norm."""
        count = -(-len(self) // most)
        parts = {name: tensor.tensor_split(count) for name, tensor in self.tensors.items()}
        for index, weights in enumerate(self.weights.tensor_split(count)):
            yield {name: pieces[index] for name, pieces in parts.items()}, weights


def collate(samples: Sequence[Sample]) -> Batch:
    weights = [0.0 if sample.unreadable else sample.weight for sample in samples]
    return Batch(
        tensors={name: _stacked(name, [sample.fields[name] for sample in samples]) for name in samples[0].fields},
        weights=torch.tensor(weights, dtype=torch.float32),
        total_weight=sum(weights),
        samples=sum(weight > 0 for weight in weights),
        unreadable=tuple(sample.unreadable for sample in samples if sample.unreadable),
    )


def _stacked(name: str, arrays: list[np.ndarray]) -> Tensor:
    """Sequences of unlike length are padded with zeros."""
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) == 1:
        return torch.from_numpy(np.stack(arrays))
    if any(len(shape) != 1 for shape in shapes):
        cause = f"the samples' field {name!r} has the shapes {shapes[0]} and {shapes[-1]}, which cannot be stacked."
        raise InputError(cause, "resize or pad the samples in the data set.")
    padded = np.zeros((len(arrays), *shapes[-1]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)
