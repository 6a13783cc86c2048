"""Scripts that know nothing of kiln, run with the hooks attached."""

import json
import sys
import textwrap

from tests.runtime.training import read_events, run_to_end, run_train

HEAD = """
import copy, json, os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
def show(**values):
    print(json.dumps(values))
"""


def write(folder, source):
    (folder / "mine.py").write_text(HEAD + textwrap.dedent(source))


def shown(result):
    assert result.returncode == 0, result.stderr
    assert "unwatched" not in result.stderr and "neither recorded" not in result.stderr, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"')]
    return {name: value for line in lines for name, value in line.items()}


def train(folder, source, *flags, **variables):
    """Returns what the script has shown, standard error, and a getter of the run's events."""
    write(folder, source)
    result = run_train("--out=run", *flags, "mine.py", cwd=folder, OMP_NUM_THREADS="1", **variables)
    return shown(result), " ".join(result.stderr.split()), lambda name: read_events(folder / "run", name)


def plain(folder):
    return shown(run_to_end([sys.executable, "mine.py"], cwd=folder, OMP_NUM_THREADS="1"))
