"""A capture that spoils its process. The failure is raised by the task, since there is no GPU here."""

import json
from pathlib import Path

import pytest

from tests.faults.runs import Folder
from tests.runtime.training import read_events, run_train

pytestmark = pytest.mark.ci

TASK = """
import os
from pathlib import Path
from kiln.trainer import cuda_graphs
from tests.runtime.toy import Toy

replays = []

def spoiling(self, step):
    def replay():
        replays.append(1)
        if len(replays) == int(os.environ.get("FAILS_AT", 0)):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        step()
    return replay

cuda_graphs.NoCapture.capture = spoiling
task = Toy(stateful=True)
"""


def test_train_starts_again_without_graphs_and_is_still_one_command(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    flags = ["--task", "task.py", "--epochs", 8, "--checkpoint-every", 2, "--cuda-graphs", "on", "--json", "--fresh"]
    flags += ["--shutdown-when", "ended", "--shutdown-command", "echo off >> shutdowns", "--device", "cpu"]
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = run_train(*flags, "--out", "run", cwd=tmp_path, FAILS_AT="20", **variables)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["status"], summary["plan"]["cuda_graphs"]["value"]) == ("done", False)
    assert "illegal memory access" in summary["plan"]["cuda_graphs"]["reason"]
    assert "Traceback" not in result.stderr
    assert read_events(tmp_path / "run", "resume")[0]["step"] >= 8
    assert Folder(tmp_path / "run").steps() == list(range(1, 25))
    assert (tmp_path / "shutdowns").read_text() == "off\n"
    assert not (tmp_path / "run/previous").exists()
