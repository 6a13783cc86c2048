"""A folder of checkpoints. Each is written atomically, with its checksums."""

import json
import shutil
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from kiln.checkpoints.directory import STATE, SUMS, CheckpointDir, digest_of
from kiln.checkpoints.tensor_file import write_tensors
from kiln.errors import InputError
from kiln.run_files import FORMAT
from kiln.utils.atomic import atomic_write

_PARTIAL = ".partial"
EMA = "ema"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    tensors: dict[str, dict[str, Tensor]]
    """By file and by key; on the CPU, and shared with nothing."""
    state: dict[str, Any]
    score: list[float] | None = None
    """The validation score at this step; higher is better."""

    @property
    def validated_weights(self) -> dict[str, Tensor]:
        """With --ema, these are the average."""
        return self.tensors["model"] | self.tensors.get(EMA, {})

    @property
    def name(self) -> str:
        return f"step-{self.step:010}" + ("" if self.score is None else "-validated")


class CheckpointStore(CheckpointDir):
    def read(self, name: str) -> Checkpoint:
        document = json.loads((self.folder / name / STATE).read_bytes())
        if document["format"] != FORMAT:
            cause = f"{self.folder / name} has format {document['format']}, and this version reads {FORMAT}."
            raise InputError(cause, "use a newer image.")
        tensors = {
            path.stem: safetensors.torch.load_file(path) for path in (self.folder / name).glob("[!.]*.safetensors")
        }
        return Checkpoint(step=document["step"], tensors=tensors, state=document["state"], score=document["score"])

    def write(self, snapshot: Checkpoint) -> None:
        with atomic_write(self.folder / snapshot.name, partial=_PARTIAL) as partial:
            partial.mkdir(parents=True)
            document = {"format": FORMAT, "step": snapshot.step, "score": snapshot.score, "state": snapshot.state}
            (partial / STATE).write_text(json.dumps(document))
            sums = {STATE: digest_of(partial / STATE)}
            for stem, tensors in snapshot.tensors.items():
                sums[f"{stem}.safetensors"] = write_tensors(tensors, partial / f"{stem}.safetensors")
            (partial / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())))

    def replace(self, snapshot: Checkpoint) -> None:
        """Replaces the checkpoints of its step, so that one is intact at every moment. `snapshot` has no score."""
        plain, validated = snapshot.name, f"{snapshot.name}-validated"
        if plain in self.names() and validated not in self.names():
            (self.folder / plain).rename(self.folder / validated)
        self._remove(plain)
        self.write(snapshot)
        self._remove(validated)

    def prune(self, keep: int) -> None:
        names = self.names()
        for name in set(names) - {*names[:keep], *self.by_score()[:1]}:
            self._remove(name)

    def _remove(self, name: str) -> None:
        if (self.folder / name).exists():
            shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)
            # Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
            shutil.rmtree((self.folder / name).rename(self.folder / _PARTIAL))
