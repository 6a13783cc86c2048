"""Picks the reader for a file's format, and identifies unsupported formats for the error message."""

from pathlib import Path

from kiln.data.tables.chat.reader import Conversations
from kiln.data.tables.delimited import Delimited
from kiln.data.tables.grid import Grid
from kiln.data.tables.json_records import JsonRecords
from kiln.data.tables.layout import Layout, Reader
from kiln.data.tables.parquet import Parquet
from kiln.data.tables.plain_text import PlainText
from kiln.data.tables.tabular import Tabular
from kiln.data.tables.text_file import TextFile
from kiln.data.tables.workbook import Workbook
from kiln.errors import InputError

_JSON = (".jsonl", ".ndjson", ".json")
PROSE = (".txt", ".md")
SUFFIXES: tuple[str, ...] = (".csv", ".tsv", *_JSON, ".parquet", ".xlsx", *PROSE)

_ZIP = b"PK\x03\x04"
_UNPACK = "unpack it, and pass the extracted file or folder."
_SAVE_AS = "save it as .xlsx with no password, or as CSV UTF-8."
_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".et")
_SIGNATURES = {
    (_ZIP, b"PK\x05\x06"): ("a zip archive", f"{_UNPACK} If it is a workbook, rename it to .xlsx."),
    (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): ("compressed", _UNPACK),
    (b"7z\xbc\xaf", b"Rar!\x1a"): ("an archive", _UNPACK),
    (b"\xd0\xcf\x11\xe0",): ("an old .xls workbook, or one with a password", _SAVE_AS),
    (b"PAR1\x15",): ("a Parquet file", "rename it to .parquet."),
    (b"version https://git-lfs",): ("a Git LFS pointer, not the data", "fetch the data with git lfs pull."),
    (b"<!DOCTYPE html", b"<!doctype html"): ("a web page", "download the file itself, not the page that shows it."),
}


def open_reader(path: Path, name: str, layout: Layout) -> Reader:
    require_supported(path, name)
    suffix = path.suffix.lower()
    if suffix == ".md" and layout.labelled:
        raise InputError(f"{name} is plain text, and has no labels.", "train on it with --objective causal-lm.")
    if suffix in PROSE and not (layout.labelled or layout.images) and layout.text_column is None:
        return PlainText(TextFile(path, name, layout.encoding, layout.usual_encodings))
    grid = _open_grid(path, name, layout)
    return (Conversations if layout.chat else Tabular)(layout.wrap_grid(grid) if layout.wrap_grid else grid, layout)


def require_supported(path: Path, name: str) -> None:
    if not path.is_file():
        raise InputError(
            f"{name} is a pipe, a device or a broken link.", "pass a regular file: it is read more than once."
        )
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{name} is a {suffix} workbook, which cannot be read.", _SAVE_AS)
    with path.open("rb") as file:
        head = file.read(512)
    if (suffix == ".xlsx" and head.startswith(_ZIP)) or (suffix == ".parquet" and head.startswith(b"PAR1")):
        return
    for signatures, (what, fix) in _SIGNATURES.items():
        if head.startswith(signatures):
            raise InputError(f"{name} is {what}.", fix)
    if head[257:263] in (b"ustar\0", b"ustar ") and 0 in head:
        raise InputError(f"{name} is a tar archive.", _UNPACK)
    if suffix not in SUFFIXES:
        raise InputError(f"{name} has no known file extension.", f"rename it to one of {' '.join(SUFFIXES)}")


def _open_grid(path: Path, name: str, layout: Layout) -> Grid:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return Parquet(path, name, images=layout.images, nested=bool(layout.chat))
    if suffix == ".xlsx":
        return Workbook(path, name, layout)
    file = TextFile(path, name, layout.encoding, layout.usual_encodings)
    is_json = suffix in _JSON or file.head().startswith('{"')
    return JsonRecords(file) if is_json else Delimited(file, layout)
