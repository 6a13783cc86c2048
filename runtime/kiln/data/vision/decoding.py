"""Reads a picture file as a viewer shows it. Imports no torch."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from kiln.data.folders import UNSUPPORTED_SUFFIXES
from kiln.data.loading.source import Unreadable

MOST_PIXELS = 120_000_000
ALL_BITS = 16
_TOO_LARGE = f"it has over {MOST_PIXELS:,} pixels; scale it down"
_READ_BYTES = 2**22
"""A whole photo in one call, so that its thread takes the interpreter's lock less often."""
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")

# The limit above takes its place.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(path: str) -> ImageFile.ImageFile:
    """Reads the header alone."""
    picture = Image.open(path)
    if picture.width * picture.height > MOST_PIXELS:
        picture.close()
        raise Image.DecompressionBombError
    if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
        picture.close()
        raise ValueError("its 32-bit pixels have no fixed range; convert it to 8 or 16 bits")
    return picture


def read_image(path: str, shortest: int | None = None, bits: int = ALL_BITS) -> np.ndarray:
    """uint8, height × width × RGB. With `shortest`, it shrinks by a whole factor that keeps its sides that long.

    `bits` is how many of a 16-bit grey picture's bits are in use.
    """
    with open_image(path) as picture:
        picture.decodermaxblock = _READ_BYTES
        if shortest:
            picture.draft("RGB", (shortest, shortest))  # JPEG can skip most of its work
        ImageOps.exif_transpose(picture, in_place=True)
        rgb = _as_rgb(picture, bits)
        factor = min(rgb.size) // shortest if shortest else 1
        return np.asarray(rgb.reduce(factor) if factor > 1 else rgb)


def decoded_shapes(headers: np.ndarray, shortest: int | None) -> np.ndarray:
    """The height and width that `read_image` will give, but for EXIF rotation. A row is height, width, is JPEG."""
    shapes, is_jpeg = headers[:, :2].astype(np.int64), headers[:, 2] > 0
    if not shortest:
        return shapes
    scale = 2 ** np.log2((shapes.min(1) // shortest).clip(1, 8)).astype(np.int64)  # what JPEG's draft offers
    shapes = -(-shapes // np.where(is_jpeg, scale, 1)[:, None])
    return -(-shapes // (shapes.min(1) // shortest).clip(1)[:, None])


def read_header(path: str) -> tuple[int, int, bool, int, bool]:
    """A row for `decoded_shapes`; then a 16-bit picture's highest value, or else 0, and whether it is 16-bit grey."""
    with open_image(path) as picture:
        header = picture.height, picture.width, picture.format in ("JPEG", "MPO")
        if picture.mode.startswith("I"):
            return *header, int(np.asarray(picture).max()), True
        # Of colours, Pillow gives the high byte alone.
        is_deep = picture.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in picture.tile)
        return *header, int(np.asarray(picture.convert("RGB")).max()) << 8 | 255 if is_deep else 0, False


def unreadable(path: str, error: Exception) -> Unreadable:
    """Pillow's decoders raise many types for a damaged file."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Image.DecompressionBombError):
        return Unreadable(path, _TOO_LARGE)
    if isinstance(error, UnidentifiedImageError):
        return Unreadable(path, _why_unknown(Path(path)))
    return Unreadable(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)


def _as_rgb(picture: Image.Image, bits: int) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        return Image.fromarray((np.asarray(picture).clip(0, 2**bits - 1) >> bits - 8).astype(np.uint8)).convert("RGB")
    if picture.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _why_unknown(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(16)
    if head[4:].startswith(_HEIC_BRANDS):
        return "it is HEIC, which is not supported; convert it to JPEG"
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        return f"{path.suffix[1:].upper()} is not supported; convert it to JPEG or PNG"
    return "it is not a picture" if head else "it is empty"
