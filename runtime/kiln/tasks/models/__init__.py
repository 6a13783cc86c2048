"""Finds a pretrained model by its name, and fetches it into the cache or a folder."""

import difflib
import errno
import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kiln.errors import InputError, KilnError
from kiln.files import atomic_write
from kiln.hub import (
    NOTE,
    files_in,
    folder_named,
    has_note,
    looks_like_path,
    missing,
    note_for,
    noted_model,
    published_snapshot,
    revision_of,
    shown,
    weights_digest,
)
from kiln.settings.declaration import SMALL_MODEL
from kiln.tasks.models.vision import (
    ARCHITECTURE,
    TIMM_PREFIX,
    TORCHVISION_PREFIX,
    Architecture,
    description_of,
    find_in_timm,
    find_in_torchvision,
    has_family,
    timm_names,
    torchvision_names,
    usual_lr,
)


def find_architecture(name: str, *, pretrained: bool) -> Architecture:
    folder = folder_named(name)
    if folder and not (has_note(folder) or is_image_model(name)) and (described := description_of(folder)):
        return _of_run(folder, described, pretrained=pretrained)
    # Any other folder that happens to be called resnet18 does not hide that model.
    if folder and (has_note(folder) or not is_image_model(name)):
        return find_published(noted_model(folder), pretrained=pretrained, folder=folder)
    parent, slash, _ = name.partition("/")
    if looks_like_path(name) or (slash and folder_named(parent) and not is_image_model(name)):
        raise missing(name)
    return find_published(name, pretrained=pretrained)


def _of_run(folder: Path, described: dict[str, Any], *, pretrained: bool) -> Architecture:
    found = find_published(described["model"], pretrained=False)
    lr = found.lr if found.name == SMALL_MODEL else usual_lr(found.name, pretrained=pretrained)
    return replace(found, image_size=described["image_size"], lr=lr, run=folder if pretrained else None)


def find_published(name: str, *, pretrained: bool, folder: Path | None = None) -> Architecture:
    """With a folder, the weights come from there."""
    if name == SMALL_MODEL:
        return ARCHITECTURE
    if name.startswith(TORCHVISION_PREFIX):
        found = find_in_torchvision(name, pretrained=pretrained, folder=folder)
    elif find_spec("timm"):
        found = find_in_timm(name, pretrained=pretrained, folder=folder)
    else:
        fix = f"pip install timm, or use --model {TORCHVISION_PREFIX}NAME."
        raise InputError(f"the model {name!r} needs timm, which is not installed.", fix)
    if found is None:
        raise _unknown(name)
    return found


def is_image_model(name: str) -> bool:
    """Whether the name is meant for an image model, even if it is misspelled after the prefix or the dot."""
    if name == SMALL_MODEL or name.startswith((TIMM_PREFIX, TORCHVISION_PREFIX)):
        return True
    return "/" not in name and find_spec("timm") is not None and has_family(name)


def _unknown(name: str) -> InputError:
    known = [SMALL_MODEL, *torchvision_names(), *(timm_names() if find_spec("timm") else [])]
    wanted = name.lower().removeprefix(TIMM_PREFIX)
    elsewhere = [other for other in known if other == TORCHVISION_PREFIX + wanted]
    longer = sorted((other for other in known if other.startswith(wanted)), key=len)[:2]
    near = list(dict.fromkeys(elsewhere + longer + difflib.get_close_matches(wanted, known, n=4)))
    fix = f"did you mean {', '.join(near)}?" if near else "use a timm model, such as resnet18, or torchvision/NAME."
    return InputError(f"there is no model {shown(name)}.", fix)


def require_fillable(folder: Path) -> None:
    """Fails early, before a long download."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder.", "set --to to a new or existing folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {nearest}.", f"set --to to a folder that user {os.getuid()} can write to.")


def fill(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """Files are written atomically, so an existing file that differs is not ours, and is kept."""
    with _explained(folder):
        for name, content in files.items():
            if os.path.lexists(folder / name) and not _holds(folder / name, content):
                fix = "set --to to another folder, or remove that file if you do not need it."
                raise InputError(f"{folder / name} exists, and does not belong to this model.", fix)
        for name, content in files.items():
            if (folder / name).is_symlink() or not (folder / name).exists():
                _write(folder / name, content)


def _holds(path: Path, content: Path | bytes) -> bool:
    if not path.is_file():
        return False
    return path.read_bytes() == content if isinstance(content, bytes) else filecmp.cmp(path, content, shallow=False)


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, partial=f".{path.name}.{os.getpid()}.partial") as partial:
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            shutil.copyfile(content, partial)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = KilnError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(
            f"cannot write {folder}: {error.strerror}.", "set --to to a writable folder with free space."
        ) from None


@dataclass(frozen=True, kw_only=True)
class Fetched:
    model: str
    folder: Path
    files: list[str]
    bytes: int


def fetch_model(name: str, to: Path | None = None) -> Fetched:
    """The name is never treated as a folder, since `fetch resnet18 --to resnet18` creates one."""
    if looks_like_path(name):
        fix = "pass a model name, and put the folder after --to: kiln fetch resnet18 --to DIR"
        raise InputError(f"{name} is a path, not a model name.", fix)
    if to:
        require_fillable(to)
    return _fetch_image_model(name, to) if is_image_model(name) else _fetch_text_model(name, to)


def _fetch_image_model(name: str, to: Path | None) -> Fetched:
    architecture = find_published(name, pretrained=True)
    if architecture.weights is None:
        raise InputError(f"{name} has no weights to fetch.", f"use --model {name} as it is: it needs no network.")
    cached, place = architecture.weights.fetch(), architecture.weights.place
    if to is None:
        return _fetched(architecture.name, cached.parent, [cached.name])
    fill(to, {place: cached, NOTE: note_for(architecture.name)})
    return _fetched(architecture.name, to, [place, NOTE])


def _fetch_text_model(name: str, to: Path | None) -> Fetched:
    cached = published_snapshot(name)
    files = files_in(cached)
    if to:
        note = note_for(name, revision=revision_of(cached), digest=weights_digest(cached))
        if has_note(to) and (to / NOTE).read_bytes() == note_for(name):  # an older version's
            note = note_for(name)
        fill(to, {NOTE: note} | {file: cached / file for file in files})
        files.append(NOTE)
    return _fetched(name, to or cached, files)


def _fetched(model: str, folder: Path, files: list[str]) -> Fetched:
    size = sum((folder / file).stat().st_size for file in files)
    return Fetched(model=model, folder=folder, files=sorted(files), bytes=size)
