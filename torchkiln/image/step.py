"""One build step: a Dockerfile, its context, and the images that it starts from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torchkiln import digests
from torchkiln.clients.store import Store
from torchkiln.lock.entries import Entry

STAGES = "torchkiln-stage"
# Every file's time, and the image's: 2024-01-01.
EPOCH = 1704067200


@dataclass(frozen=True)
class Derived:
    """A file that the host generates from locked files."""

    recipe: str
    """Stands for `write` in the step's digest: change it when `write` gives different bytes."""
    sources: tuple[Entry, ...]
    write: Callable[[Store, Path], None]


ContextFile = bytes | Entry | Derived


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    dockerfile: str
    files: Mapping[str, ContextFile] = field(default_factory=dict)
    images: Mapping[str, "Step | str"] = field(default_factory=dict)
    """By build argument."""
    keep: bool = False
    """Later builds start here. The other steps' images are removed once they have been used."""
    foreign_base: str = ""
    """The identity of an image that the step starts from and that no step made."""

    @cached_property
    def digest(self) -> str:
        files = {path: _identity(file) for path, file in self.files.items()}
        return digests.of_value([self.dockerfile, files, self.arguments, self.foreign_base])

    @property
    def tag(self) -> str:
        return f"{STAGES}:{self.name}-{self.digest[:20]}"

    @property
    def arguments(self) -> dict[str, str]:
        return {name: image if isinstance(image, str) else image.tag for name, image in self.images.items()}

    @property
    def needs(self) -> list["Step"]:
        return [image for image in self.images.values() if isinstance(image, Step)]

    @property
    def stages(self) -> list["Step"]:
        """The steps that make this image's layers, from the bottom up."""
        return [stage for step in self.in_order() if isinstance(stage := step.images.get("STAGE"), Step)]

    @property
    def downloads(self) -> list[Entry]:
        found: list[Entry] = []
        for file in self.files.values():
            if not isinstance(file, bytes):
                found += file.sources if isinstance(file, Derived) else [file]
        return found

    def in_order(self, skip: Callable[["Step"], bool] = lambda step: False) -> list["Step"]:
        """This step and its dependencies, in build order. Skipping a step also skips what only it needs."""
        ordered: dict[Step, bool] = {}

        def visit(step: Step) -> None:
            if step not in ordered:
                wanted = not skip(step)
                for need in step.needs if wanted else ():
                    visit(need)
                ordered[step] = wanted

        visit(self)
        return [step for step, wanted in ordered.items() if wanted]


def _identity(file: ContextFile) -> object:
    if isinstance(file, bytes):
        return digests.of_bytes(file)
    if isinstance(file, Derived):
        return [file.recipe, sorted(source.sha256 for source in file.sources)]
    return file.sha256
