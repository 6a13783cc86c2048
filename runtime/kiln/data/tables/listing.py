"""Lists the data files of a folder, and tells shards from class folders."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kiln.data.folders import files_in
from kiln.data.tables.formats import SUFFIXES
from kiln.errors import InputError

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
"""The labels of Datasets' `imagefolder`, which name the images beside them."""
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)([-_.][\w-]+)?\.(txt|md)|dataset_infos?\.json", re.IGNORECASE)


def list_files(
    folder: Path, excluded: Sequence[Path], *, labelled: bool, images: bool
) -> tuple[list[Path], list[Path]]:
    """The files to read, and the unused ones."""
    every = list(map(Path, files_in(str(folder), excluded=excluded)))
    if images and (metadata := [path for path in every if path.name in METADATA]):
        return metadata, []
    found = [path for path in every if not _ABOUT_THE_DATA.fullmatch(path.name)]
    suffixes = set(SUFFIXES) - {".md"} if labelled else set(SUFFIXES)
    files = [path for path in found if path.suffix.lower() in suffixes and not path.is_dir()]
    if not files and (others := [path for path in found if path.suffix.lower() == ".md"]):
        return others, []  # their reader's error suggests --objective causal-lm
    if not files:
        example = f", only others such as {found[0].relative_to(folder)}" if found else ""
        fix = f"unpack or convert the data, so that its files end in one of {' '.join(SUFFIXES)}"
        raise InputError(f"{folder} has no files of text data{example}.", fix)
    return files, sorted(set(every) - set(files))


def shards_of(path: Path) -> list[Path]:
    """The files that a pattern such as train-*.parquet stands for. Empty for any other path."""
    is_pattern = "*" in path.name and "**" not in path.name and not os.path.lexists(path)
    return sorted(path.parent.glob(path.name)) if is_pattern else []


def are_class_folders(folder: Path, files: list[Path]) -> bool:
    nested = [path for path in files if path.parent != folder]
    if not nested or any(path.suffix.lower() != ".txt" for path in files):
        return False
    return not all(map(_has_tabs_on_each_line, nested[:5]))


def _has_tabs_on_each_line(path: Path) -> bool:
    """Detects tab-separated tables, which Excel saves as .txt. Indentation does not count."""
    with path.open("rb") as file:
        lines = file.read(1 << 14).replace(b"\0", b"").splitlines()
    filled = [line.strip() for line in lines if line.strip()]
    return len(filled) > 1 and sum(b"\t" in line for line in filled) > 0.6 * len(filled)
