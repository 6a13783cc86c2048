"""A scalar loss, torchmetrics, a scheduler, --ema and a test set give the same on several ranks as on one."""

import signal

import pytest
import safetensors.torch
import torch

from tests.faults.runs import Run
from tests.runtime.training import RUNTIME

pytestmark = pytest.mark.release

TASK = """
import os, time
from tests.runtime.sequences import Tagger

class Worsening(Tagger):
    goal = ("max", "loss")  # so that the kept weights are an early checkpoint's

    def eval_step(self, model, batch):
        time.sleep(float(os.environ.get("EVAL_SECONDS", 0)))
        return super().eval_step(model, batch)
"""


def test_ranks_and_shards_agree_with_one_process_and_survive_a_stop_during_validation(tmp_path):
    (task := tmp_path / "tagger.py").write_text(TASK)
    flags = ["--task", task, "--precision=fp32", "--ema=0.9", "--eval-every=2", "--micro-batch-size=2"]
    alone, ranks = (Run(tmp_path, name, *flags, PYTHONPATH=str(RUNTIME.parent)) for name in ("alone", "ranks"))
    alone.finish()
    with ranks.started("--nproc-per-node", 3, EVAL_SECONDS="0.1") as process:
        process.wait_until(lambda: 4 in ranks.steps(), "the second validation")
        process.send_signal(signal.SIGTERM)
        process.ends_with(128 + signal.SIGTERM)
    ranks.finish("--nproc-per-node", 3, "--fsdp")

    assert ranks.events("resume")
    for got, expected in zip(ranks.events("validation"), alone.events("validation"), strict=True):
        assert got["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
    scores = [
        {key: value for key, value in run.summary().items() if key.startswith(("test_", "kept"))}
        for run in (ranks, alone)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert (scores[0]["test_samples"], scores[0]["kept_step"]) == (2, 2)
    weights = [safetensors.torch.load_file(run.path / "model.safetensors") for run in (ranks, alone)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
