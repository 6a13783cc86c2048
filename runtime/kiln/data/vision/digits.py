"""The 1,797 handwritten digits of 8 × 8 pixels that scikit-learn ships."""

import numpy as np

from kiln.data.vision.dataset import LabeledImages

CLASSES = tuple("0123456789")
_BRIGHTEST = 16


def load_digits() -> LabeledImages:
    from sklearn import datasets

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / _BRIGHTEST).astype(np.uint8)
    headers = np.tile([*pixels.shape[1:], False], (len(pixels), 1))
    return LabeledImages(list(pixels[..., None].repeat(3, axis=3)), digits.target.astype(np.int64), headers)
