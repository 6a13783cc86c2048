import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from kiln.data.files import list_classes
from kiln.data.sampler import BatchIndexes
from kiln.data.vision.augment import ImageTransform
from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import bits_in_use, check_bit_depth, decoded_shapes, read_header, read_image


def load(*paths, size=4):
    source = ImageSource(LabeledImages([str(path) for path in paths], np.arange(len(paths))), ImageTransform(size=size))
    return source.load_batch(BatchIndexes.of(range(len(paths))))


def augmented(transform, image, seed):
    source = ImageSource(LabeledImages([image], np.zeros(1, int)), transform)
    return source.load_batch(replace(BatchIndexes.of([0]), seed=seed)).tensors["pixels"][0].numpy()


def test_an_unreadable_image_keeps_its_slot_with_weight_zero(image_folder):
    good, cut, text, gone = (image_folder / "red" / f"{number}.png" for number in range(4))
    cut.write_bytes(cut.read_bytes()[:200])
    text.write_text("<html>")
    gone.unlink()
    batch = load(cut, good, text, gone)
    assert batch.weights.tolist() == [0, 1, 0, 0]
    assert batch.tensors["labels"].tolist() == [0, 1, 2, 3]
    assert [sample.name for sample in batch.unreadable] == [str(cut), str(text), str(gone)]


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_gives_the_same_gray(tmp_path, mode):
    gray = Image.new("I;16", (6, 6), 102 * 257) if mode == "I;16" else Image.new("L", (6, 6), 102).convert(mode)
    gray.save(tmp_path / "p.tiff")
    assert load(tmp_path / "p.tiff").tensors["pixels"].unique().tolist() == [102]


def test_a_photo_is_turned_upright(tmp_path):
    upright = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "p.png", exif=exif)
    assert np.array_equal(load(tmp_path / "p.png").tensors["pixels"][0], upright)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["crop", "shift", "none"]), st.integers(0, 999))
def test_a_crop_stays_inside_any_image(width, height, augment, seed):
    transform = ImageTransform(size=16, augment=augment, center=0.875)
    pixels = augmented(transform, np.full((height, width, 3), 9, np.uint8), seed)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert (pixels == 9).all()


@pytest.mark.parametrize(("augment", "distinct"), [("none", 1), ("shift", 9), ("crop", 99)])
def test_augmentation_varies_as_much_as_it_is_asked_to(augment, distinct):
    image = np.random.default_rng(0).integers(0, 255, (400, 400, 3), np.uint8)
    transform = ImageTransform(size=16, augment=augment)
    assert len({augmented(transform, image, seed).tobytes() for seed in range(99)}) == distinct


def test_listing_ignores_junk_and_follows_links(image_folder):
    for junk in (".ipynb_checkpoints/a.png", "__MACOSX/a.png", "red/._0.png", "red/Thumbs.db", "empty/notes.txt"):
        (image_folder / junk).parent.mkdir(exist_ok=True)
        (image_folder / junk).touch()
    (image_folder / "blue/深/").mkdir()
    (image_folder / "blue/深/A.JPG").symlink_to(image_folder / "blue/0.png")
    (image_folder / "blue/深/loop").symlink_to(image_folder / "blue")
    found, _ = list_classes(image_folder, "--data")
    assert [(name, len(paths)) for name, paths in found.items()] == [("blue", 13), ("green", 12), ("red", 12)]


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "p.png"), ("LA", "p.png"), ("RGBA", "p.webp"), ("P", "p.gif")])
def test_what_is_transparent_is_white_whatever_lies_under_it(tmp_path, mode, name):
    Image.new(mode, (6, 6), 0).save(tmp_path / name, **({"transparency": 0} if mode == "P" else {}))
    assert load(tmp_path / name).tensors["pixels"].unique().tolist() == [255]


def test_what_is_unsupported_or_too_large_is_named(tmp_path):
    (tmp_path / "phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    (tmp_path / "raw.NEF").write_bytes(b"not a TIFF")
    (tmp_path / "huge.pgm").write_bytes(b"P5 12000 12000 255 ")
    causes = [sample.cause for sample in load(*sorted(tmp_path.iterdir())).unreadable]
    assert [cause.split(";")[0] for cause in causes] == [
        "it has over 120,000,000 pixels",
        "it is HEIC, which is not supported",
        "NEF is not supported",
    ]


def test_preprocessing_matches_pillow():
    image = np.random.default_rng(0).integers(0, 255, (90, 120, 3), np.uint8)
    expected = Image.fromarray(image).crop((20, 5, 100, 85)).resize((32, 32), Image.Resampling.BILINEAR)
    assert np.abs(ImageTransform(size=32, center=8 / 9).preprocess(image).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("name", ["p.jpg", "p.png"])
@pytest.mark.parametrize("side", [50, 127, 128, 500])
def test_downscaling_never_goes_below_what_is_asked(tmp_path, name, side):
    Image.new("RGB", (2 * side, side), "white").save(tmp_path / name)
    height, width, _ = read_image(str(tmp_path / name), 64).shape
    assert min(side, 64) <= height < 128
    assert width == pytest.approx(2 * height, abs=1)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([None, 5, 18, 73]), st.sampled_from(["jpg", "png"]))
def test_a_header_tells_the_size_of_the_decoded_image(tmp_path_factory, height, width, shortest, suffix):
    path = str(tmp_path_factory.getbasetemp() / f"sized.{suffix}")
    Image.new("RGB", (width, height)).save(path)
    (predicted,) = decoded_shapes(np.array([read_header(path)]), shortest)
    assert tuple(predicted) == read_image(path, shortest).shape[:2]


def deep_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def deep_tiff(values, order, deflate):
    strip = (zlib.compress if deflate else bytes)(values.astype(f"{order}u2").tobytes())
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 110, 277: 3}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in (*tags.items(), (279, len(strip)))]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return head + b"".join(entries) + bytes(4) + strip


DEEP_COLOR = {
    "png": deep_png,
    "png with alpha": lambda values: deep_png(np.dstack([values, np.full(values.shape[:2], values.max())])),
    "tiff": lambda values: deep_tiff(values, "<", False),
    "big-endian tiff": lambda values: deep_tiff(values, ">", False),
    "compressed tiff": lambda values: deep_tiff(values, ">", True),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("form", [*DEEP_COLOR, "gray with alpha"])
def test_16_bit_color_fills_the_range_whatever_gray_images_lie_beside_it(tmp_path, form, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (5, 7, 3))
    values[0, 0] = 2**bits - 1
    if form in DEEP_COLOR:
        content = DEEP_COLOR[form](values)
    else:
        values = values[..., [0, 0, 0]]
        content = deep_png(np.dstack([values[..., 0], np.full((5, 7), 65535)]))
    (path := tmp_path / "color").write_bytes(content)
    Image.fromarray(np.full((2, 2), 2**13, np.uint16)).save(gray := tmp_path / "gray.png")
    headers = np.array([read_header(path), read_header(gray)])
    found = bits_in_use(headers)
    assert (read_image(path, bits=found) == values >> bits - 8).all()
    assert (read_image(gray, bits=found) == 128).all()
    assert not list(check_bit_depth(headers[:1], found))


def test_a_run_that_stored_one_bit_depth_keeps_the_high_byte_of_color(tmp_path):
    (path := tmp_path / "a.png").write_bytes(deep_png(np.full((2, 2, 3), 4095)))
    assert (read_image(path, bits=12) == 15).all()
