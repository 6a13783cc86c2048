"""How many bits the 16-bit images of a dataset use: cameras and scanners store 10, 12 or 14. Imports no torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kiln.data.vision.decoding import ALL_BITS, Bits, gray_and_color
from kiln.system.checks.finding import Finding

_NEARLY_BLACK = 1 / 8


def bits_in_use(headers: np.ndarray) -> Any:
    """The `Bits` of a whole dataset, to keep relative brightness. `headers` has rows from `read_header`."""
    brightest = (int(headers[headers[:, 4] == is_gray, 3].max(initial=0)) for is_gray in (True, False))
    gray, color = (min(ALL_BITS, max(8, -(-most.bit_length() // 2) * 2)) if most else ALL_BITS for most in brightest)
    return gray if color == ALL_BITS else [gray, color]


def check_bit_depth(headers: np.ndarray, bits: Bits) -> Iterator[Finding]:
    brightest, is_gray = headers[headers[:, 3] > 0, 3:].T
    dark = int((brightest < _NEARLY_BLACK * 2 ** np.where(is_gray, *gray_and_color(bits))).sum())
    if dark > len(brightest) / 2:
        cause = f"{dark:,} 16-bit images use under an eighth of the range, and are read as nearly black."
        yield Finding("files", "warning", cause, "scale them to the full range, or save them with 8 bits.")
