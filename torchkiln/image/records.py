"""The committed records of digests: `images/expected.json` for builds, and `images/digests.json` for pushes."""

from pathlib import Path
from typing import Literal

from torchkiln.image.oci import OciImage
from torchkiln.image.recipe import Recipe
from torchkiln.image.step import Step
from torchkiln.matrix.project import Project
from torchkiln.matrix.table import Table, read_json, write_json

EXPECTED_FILE, _PUSHED_FILE = "expected.json", "digests.json"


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
    def of(cls, recipe: Recipe, image: OciImage) -> "ExpectedImage":
        names = layer_names(recipe.final_step)
        return cls(
            tag=recipe.tag,
            platform=recipe.locks.platform,
            inputs=recipe.final_step.digest,
            digest=image.digest,
            image_id=image.id,
            layers={name: blob.diff_id for name, blob in zip(names, image.blobs[-len(names) :], strict=True)},
        )

    def cell_layers(self, recipe: Recipe) -> ExpectedLayers:
        layers = {name: self.layers[name] for name in layer_names(recipe.cell_step)}
        return ExpectedLayers(tag=self.tag, platform=self.platform, inputs=recipe.cell_step.digest, layers=layers)


class _ExpectedFile(Table):
    format: Literal[1, 2]
    """Format 1 has only whole images."""
    images: list[ExpectedImage | ExpectedLayers]


def layer_names(image: Step) -> list[str]:
    return [stage.tag.partition(":")[2] for stage in image.stages]


def read_expected(project: Project) -> dict[tuple[str, str], ExpectedLayers]:
    """By tag and platform."""
    file = project.images / EXPECTED_FILE
    images = read_json(file, _ExpectedFile).images if file.exists() else ()
    return {(image.tag, image.platform): image for image in images}


def record_expected(project: Project, expected: ExpectedLayers) -> None:
    records = read_expected(project) | {(expected.tag, expected.platform): expected}
    write_json(project.images / EXPECTED_FILE, _ExpectedFile(format=2, images=[records[k] for k in sorted(records)]))


class PushedImage(Table):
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


class _PushedFile(Table):
    format: Literal[1]
    images: list[PushedImage]


def read_pushed(project: Project, file: Path | None = None) -> list[PushedImage]:
    """The latest push comes last. `file` is another's record, such as a release's, to read instead."""
    own = project.images / _PUSHED_FILE
    return read_json(file or own, _PushedFile).images if file or own.exists() else []


def record_pushed(project: Project, pushed: PushedImage) -> None:
    images = [*(other for other in read_pushed(project) if other.reference != pushed.reference), pushed]
    write_json(project.images / _PUSHED_FILE, _PushedFile(format=1, images=images))
