"""Writes a finished run's model."""

import errno
import os
import re
import shutil
from pathlib import Path

from torch import nn

from kiln.errors import InputError, KilnError
from kiln.ownership import files_below, result_paths
from kiln.run_files import MODEL, WEIGHTS, WRITTEN
from kiln.rundir.folder import RunFolder
from kiln.tasks import Task
from kiln.tasks.freeze import release_norms
from kiln.utils.atomic import fsync
from kiln.utils.phases import phase


@phase("saving the model")
def save_result(folder: RunFolder, task: Task, model: nn.Module) -> None:
    release_norms(model)
    for tensor in () if task.saves_from_device else (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.cpu().contiguous()  # safetensors refuses the channels-last memory format
    partial = folder.path / ".model.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)  # if the folder has vanished, the weights are still worth having
        task.save_model(model, partial)
        names = sorted(os.listdir(partial))  # noqa: PTH208
        _move_in(partial, folder)
    except Exception as error:  # safetensors, tokenizers and torch each raise their own exception type
        if not (number := _error_number(error)):
            raise
        fix = "free some space" if number in (errno.ENOSPC, errno.EDQUOT) else "fix that"
        why = "the disk is full" if number in (errno.ENOSPC, errno.EDQUOT) else os.strerror(number)
        cause = f"cannot write the result, {folder.path / WEIGHTS}: {why}."
        raise KilnError(cause, f"{fix}; the same command resumes from the last checkpoint.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    folder.write_json(MODEL, {"task": "own"} | task.describe() | {"files": names})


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
