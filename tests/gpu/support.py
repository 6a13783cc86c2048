"""Child processes that see the GPU."""

import os
import subprocess
import sys

from tests.runtime.training import RUNTIME


def run_python(*arguments, **variables):
    # The machine's own variables stay: they may be how it finds its driver and its packages.
    search_path = os.pathsep.join(filter(None, [str(RUNTIME), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, "KILN_CHECKED": "", "KILN_SKIP_CHECK": "", **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
