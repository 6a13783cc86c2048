"""`train`. Whatever can be refused without torch is refused before torch is imported."""

import os
import sys
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from kiln.checks import require_usable_machine
from kiln.cli.flags import with_setting_flags
from kiln.cli.script import run_script
from kiln.data.folders import require_folder
from kiln.engine.stopping import Stop
from kiln.errors import MachineError
from kiln.observe.json_sinks import SummaryPrinter
from kiln.observe.stream import Sink
from kiln.observe.terminal import Terminal
from kiln.plan import Measurements, make_plan
from kiln.plan.variables import export_plan
from kiln.run.allocator import with_allocator_tried
from kiln.run.folder import out_of
from kiln.settings import Settings, resolve_settings

# Everything after a script's name is the script's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

_OLDEST_TORCH = (2, 4)


@with_setting_flags
def train(
    script: Annotated[
        list[str] | None, typer.Argument(metavar="[SCRIPT.py ARGS…]", help="Run your own script instead.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(envvar="KILN_CONFIG", metavar="FILE", help="Settings in TOML, YAML or JSON.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone on standard output.")] = False,
    **flags: str | bool | None,
) -> None:
    """Fine-tune a model on folders of pictures; with no arguments, train a small network on digits.

    Each setting is also a key of --config FILE and a variable: --batch-size is batch_size and KILN_BATCH_SIZE.
    """
    given = {name: str(value) for name, value in flags.items() if value is not None}
    if script:
        run_script(script, given | {name: "" for name, value in (("config", config), ("json", as_json)) if value})
    settings = resolve_settings(given, os.environ, config)
    sinks: list[Sink] = [SummaryPrinter(sys.stdout)] if as_json else []
    with Stop().listening() as stop, redirect_stdout(sys.stderr if as_json else sys.stdout):
        _train_builtin(settings, [Terminal(sys.stdout, sys.stderr), *sinks], stop)


def _train_builtin(settings: Settings, sinks: list[Sink], stop: Stop) -> None:
    for flag, folder in (("--data", settings.data), ("--val", settings.val)):
        if folder:
            require_folder(folder, flag)
    _require_recent_torch()
    machine = require_usable_machine(device=settings.device, out=out_of(settings))
    machine = with_allocator_tried(machine, settings)
    export_plan(make_plan(machine, settings, Measurements()), machine, os.environ)

    with stop.deferred():  # an exception in the middle of torch's import can abort the process
        from kiln.run.fit import fit
        from kiln.tasks.builtin import open_task
    stop.check()
    task, settings = open_task(settings)
    fit(task, settings, machine, sinks=sinks, stop=stop)


def _require_recent_torch() -> None:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise MachineError("torch is not installed.", "use a torchkiln image, or pip install torch.") from None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        fix = "use torchkiln:2.4.1-cuda12.1-runtime or a newer image, or run your own script: train SCRIPT.py ARGS…"
        raise MachineError(f"built-in training needs torch 2.4 or later, and this is {version}.", fix)
