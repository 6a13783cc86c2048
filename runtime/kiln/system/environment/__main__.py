"""Prints the variables that the entry point would set, as shell code for an install's activation script."""

import os
import shlex
import sys

from kiln.system.environment import prepare
from kiln.system.machine.library_path import without_system_cuda

if __name__ == "__main__":
    before = dict(os.environ)
    prepare()
    if search_path := os.environ.get("LD_LIBRARY_PATH"):
        os.environ["LD_LIBRARY_PATH"] = without_system_cuda(search_path)
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in os.environ.items() if before.get(name) != value]
    lines += [f"unset {name}\n" for name in before if name not in os.environ]
    sys.stdout.buffer.write(os.fsencode("".join(lines)))
