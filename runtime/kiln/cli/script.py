"""`train SCRIPT.py ARGS…`: the start check, and then the script in this process's place."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from kiln.checks import require_usable_machine
from kiln.errors import InputError
from kiln.settings import flag_of, resolve_settings


def run_script(command: list[str], flags: dict[str, str]) -> NoReturn:
    script = Path(command[0])
    if script.is_dir():
        raise InputError(f"{script} is a folder, not a script.", f"to train on it, use: train --data {script}")
    if not script.is_file():
        raise InputError(f"there is no script {script}.", "check the path; in a container, mount its folder.")
    if unused := [flag_of(name) for name in flags if name != "device"]:
        raise InputError(f"{unused[0]} has no effect on a script.", f"put the script's own flags after {script}.")
    device = resolve_settings(flags, os.environ).device
    machine = require_usable_machine(device=device, out=None)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif device.startswith("cuda:"):
        os.environ["CUDA_VISIBLE_DEVICES"] = machine.gpus[machine.index_of(device)].uuid
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "--", *command])
