import json
import subprocess
import sys

import pytest

from tests.runtime.training import environment

pytestmark = pytest.mark.ci


def test_bench_runs_the_same_work_with_the_tuning_off_and_on_and_leaves_nothing(image_folder, tmp_path):
    command = [
        sys.executable,
        "-m",
        "kiln",
        "bench",
        "--data",
        image_folder,
        "--model=small-cnn",
        "--device=cpu",
        "--json",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    for choice in ("channels_last", "fused_optimizer", "pixel_cache", "keep_memory"):
        assert [report[side]["plan"][choice]["value"] for side in ("stock", "tuned")] == [False, True]
    assert report["speed_up"] == round(report["tuned"]["samples_per_second"] / report["stock"]["samples_per_second"], 2)
    assert list(tmp_path.iterdir()) == [image_folder]
