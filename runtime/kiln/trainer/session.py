"""From settings to a summary, in this process. Every check that needs no torch runs before torch is imported."""

import os
import secrets
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln.checkpoints import CheckpointDir
from kiln.console import importing, phase
from kiln.data.indexing import begin_indexing
from kiln.data.sources import data_of
from kiln.data.spec import DataSpec
from kiln.errors import InputError, MachineError
from kiln.launch.rank import script_hooks, share_of_machine, started_at
from kiln.migrations.data import stored_spec
from kiln.observe.cost import CostModel
from kiln.observe.events import Sink, Stream
from kiln.observe.forwarding import Forwarder
from kiln.plan import Measurements, make_plan
from kiln.plan.data_loading import export_plan
from kiln.run_files import CHECKPOINTS, EVENTS, MODEL, SETTINGS, TENSORBOARD, WANDB, WANDB_RUN
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.settings import Settings, flag_of
from kiln.settings.resolve import applicable_to, with_text_model
from kiln.settings.specs import CHAT
from kiln.settings.value_types import seconds_of
from kiln.signals import StopSignal
from kiln.system.checks import require_usable_machine
from kiln.system.checks.failures import explain_cuda_failure
from kiln.system.checks.gpu import allocation_failure, takes_expandable_segments
from kiln.system.environment import find_platform
from kiln.system.machine import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS, Machine

if TYPE_CHECKING:
    from kiln.tasks import Task

OLDEST_TORCH = (2, 4)
_OLDEST_TO_SHARD = (2, 6)
_FORWARDING = "kiln.observe.forwarding"
_LIBRARIES = {"metrics_port": "prometheus_client", "tensorboard": "tensorboard", "wandb": "wandb"}


def check_allocator(machine: Machine, settings: Settings) -> Machine:
    """A failure of the plan's own choice is recorded for the plan; one of the user's is an error."""
    plan = make_plan(machine, settings, Measurements())
    device, options = plan.device.value, plan.allocator.value
    if options == "default":
        return machine
    if options == EXPANDABLE_SEGMENTS and takes_expandable_segments(machine, int(device.partition(":")[2])):
        return machine
    failure = allocation_failure(device, dict.fromkeys(ALLOCATOR_VARIABLES, options))
    if failure is None:
        return machine
    if not settings.allocator:
        return replace(machine, expandable_segments_failure=failure)
    if regardless := allocation_failure(device, dict.fromkeys(ALLOCATOR_VARIABLES, "")):
        cause, fix = explain_cuda_failure(regardless, machine)
        raise MachineError(f"nothing can be allocated on {device}: {cause}.", fix)
    cause = f"the allocator options {options!r} fail on {device}: {failure}."
    raise InputError(cause, "correct them, or pass --allocator default.")


def run_training(
    settings: Settings, sinks: Sequence[Sink], *, task: "Task | None" = None, checked: Machine | None = None
) -> dict[str, Any]:
    """Without a task, it is the one that the settings describe. `checked` is a machine that has passed its check."""
    with make_stop_signal(settings).listening() as stop, script_hooks.paused():
        require_recent_torch(settings)
        check_monitoring_settings(settings)
        machine = prepare_machine(settings, out=output_dir_of(settings), checked=checked)
        is_built_in = task is None and not settings.task
        with importing() if task is None else nullcontext():
            with phase("importing PyTorch"), stop.deferred():  # an exception in its middle can abort the process
                from kiln.tasks.builtin import open_task
                from kiln.tasks.models.layers import explaining_model_errors
                from kiln.trainer.distributed import init_strategy
                from kiln.trainer.fit import fit
            stop.check()
            with phase("waiting for the other ranks"):
                strategy = init_strategy(settings)
            if task is None:
                with phase("loading the libraries and the data"):
                    task, settings = open_task(settings, resumed_spec(settings), machine)
        with explaining_model_errors(settings.model_name) if is_built_in else nullcontext():
            return fit(task, settings, machine, sinks=sinks, stop=stop, strategy=strategy)


def resumed_spec(settings: Settings) -> DataSpec | None:
    """How the run that these settings resume, if there is one, reads its data."""
    folder = RunFolder(output_dir_of(settings))
    has_weights = CheckpointDir(folder.path / CHECKPOINTS).names() or folder.read(MODEL)
    is_resumed = settings.data and has_weights and not folder.is_fresh(settings)
    return stored_spec(folder.path, settings) if is_resumed else None


@phase("finding the data")
def with_data_defaults(settings: Settings) -> Settings:
    """With the default model for the kind of data, which names the default run folder."""
    if not settings.data:
        return settings
    spec = resumed_spec(with_text_model(settings)) or resumed_spec(settings)
    found = data_of(settings, spec)
    if found.kind == "text" and (objective := begin_indexing(found, settings, spec).objective) in CHAT:
        return replace(applicable_to(found.kind, replace(settings, objective=objective)), objective=settings.objective)
    return applicable_to(found.kind, settings)


@phase("checking the machine")
def prepare_machine(settings: Settings, *, out: Path | None, checked: Machine | None = None) -> Machine:
    """This rank's share of it, with the variables set that torch reads as it starts."""
    machine = share_of_machine(checked or require_usable_machine(device=settings.device, out=out), settings.device)
    machine = check_allocator(machine, settings)
    export_plan(make_plan(machine, settings, Measurements()), machine, os.environ)
    return machine


def make_stop_signal(settings: Settings) -> StopSignal:
    return StopSignal(started_at() + seconds_of(settings.time_limit) if settings.time_limit else None)


def check_monitoring_settings(settings: Settings) -> None:
    """Checks that the monitoring flags have their libraries and valid prices."""
    for name, library in _LIBRARIES.items():
        if getattr(settings, name) and not find_spec(library):
            raise InputError(f"{flag_of(name)} needs {library}, which is not installed.", f"pip install {library}")
    CostModel.of(settings.price, settings.prices)


def forward(stream: Stream, folder: RunFolder, settings: Settings, *, step: int, has_work: bool = True) -> None:
    """Forwards events to TensorBoard and W&B. `step` is the step that the run resumes from."""
    path = folder.path.absolute()
    if settings.dry_run or not (events := path / EVENTS).exists():
        return
    if settings.tensorboard:
        function = f"{_FORWARDING}:to_tensorboard"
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
        stream.add(Forwarder(stream.emit, "W&B", f"{_FORWARDING}:to_wandb", events, *arguments))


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


def torch_release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, metadata.version("torch").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return None


def require_recent_torch(settings: Settings) -> None:
    if (release := torch_release()) is None:
        raise MachineError("torch is not installed.", "use a torchkiln image, or pip install torch.")
    version = metadata.version("torch")
    if release < OLDEST_TORCH:
        fix = "use torchkiln:2.4.1-cuda12.1-runtime or a newer image, or run your own script: train SCRIPT.py ARGS…"
        raise MachineError(f"built-in training needs torch 2.4 or later, and this is {version}.", fix)
    if settings.fsdp and release < _OLDEST_TO_SHARD:
        raise InputError(f"--fsdp needs torch 2.6 or later, and this is {version}.", "drop it, or use a newer image.")
