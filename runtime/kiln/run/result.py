"""Writes a finished run's model: the best weights, or the last."""

import errno
import os
import re
import shutil
from typing import Any

from safetensors import SafetensorError
from torch import nn

from kiln.checkpoints.packing import unpack
from kiln.checkpoints.state import load_weights
from kiln.checkpoints.store import Snapshot, Store, flush
from kiln.engine.logbook import Logbook
from kiln.run.folder import MODEL, SETTINGS, WEIGHTS, RunFolder
from kiln.tasks import Task


def better_checkpoint(store: Store, log: Logbook) -> Snapshot | None:
    """None if the weights of the last step are the best that there are."""
    if not log.progress.validations_since_best:
        return None
    name = next(store.whole(store.by_score(), log.stream.emit), None)
    return store.read(name) if name else None


def metrics_of(snapshot: Snapshot) -> dict[str, Any]:
    return unpack(snapshot.state["progress"], {})["metrics"]


def save_result(folder: RunFolder, task: Task, model: nn.Module, best: Snapshot | None) -> None:
    if best:
        load_weights(model, best.tensors["model"])
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.cpu().contiguous()  # safetensors refuses the channels-last layout
    partial = folder.path / ".model.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        task.save_model(model, partial)
        for path in partial.rglob("*"):
            if path.is_file():
                shutil.copymode(folder.path / SETTINGS, path)  # safetensors ignores the umask
                flush(path)
        names = sorted(os.listdir(partial))  # noqa: PTH208
        for name in names:
            if (partial / name).is_dir():
                shutil.rmtree(folder.path / name, ignore_errors=True)
            (partial / name).replace(folder.path / name)
    except (OSError, SafetensorError) as error:
        failure = error if isinstance(error, OSError) else _as_os_error(error)
        raise OSError(failure.errno, failure.strerror, str(folder.path / WEIGHTS)) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    folder.write_json(MODEL, {"task": "own"} | task.describe() | {"files": names})


def _as_os_error(error: SafetensorError) -> OSError:
    number = re.search(r"(?:os error|code:) (\d+)", str(error))
    return OSError(int(number[1]), os.strerror(int(number[1]))) if number else OSError(errno.EIO, str(error))
