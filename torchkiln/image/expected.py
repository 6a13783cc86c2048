"""`images/expected.json`: the digests that each image must have, wherever it is built. The file is committed."""

import json
from pathlib import Path
from typing import Literal

from torchkiln.files import write_text
from torchkiln.image import oci
from torchkiln.image.recipe import Recipe
from torchkiln.image.step import Step
from torchkiln.matrix.project import Project
from torchkiln.matrix.table import Table, read_json


class ExpectedLayers(Table):
    """The cell's layers, which stay the same when the runtime, the user's code or the image's variables change."""

    tag: str
    platform: str
    inputs: str
    """A digest of all that the layers were built from."""
    layers: dict[str, str]
    """Each layer's hash, by its name and inputs."""


class ExpectedImage(ExpectedLayers):
    """A whole image."""

    digest: str
    """The manifest's digest, with gzip compression."""
    image_id: str
    """The configuration's digest, which is the same with any compression."""

    @classmethod
    def of(cls, recipe: Recipe, image: oci.Image) -> "ExpectedImage":
        names = layer_names(recipe.last)
        return cls(
            tag=recipe.tag,
            platform=recipe.locks.platform,
            inputs=recipe.last.digest,
            digest=image.digest,
            image_id=image.id,
            layers={name: blob.diff_id for name, blob in zip(names, image.blobs[-len(names) :], strict=True)},
        )

    def of_the_cell(self, recipe: Recipe) -> ExpectedLayers:
        layers = {name: self.layers[name] for name in layer_names(recipe.of_the_cell)}
        return ExpectedLayers(tag=self.tag, platform=self.platform, inputs=recipe.of_the_cell.digest, layers=layers)


class _File(Table):
    format: Literal[1, 2]
    """Format 1 has only whole images."""
    images: list[ExpectedImage | ExpectedLayers]


def layer_names(image: Step) -> list[str]:
    return [stage.tag.partition(":")[2] for stage in image.stages]


def path(project: Project) -> Path:
    return project.images / "expected.json"


def read(project: Project) -> dict[tuple[str, str], ExpectedLayers]:
    """By tag and platform."""
    images = read_json(path(project), _File).images if path(project).exists() else ()
    return {(image.tag, image.platform): image for image in images}


def record(project: Project, expected: ExpectedLayers) -> None:
    records = read(project) | {(expected.tag, expected.platform): expected}
    document = _File(format=2, images=[records[key] for key in sorted(records)])
    write_text(path(project), json.dumps(document.model_dump(), indent=2) + "\n")
