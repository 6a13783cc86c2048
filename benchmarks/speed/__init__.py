"""The speed benchmark. It runs from a bare checkout, where the runtime is not installed."""

import sys

from benchmarks.processes import CHECKOUT

sys.path.insert(0, str(CHECKOUT / "runtime"))
