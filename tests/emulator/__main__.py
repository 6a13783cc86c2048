"""Runs a command on emulated NVIDIA GPUs: python -m tests.emulator --gpu t4 -- train --epochs 2"""

import argparse
import os
import sys
from pathlib import Path

if __package__:
    from .machine import CARDS, CannotEmulate, Machine
else:  # started as `python FOLDER`, as in an image that has only this folder mounted
    from machine import CARDS, CannotEmulate, Machine


def main():
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--gpu", choices=CARDS, help=f"default: {Machine.gpu}")
    parser.add_argument("--count", type=int, choices=range(1, 9), help="how many GPUs")
    parser.add_argument("--mib", type=int, help="each GPU's memory, of which a process's context takes 300")
    parser.add_argument("--driver", help=f"default: {Machine.driver}")
    parser.add_argument("--utilization", type=int, help="what NVML reports, in percent; it is not measured")
    parser.add_argument("--counting", action="store_true", help="skip large floating-point work, and model the clock")
    parser.add_argument("--inductor", action="store_true", help="compile with Inductor; its kernels need --counting")
    parser.add_argument("command", nargs="+")
    options = vars(parser.parse_args())
    command = options.pop("command")
    try:
        os.environ.update(Machine(**options).variables())
    except CannotEmulate as error:
        sys.exit(str(error))
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}.\nfix:   name a program after `--`.")


main()
