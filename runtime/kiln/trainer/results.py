"""A finished run's results: the weights that it keeps, the check that they are saved, and its summary."""

import base64
import errno
import io
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from kiln.checkpoints.store import TrainState, unpack
from kiln.console import phase
from kiln.data.batch import Batch, map_tensors, random_state_kept
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes, lengths_of
from kiln.errors import InputError, KilnError
from kiln.files import fsync
from kiln.observe.events import Event, Noted, Stream, Validated, Warned
from kiln.observe.monitor import bottleneck
from kiln.plan import Plan
from kiln.run_files import FORMAT, MISTAKES, MODEL, SUMMARY, WEIGHTS, WRITTEN, files_below, result_paths
from kiln.rundir.folder import RunFolder
from kiln.signals import Paused, Stopped
from kiln.tasks import Task
from kiln.tasks.models.layers import MOST_DRIFT, drift, in_fp32, release_norms
from kiln.tasks.task import SamplePreview, overrides, release_checkpointing, source_of
from kiln.trainer.device import is_from_cuda, peak_memory_bytes
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation import evaluate, unscored_test_warning
from kiln.trainer.progress import CheckpointManager, MetricsLogger, StepCoordinator
from kiln.trainer.schedule import TrainSchedule

_DRY_RUN_BATCHES = 2

_THUMBNAIL = (160, 160)
_MAX_CHARACTERS = 600

_COMPARED_SAMPLES = 2


def bottleneck_of(plan: Plan, waiting: float, gpu_utilization: float | None = None) -> dict[str, object]:
    advice = {"data": advice_for_data(plan), "host": _for_host(plan), "compute": _for_compute(plan)}
    return bottleneck(waiting, gpu_utilization, advice, on_gpu=plan.device.value != "cpu")


def advice_for_data(plan: Plan) -> str:
    if not plan.workers.is_auto:
        return "raise --workers, or leave it at auto"
    if not plan.data_on_device.value and not plan.data_on_device.is_auto:
        return "leave --data-on-device at auto"
    if not plan.pixel_cache.value and not plan.pixel_cache.is_auto and not plan.data_on_device.value:
        return "leave --pixel-cache at auto"
    if plan.readers.value == "threads" and plan.workers.value >= 4 and not plan.readers.is_auto:
        return "leave --readers at auto; otherwise put the data on a local disk, or rent more CPUs"
    return "raise --workers if CPUs are idle; otherwise put the data on a local disk, or rent more CPUs"


def _for_host(plan: Plan) -> str:
    graphs = plan.cuda_graphs
    if graphs.value:
        return "raise --batch-size, or rent a faster CPU"
    if not graphs.is_auto:
        return "leave --cuda-graphs at auto"
    return f"raise --batch-size, or keep `.item()` and `.cpu()` out of the step; CUDA graphs are off: {graphs.reason}"


def _for_compute(plan: Plan) -> str:
    if plan.device.value == "cpu":
        return "use a GPU"
    if plan.precision.value == "fp32" and not plan.precision.is_auto:
        return "leave --precision at auto"
    if plan.gradient_checkpointing.value:
        return "use a GPU with more memory, to avoid gradient checkpointing"
    if not plan.compile.value and not plan.compile.is_auto:
        return "leave --compile at auto"
    return "try a larger --batch-size; otherwise use more GPUs, or a faster one"


def load_kept_weights(
    engine: Engine, checkpointer: CheckpointManager, log: MetricsLogger, *, best: bool
) -> tuple[int, dict[str, Any]]:
    """On every rank. Returns their step and their validation results."""
    store, state = checkpointer.writer.store, log.state

    def read_better() -> tuple[int, dict[str, Any], dict[str, Any]] | None:
        checkpointer.writer.wait()
        names = store.by_score() if best and state.validations_since_best else []
        if not (name := next(store.verified(names, log.stream.emit), None)):
            return None
        kept = store.read(name)
        return kept.step, unpack(kept.state["progress"], {})["metrics"], kept.validated_weights

    if better := engine.strategy.run_on_rank_zero(read_better):
        checkpointer.load_weights(better[2])
        return better[:2]
    if engine.ema:
        engine.ema.apply_permanently()
    return state.steps, state.metrics


def score_test_set(
    engine: Engine, schedule: TrainSchedule, coordinator: StepCoordinator, stream: Stream
) -> dict[str, Any]:
    """The summary's keys."""
    if (dataset := engine.task.test_set) is None or not len(dataset):
        return {}
    engine.device.seed(schedule.sampler.seed)
    size, batches = schedule.sampler.batch_size, slice(_DRY_RUN_BATCHES if schedule.is_dry_run else None)
    try:
        with closing(engine.device.loader()) as loader:
            found = evaluate(
                engine, dataset, loader, batch_size=size, before_batch=coordinator.before_step, batches=batches
            )
    except Exception as error:
        if engine.strategy.world_size > 1 or is_from_cuda(error):  # the other ranks, or the GPU, could not go on
            raise
        stream.emit(unscored_test_warning(error))  # the model is still worth saving
        return {}
    return {f"test_{name}": value for name, value in ({"samples": found.samples} | found.results).items()}


def undefined_goal_warning(state: TrainState) -> Warned | None:
    if math.isfinite(state.metrics.get(state.metric or "", 0)):
        return None
    cause = f"val_{state.metric} is not a number, so the validation loss has chosen the weights."
    return Warned(cause=cause, fix="choose another --metric; AUC needs both classes, and a correlation varied values.")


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


def summarize(
    task: Task,
    progress: TrainState,
    plan: Plan,
    *,
    out: Path,
    seconds: float,
    ending: BaseException | None,
    gpu_utilization: float | None,
) -> dict[str, Any]:
    token_seconds = progress.tokens and progress.train_seconds - progress.seconds_before_tokens
    return {
        "format": FORMAT,
        **_outcome(ending),
        "steps": progress.steps,
        "train_samples": len(task.train_set),
        "val_samples": 0 if task.val_set is None else len(task.val_set),
        "skipped": len(progress.unreadable) + (task.selection.skipped if task.selection else 0),
        **{f"val_{name}": value for name, value in ({"loss": None, "accuracy": None} | progress.metrics).items()},
        "metric": progress.metric and f"val_{progress.metric}",
        "samples_per_second": round(progress.samples / progress.train_seconds, 2) if progress.train_seconds else None,
        **({"tokens_per_second": round(progress.tokens / token_seconds, 1)} if token_seconds else {}),
        "data_wait_seconds": round(progress.data_wait_seconds, 3),
        "limit": bottleneck_of(plan, min(1, progress.data_wait_seconds / progress.train_seconds), gpu_utilization)
        if progress.train_seconds
        else None,
        "peak_memory_bytes": peak_memory_bytes(),
        "seconds": round(seconds, 3),
        "out": str(out),
        "plan": plan.to_json(),
    }


def compared_answers(before: dict[str, str], after: dict[str, str]) -> list[dict[str, str]]:
    return [
        {"prompt": prompt, "before": before[prompt], "after": after[prompt]} for prompt in after if prompt in before
    ]


def _outcome(ending: BaseException | None) -> dict[str, Any]:
    if ending is None:
        return {"status": "done"}
    if isinstance(ending, Paused):
        return {"status": "stopped", "time_limit": True}
    if isinstance(ending, Stopped):
        return {"status": "stopped", "signal": ending.signal_number}
    if isinstance(ending, KeyboardInterrupt):
        return {"status": "stopped"}
    cause = ending.cause if isinstance(ending, KilnError) else f"{type(ending).__name__}: {ending}"
    return {"status": "failed", "error": cause}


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
        release_checkpointing(model)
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
