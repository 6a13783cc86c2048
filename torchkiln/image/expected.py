"""`images/expected.json`: the digest that each image must have, wherever it is built. The file is committed."""

import json
from pathlib import Path

from pydantic import ValidationError

from torchkiln.errors import InputError
from torchkiln.files import read_text, write_text
from torchkiln.image import oci
from torchkiln.image.recipe import Recipe
from torchkiln.matrix.project import Project
from torchkiln.matrix.table import Table


class Expected(Table):
    tag: str
    platform: str
    inputs: str
    """A digest of all that the image was built from."""
    digest: str
    """The manifest's digest, with gzip compression."""
    image_id: str
    """The configuration's digest, which is the same with any compression."""
    layers: dict[str, str]
    """Each layer's hash, by its name and inputs: most stay the same when the runtime changes."""

    @classmethod
    def of(cls, recipe: Recipe, image: oci.Image) -> "Expected":
        stages = [stage.tag.partition(":")[2] for stage in recipe.stages]
        return cls(
            tag=recipe.tag,
            platform=recipe.locks.platform,
            inputs=recipe.last.digest,
            digest=image.digest,
            image_id=image.id,
            layers={stage: blob.diff_id for stage, blob in zip(stages, image.blobs[-len(stages) :], strict=True)},
        )


class _File(Table):
    format: int
    images: list[Expected]


def path(project: Project) -> Path:
    return project.images / "expected.json"


def read(project: Project) -> dict[tuple[str, str], Expected]:
    """By tag and platform."""
    if not path(project).exists():
        return {}
    try:
        images = _File.model_validate_json(read_text(path(project))).images
    except ValidationError as error:
        raise InputError(
            f"{path(project)} cannot be read: {error.errors()[0]['msg']}.", "restore it from git, or delete it."
        ) from None
    return {(image.tag, image.platform): image for image in images}


def record(project: Project, expected: Expected) -> None:
    images = read(project) | {(expected.tag, expected.platform): expected}
    document = _File(format=1, images=[images[key] for key in sorted(images)])
    write_text(path(project), json.dumps(document.model_dump(), indent=2) + "\n")
