"""`kiln predict` and `kiln eval` on a GPU, where short texts go in larger batches."""

import json
import warnings

import pytest
import torch

from tests.runtime.chat import chat_model, write_chats
from tests.runtime.inference.runs import CLASSES, WORDS, kiln, text_run

pytestmark = [pytest.mark.gpu, pytest.mark.ci]


@pytest.fixture
def table(tmp_path):
    rows = (f"{' '.join(WORDS[3 + at % 20 :][: 1 + at % 4])},{CLASSES[at % 3]}\n" for at in range(600))
    (tmp_path / "texts.csv").write_text("text,label\n" + "".join(rows))
    return tmp_path / "texts.csv"


def printed(capsys, *arguments):
    status, out, err = kiln(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def syncs_in(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def test_a_classifier_scores_as_on_the_cpu(table, tmp_path, capsys):
    run, devices = text_run(tmp_path / "run", "text-classification"), ("--device=cuda", "--device=cpu")
    on_gpu, on_cpu = (printed(capsys, "predict", run, table, device) for device in devices)
    assert [each["probabilities"] for each in on_gpu] == [pytest.approx(e["probabilities"], abs=0.02) for e in on_cpu]
    on_gpu, on_cpu = (printed(capsys, "eval", run, "--data", table, device) for device in devices)
    assert (on_gpu["samples"], on_gpu["loss"]) == (600, pytest.approx(on_cpu["loss"], rel=0.02))


def test_a_classifier_does_not_wait_for_the_gpu_after_each_batch(table, tmp_path, capsys):
    run = text_run(tmp_path / "run", "text-classification")
    one, sixteen = (
        syncs_in(lambda size=size: printed(capsys, "predict", run, table, f"--batch-size={size}")) for size in (600, 38)
    )
    assert 0 < sixteen <= one


def test_generated_texts_are_those_of_the_cpu(tmp_path, capsys):
    arguments = "predict", text_run(tmp_path / "run", "causal-lm"), "a", "b c d e", "f g", "--max-new-tokens=3"
    assert printed(capsys, *arguments, "--device=cuda") == printed(capsys, *arguments, "--device=cpu")


@pytest.mark.release
def test_an_adapter_on_a_bf16_model_answers_and_scores_as_on_the_cpu(tmp_path, capsys):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(chat_model(tmp_path / "base", dtype="bfloat16"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    data, devices = write_chats(tmp_path / "d.jsonl", 3), ("--device=cuda", "--device=cpu")
    on_gpu, on_cpu = (
        printed(capsys, "eval", adapter, "--data", data, "--generate", "--max-new-tokens=2", each) for each in devices
    )
    assert (on_gpu["loss"], on_gpu["answers"]) == (pytest.approx(on_cpu["loss"], rel=0.02), on_cpu["answers"])
    predicted = printed(capsys, "predict", adapter, data, "--max-new-tokens=2", "--device=cuda")
    assert [each["text"] for each in predicted] == [each["text"] for each in on_cpu["answers"]]
