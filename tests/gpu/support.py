"""Child processes that see the GPU. For a chosen emulated one, pass them `**Machine(gpu="t4").variables()`."""

import os
import subprocess
import sys

import pytest

from tests.emulator.machine import is_emulated
from tests.runtime.training import RUNTIME

needs_real_timing = pytest.mark.skipif(is_emulated(), reason="needs a real GPU's timing")


def run_python(*arguments, **variables):
    # The machine's own variables stay: they may be how it finds its driver and its packages.
    search_path = os.pathsep.join(filter(None, [str(RUNTIME), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, "KILN_CHECKED": "", "KILN_SKIP_CHECK": "", **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def counted(act):
    """On the emulator only."""
    import cuda_emulator

    before = cuda_emulator.counts()
    act()
    return cuda_emulator.counts() - before
