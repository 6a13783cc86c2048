"""Writes a safetensors file and computes its checksum, in one pass.

The library's own writer fills the page cache, and the file would have to be read again for its checksum. On a busy
machine that doubles what a checkpoint costs, and pushes the training data out of the cache.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kiln.errors import InputError

_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_BYTES_BETWEEN_FLUSHES = 2**25


def write_tensors(tensors: dict[str, Tensor], path: Path) -> str:
    """Returns its SHA-256. The tensors are contiguous, and on the CPU."""
    digest, unflushed = hashlib.sha256(), 0
    with path.open("wb") as file:
        for part in _parts(tensors):
            digest.update(part)
            unflushed += file.write(part)
            if unflushed > _BYTES_BETWEEN_FLUSHES:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                unflushed = 0
    return digest.hexdigest()


def _parts(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        kind, start, end = str(tensor.dtype).removeprefix("torch."), end, end + tensor.nbytes
        if kind not in _TYPES:
            raise InputError(f"cannot save {name}: safetensors has no {kind}.", "convert it to a supported dtype.")
        header[name] = {"dtype": _TYPES[kind], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        if tensor.numel():
            yield tensor.reshape(-1).view(torch.uint8).numpy().data
