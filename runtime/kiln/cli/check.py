"""`kiln check`: the start check, with every finding shown."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError, MachineError
from kiln.observe.json_text import to_json_text
from kiln.system.checks import output_dir
from kiln.system.checks.fast_paths import FastPath, findings_of, table_of, try_fast_paths
from kiln.system.checks.finding import Finding, errors
from kiln.system.checks.full import check_fully
from kiln.system.checks.run_all import run_checks
from kiln.system.environment.platform_disks import runs_folder
from kiln.system.machine import probe
from kiln.trainer.setup.session import OLDEST_TORCH, torch_release


def check(
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also test torch.compile, data loader workers and an all-reduce, and compare each fast path "
            "with the eager step.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Output folder that must be writable. Default: runs/.", show_default=False),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check that this machine can train: GPUs, driver, shared memory, CPUs and output folder."""
    machine = probe()
    findings = run_checks(machine, again=True)
    environment, paths = "", list[FastPath]()
    if full and not errors(findings):
        findings += check_fully(machine)
        if (torch_release() or ()) >= OLDEST_TORCH:  # only built-in training uses the fast paths
            environment, paths = try_fast_paths(machine)
            findings += findings_of(paths)
    machine_failed = bool(errors(findings))
    findings.append(_check_folder(out))
    ok = not errors(findings)
    if as_json:
        table = {"environment": environment, "fast_paths": list(map(asdict, paths))} if paths else {}
        print(to_json_text({"ok": ok, "findings": [asdict(finding) for finding in findings]} | table, indent=2))
    else:
        print(*findings, *(["", table_of(environment, paths)] if paths else []), sep="\n")
    if not ok:
        raise typer.Exit(MachineError.exit_status if machine_failed else InputError.exit_status)


def _check_folder(out: Path | None) -> Finding:
    finding = output_dir.check_output(out or runs_folder())
    # The default folder is only a guess at where `train` will be told to write.
    return replace(finding, level="warning") if out is None and finding.level == "error" else finding
