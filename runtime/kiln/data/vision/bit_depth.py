"""How many bits the 16-bit images of a dataset use: cameras and scanners store 10, 12 or 14. Imports no torch."""

from collections.abc import Iterator

import numpy as np

from kiln.data.vision.decoding import ALL_BITS
from kiln.system.checks.finding import Finding

_NEARLY_BLACK = 1 / 8


def bits_in_use(headers: np.ndarray) -> int:
    """One depth for the whole dataset, to keep relative brightness. `headers` has rows from `read_header`."""
    gray = headers[headers[:, 4] > 0, 3]
    return min(ALL_BITS, max(8, -(-int(gray.max()).bit_length() // 2) * 2)) if len(gray) else ALL_BITS


def check_bit_depth(headers: np.ndarray, bits: int) -> Iterator[Finding]:
    brightest, is_gray = headers[headers[:, 3] > 0, 3:].T
    dark = int((brightest < _NEARLY_BLACK * np.where(is_gray, 2**bits, 2**ALL_BITS)).sum())
    if dark > len(brightest) / 2:
        cause = f"{dark:,} 16-bit images use under an eighth of the range, and are read as nearly black."
        yield Finding("files", "warning", cause, "scale them to the full range, or save them with 8 bits.")
