"""`kiln check`: the start check, with every finding shown."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from kiln.checks import output
from kiln.checks.finding import Finding, errors
from kiln.checks.full import check_fully
from kiln.checks.survey import survey
from kiln.environment.site import runs_folder
from kiln.errors import InputError, MachineError
from kiln.machine import probe


def check(
    full: Annotated[
        bool, typer.Option("--full", help="Also try torch.compile, loader workers and a collective.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="A run's folder, which must be writable.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check that this machine can train: cards, driver, shared memory, CPUs and output."""
    machine = probe()
    findings = survey(machine, again=True)
    if full and not errors(findings):
        findings += check_fully(machine)
    machine_failed = bool(errors(findings))
    findings.append(_check_folder(out))
    ok = not errors(findings)
    if as_json:
        print(json.dumps({"ok": ok, "findings": [asdict(finding) for finding in findings]}, indent=2))
    else:
        print(*findings, sep="\n")
    if not ok:
        raise typer.Exit(MachineError.exit_status if machine_failed else InputError.exit_status)


def _check_folder(out: Path | None) -> Finding:
    finding = output.check_output(out or runs_folder())
    # The default folder is only a guess at where `train` will be told to write.
    return replace(finding, level="warning") if out is None and finding.level == "error" else finding
