"""`kiln bench`: compares a dry run with every optimization off against one with the plan."""

import json
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.flags import given, with_setting_flags
from kiln.data.staging import data_of
from kiln.settings import resolve_settings
from kiln.settings.resolve import as_variables
from kiln.signals import shell_status
from kiln.system.checks.finding import size

_STEPS = 30
_STOCK = {"precision": "fp32", "allocator": "default"} | dict.fromkeys(
    ("cudnn_autotune", "channels_last", "fused_optimizer", "compile", "pin_memory", "keep_memory"), "off"
)
_STOCK |= dict.fromkeys(
    ("cuda_graphs", "data_on_device", "pixel_cache", "downscale", "group_by_length", "first_token_only"), "off"
)


@with_setting_flags()
def bench(
    config: Annotated[
        Path | None, typer.Option(envvar="KILN_CONFIG", metavar="FILE", help="Settings in TOML, YAML or JSON.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    **flags: str | bool | None,
) -> None:
    """Compare training speed on this machine with the optimizations off and on.

    \b
    Examples:
      kiln bench --data pets --model resnet50          samples per second, peak memory and estimated time
      kiln bench --data reviews.csv --dry-steps 100    time more steps

    Takes the same settings as train, and leaves no run folder.
    """
    settings = resolve_settings(given(flags), os.environ, config)
    steps = {} if settings.dry_steps else {"dry_steps": str(_STEPS)}
    asked = given(flags | {"config": str(config) if config else None}) | steps | {"dry_run": "on", "json": "on"}
    # Stock PyTorch uses TF32 for convolutions but not for matmuls; --tf32 sets both.
    is_text = settings.data and data_of(settings).kind == "text"
    stock, tuned = _dry_run("stock", asked | _STOCK | ({"tf32": "off"} if is_text else {})), _dry_run("tuned", asked)
    speed_up = round(tuned["samples_per_second"] / stock["samples_per_second"], 2)
    if as_json:
        print(json.dumps({"stock": stock, "tuned": tuned, "speed_up": speed_up}, indent=2))
        return
    print(f"{'':<6}{'samples/s':>12}{'peak memory':>14}{'whole run':>12}  limit")
    for name, run in (("stock", stock), ("tuned", tuned)):
        memory, whole = size(run["peak_memory_bytes"]), str(timedelta(seconds=round(run["estimated_seconds"])))
        print(f"{name:<6}{run['samples_per_second']:>12,.1f}{memory:>14}{whole:>12}  {run['limit']['by']}")
    print(f"tuned is {speed_up}× stock; to go faster, {tuned['limit']['advice']}")


def _dry_run(name: str, flags: dict[str, str]) -> dict[str, Any]:
    print(f"{name}:", file=sys.stderr, flush=True)
    # One process for each run: allocator settings and peak memory cannot be reset within a process.
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as out:
        environ = as_variables(flags | {"out": out}, os.environ)
        with subprocess.Popen([sys.executable, "-m", "kiln", "train"], env=environ, stdout=subprocess.PIPE) as child:
            output = child.communicate()[0]
    if child.returncode:
        raise typer.Exit(shell_status(child.returncode))
    summary = json.loads(output)
    return {
        key: summary[key] for key in ("samples_per_second", "peak_memory_bytes", "estimated_seconds", "limit", "plan")
    }
