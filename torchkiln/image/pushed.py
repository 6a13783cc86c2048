"""`images/digests.json`: the record of pushed images. The file is committed."""

import json
from pathlib import Path

from pydantic import ValidationError

from torchkiln.errors import InputError
from torchkiln.files import read_text, write_text
from torchkiln.matrix.project import Project
from torchkiln.matrix.table import Table


class Pushed(Table):
    cell: str
    tag: str
    """The image's local name."""
    platform: str
    reference: str
    """The mutable tag, which each push updates."""
    pinned: str
    """The immutable tag."""
    digest: str
    image_id: str
    """The configuration's digest."""
    sbom: str
    inputs: str
    """A digest of all that the image was built from."""

    @property
    def by_digest(self) -> str:
        return f"{self.reference.rpartition(':')[0]}@{self.digest}"


class _File(Table):
    format: int
    images: list[Pushed]


def path(project: Project) -> Path:
    return project.images / "digests.json"


def read(project: Project) -> list[Pushed]:
    """The latest push comes last."""
    if not path(project).exists():
        return []
    try:
        return _File.model_validate_json(read_text(path(project))).images
    except ValidationError as error:
        raise InputError(
            f"{path(project)} cannot be read: {error.errors()[0]['msg']}.", "restore it from git, or delete it."
        ) from None


def record(project: Project, pushed: Pushed) -> None:
    images = [*(other for other in read(project) if other.reference != pushed.reference), pushed]
    write_text(path(project), json.dumps(_File(format=1, images=images).model_dump(), indent=2) + "\n")
