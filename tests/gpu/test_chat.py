"""Chat fine-tuning on a GPU: packed attention, loading straight to the device, QLoRA and CUDA graphs."""

import pytest

from tests.runtime.chat import chat_model, write_chats, write_preferences
from tests.runtime.training import read_events, read_json, run_train

pytestmark = pytest.mark.gpu


def trained(tmp_path, name, *flags, write=write_chats):
    model = chat_model(tmp_path / "model", "qwen3", dtype="bfloat16")
    same = ["--data", write(tmp_path / "d.jsonl", 200), "--model", model, "--lr=0.003", "--max-steps=12"]
    result = run_train(*same, "--lora", "--no-group-by-length", "--out", name, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    summary = read_json(tmp_path / name / "summary.json")
    assert summary["plan"]["device"]["value"].startswith("cuda")
    return summary["plan"], [step["loss"] for step in read_events(tmp_path / name, "step")]


def test_flash_attention_for_packed_sequences_passes_its_check():
    import torch

    from kiln.tasks.causal_lm.attention import varlen_failure

    if torch.__version__ < "2.7" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs torch 2.7 and Ampere")
    assert varlen_failure("cuda:0", torch.bfloat16, 128) is None


@pytest.mark.parametrize("write", [write_chats, write_preferences])
def test_packed_compiled_and_replayed_steps_have_the_losses_of_padded_ones(write, tmp_path):
    _, padded = trained(tmp_path, "padded", "--no-packing", write=write)
    plan, packed = trained(tmp_path, "packed", "--compile=on", "--cuda-graphs=on", write=write)
    assert [plan[name]["value"] for name in ("packing", "compile", "cuda_graphs")] == [True] * 3, plan
    assert packed == pytest.approx(padded, rel=0.03, abs=0.02)


def test_qlora_with_an_8_bit_optimizer_learns(tmp_path):
    pytest.importorskip("bitsandbytes")
    _, losses = trained(tmp_path, "run", "--quantize=nf4", "--optimizer=adamw-8bit")
    assert losses[-1] < losses[0] - 0.3
