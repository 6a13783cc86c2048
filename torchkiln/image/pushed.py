"""`images/digests.json`: the record of pushed images. The file is committed."""

import json
from pathlib import Path
from typing import Literal

from torchkiln.files import write_text
from torchkiln.matrix.project import Project
from torchkiln.matrix.table import Table, read_json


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
    format: Literal[1]
    images: list[Pushed]


def path(project: Project) -> Path:
    return project.images / "digests.json"


def read(project: Project, file: Path | None = None) -> list[Pushed]:
    """The latest push comes last. `file` is another's record, such as a release's, to read instead."""
    if not file and not path(project).exists():
        return []
    return read_json(file or path(project), _File).images


def record(project: Project, pushed: Pushed) -> None:
    images = [*(other for other in read(project) if other.reference != pushed.reference), pushed]
    write_text(path(project), json.dumps(_File(format=1, images=images).model_dump(), indent=2) + "\n")
