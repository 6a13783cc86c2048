"""Lists a dataset's files, and caches what is made of them until they change. Imports no torch."""

import hashlib
import json
import os
import re
import shutil
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from kiln.console import phase
from kiln.errors import Finding, InputError
from kiln.files import atomic_write, lock_file
from kiln.run_files import is_output, output_names, read_json
from kiln.system.environment import find_platform

_UNUSED_SECONDS = 30 * 86400
STAGED = "staged"
_INDEX = re.compile(r"index-[0-9a-f]{32}(\.partial)?")
_STAGED_COPY = re.compile(r"[0-9a-f]{16}")
_SIZES, _IN_USE = "sizes.json", "in-use"

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg", ".dcm")
"""Listed like other images, so that they are reported as skipped."""
MOUNT_THE_TARGET = "In a container, mount its target too, at the same path."
_JUNK = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}


def cache_folder(chosen: Path | None) -> Path:
    if not chosen and not os.environ.get("XDG_CACHE_HOME") and (site := find_platform()) and site.caches:
        return site.caches / ".cache/kiln"
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kiln").expanduser()


def key_of(files: Iterable[str | Path], *params: object) -> str:
    """A cache key from the files' names, sizes and timestamps, and from `params`. Reads no file."""
    digest, here = hashlib.sha256(repr(params).encode(errors="backslashreplace")), os.fsencode(Path.cwd())
    for file in files:
        name = os.fsencode(file)
        digest.update(name if name.startswith(b"/") else name + here)
        with suppress(OSError):
            status = os.stat(file)  # noqa: PTH116  (there may be millions)
            digest.update(f"\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0".encode())
    return digest.hexdigest()[:32]


@contextmanager
def locked(root: Path, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`name` is the lock's path in the cache."""
    try:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        lock = (root / name).open("a")
    except OSError as error:
        raise InputError(
            f"cannot write the cache {root}: {error.strerror}.", "set --cache to a writable folder."
        ) from None
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            if not lock_file(lock):
                on_wait()
                with phase("waiting for another process that is preparing the data"):
                    lock_file(lock, wait=True)
        yield


def cached(root: Path, key: str, fill: Callable[[Path], None]) -> Path:
    """The entry's folder, rebuilt if damaged. One process fills it while the others wait."""
    entry = root / f"index-{key}"
    with locked(root, f"index-{key[0]}.lock"):
        if not _is_complete(entry):
            for place in (root, root / STAGED):
                drop_unused(place)
            shutil.rmtree(entry, ignore_errors=True)
            with atomic_write(entry, partial=f"{entry.name}.partial") as partial:
                partial.mkdir()
                fill(partial)
                sizes = {path.name: path.stat().st_size if path.is_file() else None for path in partial.iterdir()}
                (partial / _SIZES).write_text(json.dumps(sizes))
        entry.touch()
    return entry


def is_entry(folder: Path) -> bool:
    """Whether the cache created this folder. `--cache` may point to a folder that holds other files."""
    return bool(_INDEX.fullmatch(folder.name) or (_STAGED_COPY.fullmatch(folder.name) and (folder / "lock").exists()))


def hold(entry: Path) -> None:
    """Protects an entry from eviction while this process runs, and for 30 days from this call."""
    with suppress(OSError):
        entry.touch()
        lock_file(os.open(entry / _IN_USE, os.O_CREAT | os.O_RDWR), shared=True, wait=True)


def drop_unused(root: Path) -> None:
    for entry in filter(is_entry, root.glob("*")):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                with (entry / _IN_USE).open("a") as lock:
                    if lock_file(lock):
                        (entry / "whole").unlink(missing_ok=True)
                        shutil.rmtree(entry)


def _is_complete(entry: Path) -> bool:
    sizes = read_json(entry / _SIZES)
    return bool(sizes) and all(
        (entry / name).exists() and sizes[name] in (None, (entry / name).stat().st_size) for name in sizes
    )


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
