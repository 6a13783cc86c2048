"""Downloads a model of any kind into its cache, and from there into a folder."""

from dataclasses import dataclass
from pathlib import Path

from kiln.errors import InputError
from kiln.tasks.models import find_published, is_image_model, local, transformers_files
from kiln.tasks.models.copy_files import fill, require_fillable
from kiln.tasks.models.hub import published_snapshot, revision_of


@dataclass(frozen=True, kw_only=True)
class Fetched:
    model: str
    folder: Path
    files: list[str]
    bytes: int


def fetch_model(name: str, to: Path | None = None) -> Fetched:
    """The name is never treated as a folder, since `fetch resnet18 --to resnet18` creates one."""
    if local.looks_like_path(name):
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
    fill(to, {place: cached, local.NOTE: local.note_for(architecture.name)})
    return _fetched(architecture.name, to, [place, local.NOTE])


def _fetch_text_model(name: str, to: Path | None) -> Fetched:
    cached = published_snapshot(name)
    files = transformers_files.files_in(cached)
    if to:
        note = local.note_for(name, revision=revision_of(cached), digest=transformers_files.weights_digest(cached))
        if local.has_note(to) and (to / local.NOTE).read_bytes() == local.note_for(name):  # an older version's
            note = local.note_for(name)
        fill(to, {local.NOTE: note} | {file: cached / file for file in files})
        files.append(local.NOTE)
    return _fetched(name, to or cached, files)


def _fetched(model: str, folder: Path, files: list[str]) -> Fetched:
    size = sum((folder / file).stat().st_size for file in files)
    return Fetched(model=model, folder=folder, files=sorted(files), bytes=size)
