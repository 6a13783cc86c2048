"""Adds the sinks that monitor a run."""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

from kiln.data.vision.dataset import stores_of
from kiln.observe.forwarding.forwarder import Forwarder
from kiln.observe.monitor import Monitor
from kiln.observe.serving import serve_metrics
from kiln.observe.stream import Stream
from kiln.run_files import EVENTS, MEMORY_SUMMARY, SETTINGS, TENSORBOARD, WANDB, WANDB_RUN
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.system.environment.platform_disks import find_platform
from kiln.system.machine.gpu_monitor import GpuMonitor
from kiln.system.machine.info import Machine
from kiln.tasks import Task
from kiln.trainer.memory_summary import gpu_memory, memory_summary
from kiln.trainer.results.bottleneck import advice_for_data

_FORWARDING = "kiln.observe.forwarding"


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
    gauges = held.enter_context(closing(GpuMonitor(gpus)))
    if serves:
        serve_metrics(stream, gauges, folder.path, settings.metrics_address, serves)
    if is_global_zero:
        monitor = Monitor(
            stream.emit,
            gauges,
            own_card=gpus[machine.index_of(settings.device)].uuid if gpus and settings.device != "cpu" else None,
            gpu_memory=gpu_memory,
            more_data=advice_for_data,
            on_crowding=lambda: leave_memory_summary(folder, "The container's memory was nearly full."),
            stored_images=lambda: sum(store.seen for store in stores_of(task.train_set, task.val_set)),
        )
        stream.add(monitor)
        return monitor.gpu_utilization
    return lambda: None


def forward(stream: Stream, folder: RunFolder, settings: Settings, *, step: int, has_work: bool = True) -> None:
    """Forwards events to TensorBoard and W&B. `step` is the step that the run resumes from."""
    path = folder.path.absolute()
    if settings.dry_run or not (events := path / EVENTS).exists():
        return
    if settings.tensorboard:
        function = f"{_FORWARDING}.to_tensorboard:forward"
        stream.add(Forwarder(stream.emit, "TensorBoard", function, events, str(path / TENSORBOARD), step))
        _show_to_platform(path)
    if settings.wandb:
        entity, _, project = settings.wandb.rpartition("/")
        known = folder.read(WANDB_RUN).get("id")
        run_id = known or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        folder.write_json(WANDB_RUN, {"id": run_id})
        name = os.environ.get("WANDB_NAME") or path.name
        identity = {"id": run_id, "project": project, "entity": entity or None, "name": name}
        arguments = str(path / WANDB), identity | {"config": folder.read(SETTINGS)}, has_work
        stream.add(Forwarder(stream.emit, "W&B", f"{_FORWARDING}.to_wandb:forward", events, *arguments))


def _show_to_platform(run: Path) -> None:
    """A link, so that the curves stay with the run on its persistent disk."""
    if (site := find_platform()) and site.tensorboard and not run.resolve().is_relative_to(site.tensorboard.resolve()):
        with suppress(OSError):
            site.tensorboard.mkdir(exist_ok=True)
            links = (site.tensorboard / (run.name + (f"-{number}" if number > 1 else "")) for number in count(1))
            link = next(
                link for link in links if not os.path.lexists(link) or link.resolve() == (run / TENSORBOARD).resolve()
            )
            link.symlink_to(run / TENSORBOARD)


def leave_memory_summary(folder: RunFolder, occasion: str) -> None:
    with suppress(Exception):  # memory is short, and this must not hide the original error
        folder.write(MEMORY_SUMMARY, memory_summary(occasion).encode(errors="replace"))
