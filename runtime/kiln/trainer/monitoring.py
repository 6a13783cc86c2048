"""Adds the sinks that monitor a run, and warns of settings that cannot take effect."""

import gc
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache

import torch
from torch import Tensor

from kiln.data.vision.dataset import stores_of
from kiln.errors import size
from kiln.observe.events import Stream, Warned
from kiln.observe.monitor import GpuMemory, Monitor, serve_metrics
from kiln.run_files import MEMORY_SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings, flag_of
from kiln.system.machine import Machine
from kiln.system.usage import GpuMonitor, own_memory_bytes, read_usage
from kiln.tasks import Task
from kiln.tasks.task import overrides
from kiln.trainer.results import advice_for_data
from kiln.trainer.schedule import TrainSchedule

_KINDS_SHOWN = 20


def gpu_memory() -> GpuMemory | None:
    """From the allocator's statistics, so nothing waits for the GPU."""
    if not torch.cuda.is_initialized() or not (stats := torch.cuda.memory_stats_as_nested_dict()):
        return None
    return GpuMemory(
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        peak_bytes=stats["allocated_bytes"]["all"]["peak"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        limit_bytes=torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory,
        graph_bytes=_graph_bytes(stats["reserved_bytes"]["all"]["allocated"], stats["reserved_bytes"]["all"]["freed"]),
    )


@lru_cache(maxsize=1)
def _graph_bytes(ever_reserved: int, ever_released: int) -> int:
    """A snapshot is slow, so it is taken only when the reservations have changed."""
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if tuple(each.get("segment_pool_id", (0, 0))) != (0, 0))


def memory_summary(occasion: str) -> str:
    usage = read_usage()
    lines = [
        occasion,
        "",
        f"container: {size(usage.memory_bytes)} of {size(usage.memory_limit_bytes)}",
        f"this process: {size(own_memory_bytes())}",
        f"shared memory: {size(usage.shm_bytes)} of {size(usage.shm_limit_bytes)}",
    ]
    if gpu := gpu_memory():
        lines.append(f"GPU: {size(gpu.allocated_bytes)} in tensors, {size(gpu.reserved_bytes)} reserved")
    lines += ["", "The largest tensors that Python holds. Many of one shape suggest a leak.", *_largest_tensors()]
    return "\n".join([*lines, "", torch.cuda.memory_summary() if gpu else ""])


def _largest_tensors() -> list[str]:
    counts: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of torch's deprecated objects warn when they are looked at
        for tensor in gc.get_objects():
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                kind = f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} on {tensor.device}"
                counts[kind] += 1
                totals[kind] += tensor.nbytes
    return [f"{size(total):>10}  {counts[kind]:>6,} × {kind}" for kind, total in totals.most_common(_KINDS_SHOWN)]


def watch_machine(
    stream: Stream,
    folder: RunFolder,
    settings: Settings,
    machine: Machine,
    held: ExitStack,
    task: Task,
    *,
    is_global_zero: bool,
) -> Callable[[], float | None]:
    """Rank 0 takes the readings, and each node's first rank serves its metrics. Returns a getter of GPU utilization."""
    serves = settings.metrics_port if os.environ.get("LOCAL_RANK", "0") in ("", "0") else None
    if not (is_global_zero or serves):
        return lambda: None
    gpus = () if settings.device == "cpu" and not serves else machine.gpus
    gpu_monitor = held.enter_context(closing(GpuMonitor(gpus)))
    if serves:
        serve_metrics(stream, gpu_monitor, folder.path, settings.metrics_address, serves)
    if is_global_zero:
        monitor = Monitor(
            stream.emit,
            gpu_monitor,
            gpu_uuid=gpus[machine.index_of(settings.device)].uuid if gpus and settings.device != "cpu" else None,
            gpu_memory=gpu_memory,
            data_advice=advice_for_data,
            on_memory_pressure=lambda: leave_memory_summary(folder, "The container's memory was nearly full."),
            stored_images=lambda: sum(store.seen for store in stores_of(task.train_set, task.val_set)),
        )
        stream.add(monitor)
        return monitor.gpu_utilization
    return lambda: None


def leave_memory_summary(folder: RunFolder, occasion: str) -> None:
    with suppress(Exception):  # memory is short, and this must not hide the original error
        folder.write(MEMORY_SUMMARY, memory_summary(occasion).encode(errors="replace"))


def idle_settings(task: Task, schedule: TrainSchedule, settings: Settings) -> Iterator[Warned]:
    def given(*names: str) -> list[str]:
        return [flag_of(name) for name in names if getattr(settings, name) != getattr(Settings, name)]

    if task.val_set is None or not len(task.val_set):
        for flag in given("patience", "eval_every", "metric"):
            yield Warned(cause=f"{flag} has no effect without validation.", fix="give the task a val_set.")
    elif (
        settings.patience and not isinstance(settings.eval_every, str) and schedule.validations <= settings.patience + 1
    ):
        count = "once" if schedule.validations == 1 else f"{schedule.validations} times"
        cause = f"--patience {settings.patience} cannot stop this run early, since it validates only {count}."
        yield Warned(cause=cause, fix=f"validate more often, as with --eval-every {max(1, schedule.steps // 10)}.")
    if given("lora_rank") and not settings.lora:
        yield Warned(cause="--lora-rank has no effect without --lora, so all weights are trained.", fix="add --lora.")
    if overrides(task, "build_scheduler"):
        for flag in given("schedule", "warmup", "warmup_steps"):
            yield Warned(cause=f"{flag} has no effect on a task that has its own build_scheduler.", fix="drop it.")
