"""Keeps the confusion matrix and the worst mistakes of the weights that the run will save."""

import base64
import io

from PIL import Image

from kiln.observe.events import Event, Validated
from kiln.run_files import MISTAKES, SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.tasks import Task
from kiln.tasks.task import SamplePreview

_THUMBNAIL = (160, 160)
_MAX_CHARACTERS = 600


class MisclassifiedFile:
    def __init__(self, folder: RunFolder, task: Task, *, keep: str) -> None:
        self._folder, self._task, self._keep = folder, task, keep

    def handle(self, event: Event) -> None:
        if isinstance(event, Validated) and event.confusion and (event.is_best or self._keep == "last"):
            if (self._folder.path / MISTAKES).exists() and "confusion" not in self._folder.read(MISTAKES):
                return  # it is someone else's
            classes = self._task.describe().get("classes", [])
            self._folder.write_json(MISTAKES, {"step": event.step, "classes": classes} | event.confusion)

    def close(self) -> None:
        """Finding the samples may take a pass over a table, so it is done once, and not at every validation."""
        document = self._folder.read(MISTAKES)
        bare = [each for each in document.get("worst", []) if "name" not in each]
        if bare and self._folder.read(SUMMARY).get("status") == "done":
            shown = self._task.show_val_samples([each["index"] for each in bare])
            for each, sample in zip(bare, shown, strict=True):
                each |= _stored(sample)
            self._folder.write_json(MISTAKES, document)


def _stored(sample: SamplePreview) -> dict[str, str]:
    stored = {"name": str(sample.name)} | ({"text": sample.text[:_MAX_CHARACTERS]} if sample.text else {})
    if (pixels := sample.image) is not None:
        (thumbnail := Image.fromarray(pixels).convert("RGB")).thumbnail(_THUMBNAIL)
        if (factor := _THUMBNAIL[0] // max(thumbnail.size)) > 2:  # a browser would blur a tiny one
            thumbnail = thumbnail.resize(
                (thumbnail.width * factor, thumbnail.height * factor), Image.Resampling.NEAREST
            )
        thumbnail.save(file := io.BytesIO(), "JPEG", quality=85)
        stored["jpeg"] = base64.b64encode(file.getvalue()).decode()
    return stored
