"""Decodes image files to RGB, with EXIF rotation, transparency, and the bits that 16-bit images use."""

import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from kiln.data.files import UNSUPPORTED_SUFFIXES
from kiln.data.sampler import Unreadable
from kiln.errors import Finding

MAX_PIXELS = 120_000_000
ALL_BITS = 16
Bits = int | list[int]
"""How many bits of a 16-bit gray image are in use; or that, and how many of a color image, if not all."""
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels; scale it down"
_READ_BYTES = 2**22
"""Enough for a whole photo in one call, so that the thread takes the GIL less often."""
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")

_NEARLY_BLACK = 1 / 8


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


def gray_and_color(bits: Bits) -> list[int]:
    return [bits, ALL_BITS] if isinstance(bits, int) else bits


def read_image(path: str, shortest: int | None = None, bits: Bits = ALL_BITS) -> np.ndarray:
    """uint8, height × width × RGB. With `shortest`, it is downscaled by an integer factor to no less than that."""
    gray_bits, color_bits = gray_and_color(bits)
    with open_image(path) as image:
        needs_low_bytes = color_bits < ALL_BITS and _is_deep_color(image)
        image.decodermaxblock = _READ_BYTES
        if shortest:
            image.draft("RGB", (shortest, shortest))  # JPEG can skip most of its work
        ImageOps.exif_transpose(image, in_place=True)
        rgb = _as_rgb(_with_low_bytes(image, path, color_bits) if needs_low_bytes else image, gray_bits)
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
        return *header, int(np.asarray(image.convert("RGB")).max()) << 8 | 255 if _is_deep_color(image) else 0, False


def unreadable(path: str, error: Exception) -> Unreadable:
    """Pillow's decoders raise many exception types for a damaged file."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Image.DecompressionBombError):
        return Unreadable(path, _TOO_LARGE)
    if isinstance(error, UnidentifiedImageError):
        return Unreadable(path, _why_unknown(Path(path)))
    return Unreadable(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)


def _is_deep_color(image: ImageFile.ImageFile) -> bool:
    """Pillow gives only the high bytes of such an image. Call it before the pixels are loaded."""
    is_color = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_color and any(";16" in str(tile[3]) for tile in image.tile)


def _with_low_bytes(high: Image.Image, path: str, bits: int) -> Image.Image:
    """Pillow gives the low bytes when it is told the wrong byte order."""

    def swapped(mode: str) -> str:
        return "RGBA" if mode == "LA;16B" else re.sub(r"(?<=;16).", lambda order: _OTHER_BYTE[order[0]], mode)

    with open_image(path) as image:
        tiles: list[Any] = image.tile
        is_gray_with_alpha = tiles[0].args == "LA;16B"  # which has no other byte order
        image.tile = [
            tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
            for tile in tiles
            for args in [tile.args]
        ]
        ImageOps.exif_transpose(image, in_place=True)
        low = np.asarray(image)[..., [1, 1, 1, 3]] if is_gray_with_alpha else np.asarray(image)
    return _scaled(np.asarray(high).astype(np.uint16) << 8 | low, bits)


def _scaled(values: np.ndarray, bits: int) -> Image.Image:
    return Image.fromarray((values.clip(0, 2**bits - 1) >> bits - 8).astype(np.uint8))


def _as_rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        return _scaled(np.asarray(image), bits).convert("RGB")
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
