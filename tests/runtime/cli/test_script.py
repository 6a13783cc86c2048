"""What `train SCRIPT.py` sets for a script, on a GPU that is a stub."""

import subprocess
import sys

import pytest

from kiln.system.checks import warn_about_shared_memory
from tests.runtime.nvml_stub import Card, stub_environment
from tests.runtime.system.checks.support import machine
from tests.runtime.training import environment, run_train

SHOW = "matmul = torch.backends.cuda.matmul\nprint(matmul.fp32_precision, matmul.allow_tf32)"


@pytest.mark.release
@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        ("", "tf32 True"),
        ("torch.backends.fp32_precision = 'ieee'", "ieee False"),
        ("torch.backends.cuda.matmul.fp32_precision = 'ieee'", "ieee False"),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", "tf32 True"),
        ("torch.set_float32_matmul_precision('highest')", "ieee False"),
    ],
)
def test_tf32_is_on_until_the_script_says_otherwise_in_either_way(tmp_path, setting, shown):
    (tmp_path / "mine.py").write_text(f"import torch\n{setting}\n{SHOW}")
    result = run_train(
        "--allocator=default", "mine.py", cwd=tmp_path, KILN_SKIP_CHECK="1", **stub_environment([Card()])
    )
    assert result.stdout.strip() == shown, result.stderr


def test_small_shared_memory_is_told_with_no_gpu(capsys):
    for megabytes in (64, 8192):
        warn_about_shared_memory(machine(shm_bytes=megabytes * 2**20))
    assert capsys.readouterr().err.count("--shm-size") == 1


@pytest.mark.parametrize(
    ("given", "disabled"),
    [
        ({"HF_ENDPOINT": "http://127.0.0.1:9"}, True),
        ({"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HUB_DISABLE_XET": "0"}, False),
        ({"HF_ENDPOINT": ""}, False),
    ],
)
def test_xet_is_off_behind_a_mirror(monkeypatch, given, disabled):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    code = "import kiln.system.environment as e; e.prepare();"
    code += "import huggingface_hub.constants as c; print(c.HF_HUB_DISABLE_XET)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(**given), text=True) == f"{disabled}\n"
