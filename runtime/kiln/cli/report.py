"""`kiln report`: one HTML file about runs or a study."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli.options import given, with_setting_flags
from kiln.console import phase, printable
from kiln.errors import InputError
from kiln.observe.cost import CostModel
from kiln.observe.events import to_json_text
from kiln.run_files import REPORT, is_own_report
from kiln.rundir.folder import RunFolder
from kiln.rundir.manage import all_named
from kiln.settings import resolve_settings


@with_setting_flags(["price", "prices"])
def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN…", help="Runs or studies: folders, or names in runs/.", show_default=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="HTML file to write. Default: report.html in the first run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report's path and the costs as JSON.")] = False,
    **flags: str | bool | None,
) -> None:
    """Write an HTML report of a run's curves, resource usage, errors and cost, or compare several runs."""
    from kiln.report.page import report_on

    paths = all_named(runs)
    target = out / REPORT if out and out.is_dir() else out or paths[0] / REPORT
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {target} is neither a folder nor an HTML file.", "use a name that ends in .html.")
    if target.exists() and target.stat().st_size and not is_own_report(target):
        raise InputError(f"{target} exists, and is not a torchkiln report.", "set --out to another file.")
    prices = {name: text for name, text in os.environ.items() if name.startswith("KILN_PRICE")}
    settings = resolve_settings(given(flags), prices)
    with phase("reading the runs"):
        page, billed = report_on(paths, CostModel.of(settings.price, settings.prices))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        RunFolder(target.parent).write(target.name, page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.", "set --out to another file.") from None
    if as_json:
        listed = [{"run": run.subject.job.path, "cost": run.cost} for run in billed]
        print(to_json_text({"report": target, "runs": listed}, indent=2))
        return
    if len(billed) == 1 and billed[0].cost:
        print(printable(billed[0].cost["text"]))
    print(printable(f"wrote the report to {target}"))
