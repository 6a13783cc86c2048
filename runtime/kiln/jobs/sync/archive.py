"""The saves (uploaded snapshots of a run) at a bucket URL.

Each save has a unique name, and is valid once its index is uploaded. No object is ever overwritten, so machines need
no lock and no conditional write, which OSS lacks.
"""

import json
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from kiln.checkpoints.directory import CheckpointDir
from kiln.errors import InputError
from kiln.run_files import CHECKPOINTS, FORMAT, SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.storage.bucket import Bucket, Gone

INDEX = "save.json"
_START = "run-"
_STEPS_KEPT = 2


class Stage(IntEnum):
    SAVED = 0
    VALIDATED = 1
    ENDED = 2
    DONE = 3


class Position(NamedTuple):
    """How far a run has progressed. A greater position is newer."""

    generation: int
    step: int
    stage: Stage

    @classmethod
    def of_folder(cls, folder: RunFolder, generation: int) -> "Position":
        # The summary first: it is written after the last checkpoint.
        status, checkpoints = folder.read(SUMMARY).get("status"), CheckpointDir(folder.path / CHECKPOINTS)
        newest = "".join(checkpoints.names()[:1])
        stage = Stage.DONE if status == "done" else Stage.ENDED if status else Stage(newest.endswith("validated"))
        return cls(generation, int(newest.split("-")[1]) if newest else 0, stage)

    @classmethod
    def of_key(cls, key: str) -> "Position | None":
        found = re.match(rf"{_START}(\d+)/step-(\d+)-({'|'.join(Stage.__members__).lower()})-[\w-]+/", key)
        return cls(int(found[1]), int(found[2]), Stage[found[3].upper()]) if found else None

    def new_name(self) -> str:
        own = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        return f"{_START}{self.generation:04}/step-{self.step:010}-{self.stage.name.lower()}-{own}"


@dataclass(frozen=True)
class Save:
    position: Position
    name: str
    bucket: Bucket

    @cached_property
    def index(self) -> dict[str, Any]:
        """`identity`, `facts`, and `files`: by path in the run's folder, each with `key`, `bytes` and `sha256`."""
        try:
            document = json.loads(self.bucket.read(f"{self.name}/{INDEX}"))
            if document["format"] != FORMAT:
                cause = f"{self.bucket.address} has format {document['format']}, and this version reads {FORMAT}."
                raise InputError(cause, "use a newer image.")
            files = {
                path: {key: file[key] for key in ("key", "bytes", "sha256")} for path, file in document["files"].items()
            }
            return {"identity": document["identity"], "facts": document["facts"], "files": files}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Gone(f"its {INDEX} cannot be read", "") from None


def holds_run(bucket: Bucket) -> bool:
    return bool(bucket.list(_START))


class Archive:
    """The bucket's saves at the moment of listing."""

    def __init__(self, bucket: Bucket, damaged: list[str], generation: int | None = None) -> None:
        self.bucket, self.listing = bucket, bucket.list(_START if generation is None else f"{_START}{generation:04}/")
        found = (
            Save(position, key.removesuffix(f"/{INDEX}"), bucket)
            for key in self.listing
            if key.count("/") == 2 and key.endswith(f"/{INDEX}") and (position := Position.of_key(key))
        )
        self.saves = sorted(
            (save for save in found if save.name not in damaged), key=lambda save: (save.position, save.name)
        )
        """The newest last."""

    @property
    def last_generation(self) -> int:
        return max((position.generation for key in self.listing if (position := Position.of_key(key))), default=0)

    def holds(self, file: dict[str, Any]) -> bool:
        return file["key"] in self.listing and self.listing[file["key"]].bytes == file["bytes"]

    def prune(self, generation: int, identity: str) -> None:
        """Deletes only saves older than this run's two newest steps. Other generations are never touched."""
        saves = [save for save in self.saves if save.position.generation == generation]
        steps = sorted({save.position.step for save in saves if save.index["identity"] == identity})[-_STEPS_KEPT:]
        kept = [save for save in saves if save.position.step >= steps[0] or save.index["identity"] != identity]
        needed = {file["key"] for save in kept for file in save.index["files"].values()}
        needed |= {f"{save.name}/{INDEX}" for save in kept}

        def is_behind(key: str, step: int = steps[0]) -> bool:
            position = Position.of_key(key)
            return bool(position and position.generation == generation and position.step < step and key not in needed)

        for key in sorted(filter(is_behind, self.listing), key=lambda key: not key.endswith(f"/{INDEX}")):
            with suppress(Gone):
                self.bucket.delete(key)
        self.bucket.abort_uploads(_START, lambda key: is_behind(key, steps[-1]))
