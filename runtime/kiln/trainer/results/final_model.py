"""Writes a finished run's model, and checks that it is the model that was trained."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.loading.batch import Batch, map_tensors
from kiln.data.loading.loader import read_batch
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.seeds import random_state_kept
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError, KilnError
from kiln.observe.events import Noted, Warned
from kiln.observe.stream import Stream
from kiln.ownership import files_below, result_paths
from kiln.run_files import MODEL, WEIGHTS, WRITTEN
from kiln.rundir.folder import RunFolder
from kiln.tasks import Task
from kiln.tasks.freeze import release_norms
from kiln.tasks.models.probing import MOST_DRIFT, drift, in_fp32
from kiln.tasks.task import overrides, source_of
from kiln.utils.atomic import fsync
from kiln.utils.phases import phase

_COMPARED_SAMPLES = 2


class ResultSaver:
    """Only rank 0 uses it."""

    def __init__(self, folder: RunFolder, task: Task, device: str) -> None:
        self._folder, self._task, self._device = folder, task, device
        self._batch: Batch | None = None
        self._untrained: Tensor | None = None

    @phase("trying to save")
    def prepare(self, model: nn.Module) -> None:
        """Before the first step, and before a checkpoint is restored."""
        with random_state_kept():
            with self._scratch() as scratch:
                self._task.try_saving(model, scratch)
            if overrides(self._task, "load_model"):
                self._batch = _shortest_samples(self._task)
                self._untrained = self._outputs(model)

    @phase("saving the model")
    def save(self, model: nn.Module, stream: Stream) -> dict[str, Any]:
        """Returns the summary's keys."""
        task, folder = self._task, self._folder
        trained = None if self._untrained is None else self._outputs(model)
        release_norms(model)
        for tensor in () if task.saves_from_device else (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.cpu().contiguous()  # safetensors refuses the channels-last memory format
        with self._scratch() as partial:
            task.save_model(model, partial)
            found = self._drift(partial, trained)
            if (found is None or found > MOST_DRIFT) and task.save_in_fp32(partial):
                why = "" if found is None else f": half precision was off by {found:.0%} of what training changed"
                stream.emit(Noted(message=f"the model is saved in fp32{why}. Load it in fp32 too"))
                found = self._drift(partial, trained)
            names = sorted(os.listdir(partial))  # noqa: PTH208
            _move_in(partial, folder)
        if found is not None and found > MOST_DRIFT:
            (folder.path / MODEL).unlink(missing_ok=True)  # so that nothing takes it for a finished run
            cause = f"the model that is saved in {folder.path} is not the one that was trained: "
            cause += f"loaded again, its outputs are off by {found:.0%} of what training changed."
            raise KilnError(
                cause, "the trained weights are in checkpoints/. In your own task, check save_model and load_model."
            )
        if found is None and self._batch is not None:
            cause = "the saved model could not be compared with the trained one."
            stream.emit(
                Warned(cause=cause, fix=f"if the GPU was too full for that, run: kiln eval {folder.path} --data PATH")
            )
        folder.write_json(MODEL, {"task": "own"} | task.describe() | {"files": names})
        return {} if found is None else {"saved_model_error": round(found, 4)}

    @phase("checking the saved model")
    def _drift(self, folder: Path, trained: Tensor | None) -> float | None:
        if trained is None or self._untrained is None or (loaded := self._task.load_model(folder)) is None:
            return None
        return None if (saved := self._outputs(loaded)) is None else drift(saved, trained, self._untrained)

    def _outputs(self, model: nn.Module) -> Tensor | None:
        """None if the GPU has no room."""
        assert self._batch is not None
        try:
            with in_fp32(model, self._device):
                batch = map_tensors(lambda tensor: tensor.to(self._device, copy=True), self._batch.tensors)
                return self._task.outputs_to_compare(model, batch).float().cpu()
        except torch.cuda.OutOfMemoryError:
            return None

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        partial = self._folder.path / ".model.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)  # if the folder has vanished, the weights are still worth having
            yield partial
        except Exception as error:  # safetensors, tokenizers and torch each raise their own exception type
            if not (number := _error_number(error)):
                raise
            fix = "free some space" if number in (errno.ENOSPC, errno.EDQUOT) else "fix that"
            why = "the disk is full" if number in (errno.ENOSPC, errno.EDQUOT) else os.strerror(number)
            cause = f"cannot write the result, {self._folder.path / WEIGHTS}: {why}."
            raise KilnError(cause, f"{fix}; the same command resumes from the last checkpoint.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _shortest_samples(task: Task) -> Batch:
    source = source_of(task, task.val_set if task.val_set is not None and len(task.val_set) else task.train_set)
    order = (
        np.arange(min(len(source), _COMPARED_SAMPLES)) if (lengths := lengths_of(source)) is None else lengths.argsort()
    )
    return read_batch(source, BatchIndexes.of(order[:_COMPARED_SAMPLES].tolist()))


def _move_in(partial: Path, folder: RunFolder) -> None:
    files, earlier = files_below(partial), result_paths(folder.path)
    if clash := next((file for file in files if file not in earlier and os.path.lexists(folder.path / file)), None):
        cause = f"{folder.path} holds {clash}, which this run did not write, and its result has that name."
        raise InputError(cause, "move that away; the same command then writes the result from the last checkpoint.")
    folder.record(files)
    for file in files:
        shutil.copymode(folder.path / WRITTEN, partial / file)  # safetensors ignores the umask
        fsync(partial / file)
    for file in files:
        (folder.path / file).parent.mkdir(parents=True, exist_ok=True)
        (partial / file).replace(folder.path / file)
    folder.remove([file for file in earlier if file not in files])
    folder.write_json(WRITTEN, {"result": files})


def _error_number(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    found = re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))
    return (
        int(found[1]) if found else errno.ENOSPC if re.search("file write failed|unexpected pos", str(error)) else None
    )
