"""Decodes image files to RGB, with EXIF rotation and transparency applied. Imports no torch."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from kiln.data.folders import UNSUPPORTED_SUFFIXES
from kiln.data.loading.source import Unreadable

MAX_PIXELS = 120_000_000
ALL_BITS = 16
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels; scale it down"
_READ_BYTES = 2**22
"""Enough for a whole photo in one call, so that the thread takes the GIL less often."""
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")

# MAX_PIXELS replaces Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(path: str) -> ImageFile.ImageFile:
    """Reads only the header."""
    image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        image.close()
        raise ValueError("its 32-bit pixels have no fixed range; convert it to 8 or 16 bits")
    return image


def read_image(path: str, shortest: int | None = None, bits: int = ALL_BITS) -> np.ndarray:
    """uint8, height × width × RGB. With `shortest`, it is downscaled by an integer factor to no less than that.

    `bits` is how many of a 16-bit gray image's bits are in use.
    """
    with open_image(path) as image:
        image.decodermaxblock = _READ_BYTES
        if shortest:
            image.draft("RGB", (shortest, shortest))  # JPEG can skip most of its work
        ImageOps.exif_transpose(image, in_place=True)
        rgb = _as_rgb(image, bits)
        factor = min(rgb.size) // shortest if shortest else 1
        return np.asarray(rgb.reduce(factor) if factor > 1 else rgb)


def decoded_shapes(headers: np.ndarray, shortest: int | None) -> np.ndarray:
    """The height and width that `read_image` will give, ignoring EXIF rotation. A row is height, width, is JPEG."""
    shapes, is_jpeg = headers[:, :2].astype(np.int64), headers[:, 2] > 0
    if not shortest:
        return shapes
    scale = 2 ** np.log2((shapes.min(1) // shortest).clip(1, 8)).astype(np.int64)  # what JPEG's draft offers
    shapes = -(-shapes // np.where(is_jpeg, scale, 1)[:, None])
    return -(-shapes // (shapes.min(1) // shortest).clip(1)[:, None])


def read_header(path: str) -> tuple[int, int, bool, int, bool]:
    """Height, width, whether it is JPEG, its maximum value if 16-bit (else 0), and whether it is 16-bit gray."""
    with open_image(path) as image:
        header = image.height, image.width, image.format in ("JPEG", "MPO")
        if image.mode.startswith("I"):
            return *header, int(np.asarray(image).max()), True
        # For 16-bit color, Pillow returns only the high byte.
        is_deep = image.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in image.tile)
        return *header, int(np.asarray(image.convert("RGB")).max()) << 8 | 255 if is_deep else 0, False


def unreadable(path: str, error: Exception) -> Unreadable:
    """Pillow's decoders raise many exception types for a damaged file."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Image.DecompressionBombError):
        return Unreadable(path, _TOO_LARGE)
    if isinstance(error, UnidentifiedImageError):
        return Unreadable(path, _why_unknown(Path(path)))
    return Unreadable(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)


def _as_rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        return Image.fromarray((np.asarray(image).clip(0, 2**bits - 1) >> bits - 8).astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _why_unknown(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(16)
    if head[4:].startswith(_HEIC_BRANDS):
        return "it is HEIC, which is not supported; convert it to JPEG"
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        return f"{path.suffix[1:].upper()} is not supported; convert it to JPEG or PNG"
    return "it is not an image" if head else "it is empty"
