"""Lists a dataset's files, and the images in each class folder. Imports no torch."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from kiln.data.cache import is_entry
from kiln.errors import InputError
from kiln.ownership import is_output, output_names
from kiln.system.checks.finding import Finding

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg", ".dcm")
"""Listed like other images, so that they are reported as skipped."""
MOUNT_THE_TARGET = "In a container, mount its target too, at the same path."
_JUNK = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}


def list_classes(folder: Path, flag: str, excluded: Sequence[Path] = ()) -> tuple[dict[str, list[str]], list[str]]:
    """Image paths by class, sorted so that every machine assigns the same labels, and all other paths."""
    classes: dict[str, list[str]] = {}
    others = []
    top = os.path.join(folder, "")  # noqa: PTH118
    for path in files_in(str(folder), excluded=excluded):
        name, slash, _ = path.removeprefix(top).partition("/")
        if slash and is_image(path):
            # macOS stores an accented name in another form than other systems do.
            classes.setdefault(unicodedata.normalize("NFC", name), []).append(path)
        else:
            others.append(path)
    if not classes:
        fix = f"arrange the images as FOLDER/CLASS/IMAGE ({' '.join(SUFFIXES)})."
        raise InputError(f"{flag} {folder} has no class folders with images.", fix)
    return dict(sorted(classes.items())), others


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    """Sorted entries, without hidden files, OS and editor junk, or torchkiln's own output."""
    return [entry for entry in _entries(folder) if not _is_own_folder(entry)]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            listed = sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.", f"let user {os.getuid()} read it.") from None
    ignored = _JUNK | output_names(Path(folder))
    return [entry for entry in listed if not (entry.name.startswith((".", "~$")) or entry.name in ignored)]


def files_in(folder: str, above: tuple[Path, ...] = (), excluded: Sequence[Path] = ()) -> Iterator[str]:
    """Walks the tree. Run folders, caches, broken links and links to a parent are yielded, but not entered."""
    above = (*above, Path(folder).resolve())
    for entry in _entries(folder):
        if any(entry.name == path.name and Path(entry.path) == path for path in excluded):
            continue
        if _is_own_folder(entry):
            yield os.path.join(entry.path, "")  # noqa: PTH118
        elif _is_folder(entry) and not (entry.is_symlink() and _leads_up(entry, above)):
            yield from files_in(entry.path, above, excluded)
        else:
            yield entry.path


def images_in(folder: str) -> Iterator[str]:
    return filter(is_image, files_in(folder))


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES)


def check_links(ignored: Iterable[str | Path]) -> Iterator[Finding]:
    for link in islice(
        (path for path in map(Path, ignored) if path.is_symlink() and not path.is_file() and not is_output(path)), 5
    ):
        where = "a parent folder" if os.path.isdir(link) else "which does not exist"  # noqa: PTH112  (a link may loop)
        cause = f"the link {link} is not followed: it points to {link.readlink()}, {where}."
        yield Finding("files", "warning", cause, f"fix or remove the link. {MOUNT_THE_TARGET}")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112  (a link may loop)


def _leads_up(link: os.DirEntry[str], above: tuple[Path, ...]) -> bool:
    target = Path(link.path).resolve()
    return any(folder.is_relative_to(target) for folder in above)


def _is_own_folder(entry: os.DirEntry[str]) -> bool:
    return _is_folder(entry) and (is_entry(Path(entry.path)) or is_output(Path(entry.path)))
