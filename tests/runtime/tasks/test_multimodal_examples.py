"""The examples for a vision-language model and for Whisper, against what the libraries alone compute."""

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from scipy.io import wavfile

from kiln.errors import InputError
from kiln.inference.loading import load_own_model
from kiln.inference.trained_run import open_run
from kiln.settings import Settings
from kiln.tasks.builtin import load_task
from kiln.trainer.fit import fit
from tests.runtime.commands import kiln_json
from tests.runtime.tasks.multimodal import ANSWERS, PITCHES, tone, write_vision_chat, write_whisper
from tests.runtime.toy import Toy
from tests.runtime.training import COLOURS, CPU, RUNTIME, read_events, stopped_at

WRITERS = {"vision_chat": write_vision_chat, "whisper": write_whisper}


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setenv("MODEL", str(tmp_path / "model"))

    def example(name, out="run", **settings):
        if not (tmp_path / "model").exists():
            WRITERS[name](tmp_path)
        settings = {"workers": 0, "batch_size": 6, "keep_weights": "last"} | settings
        return load_task(RUNTIME.parent / "examples" / f"{name}.py"), Settings(out=tmp_path / out, **settings)

    return example


def first_loss(run):
    return read_events(run, "step")[0]["loss"]


def question(processor, image, answer=""):
    text = f"user <|vision_start|><|image_pad|><|vision_end|> what is it <end> assistant {answer}"
    return processor(text=text, images=image, return_tensors="pt")


def test_vision_chat_learns_the_answers_alone_and_peft_loads_its_adapter(example, tmp_path):
    summary = fit(*example("vision_chat", lr=0.02, max_steps=30, eval_every=30, micro_batch_size=2), CPU)

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "run")
    model, losses = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model"), []
    for number, answer in enumerate([*ANSWERS.values()] * 2, start=3):
        inputs = question(processor, Image.open(tmp_path / f"{number}.png"), f"{answer} <end>")
        count = len(answer.split()) + 1
        logits, labels = model(**inputs).logits[0, -count - 1 : -1], inputs["input_ids"][0, -count:]
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
    assert first_loss(tmp_path / "run") == pytest.approx(sum(losses) / 24, rel=1e-4)
    assert (summary["saved_model_error"], (tmp_path / "run/model.safetensors").exists()) == (0, False)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "run")
    for name, answer in ANSWERS.items():
        inputs = question(processor, Image.new("RGB", (8, 8), COLOURS[name]))
        generated = model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(generated) == f"{answer} <end>"


def test_whisper_learns_the_text_alone_and_transformers_loads_it(example, tmp_path):
    task, settings = example("whisper", lr=0.01, max_steps=60, eval_every=60, micro_batch_size=3)
    summary = fit(task, settings, CPU)

    model, losses = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "model"), []
    for number, text in enumerate(PITCHES):
        prefix = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        tokens = [*prefix, *f" {text}".replace(" ", "Ġ"), "<|endoftext|>"]
        ids = torch.tensor([task.tokenizer.convert_tokens_to_ids(tokens)])
        logits = model(torch.tensor(task.train_set[number][0])[None], decoder_input_ids=ids).logits
        losses += torch.nn.functional.cross_entropy(logits[0, 3:-1], ids[0, 4:], reduction="none").tolist()
    assert first_loss(tmp_path / "run") == pytest.approx(sum(losses) / 17, rel=1e-4)
    assert (summary["val_wer"], summary["saved_model_error"]) == (0, 0)
    transcribe = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "run"), device="cpu")
    assert [transcribe(tone(text))["text"].strip() for text in PITCHES] == list(PITCHES)


def test_whisper_refuses_audio_that_would_be_cut(example, tmp_path):
    task, _ = example("whisper")
    wavfile.write(tmp_path / "3.wav", 4000, tone("a"))
    with pytest.raises(ValueError, match=r"3\.wav is longer than 1 seconds"):
        task.train_set[0]


@pytest.mark.ci
@pytest.mark.parametrize(("name", "file"), [("vision_chat", "adapter_model"), ("whisper", "model")])
def test_a_resume_gives_the_same_weights_and_any_micro_batch_the_same_losses(example, tmp_path, name, file):
    settings = {"lr": 0.01, "max_steps": 4, "eval_every": 4, "batch_size": 3, "micro_batch_size": 1}
    stopped_at(2, *example(name, "resumed", **settings))
    fit(*example(name, "resumed", **settings), CPU)
    fit(*example(name, "whole", **settings), CPU)
    fit(*example(name, "unsplit", **settings | {"micro_batch_size": 3, "gradient_checkpointing": True}), CPU)

    assert [event["step"] for event in read_events(tmp_path / "resumed", "resume")] == [2]
    resumed, whole = (load_file(tmp_path / run / f"{file}.safetensors") for run in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    split, unsplit = ([event["loss"] for event in read_events(tmp_path / run, "step")] for run in ("whole", "unsplit"))
    assert split == pytest.approx(unsplit, rel=1e-3)


@pytest.mark.ci
@pytest.mark.parametrize("name", WRITERS)
def test_kiln_eval_loads_the_result_with_the_task_s_own_method(example, tmp_path, name):
    file = RUNTIME.parent / "examples" / f"{name}.py"
    summary = fit(*example(name, task=file, lr=0.01, max_steps=2), CPU)
    evaluated = kiln_json("eval", tmp_path / "run", cwd=tmp_path, DATA=str(tmp_path), MODEL=str(tmp_path / "model"))
    assert evaluated["loss"] == pytest.approx(summary["val_loss"], rel=1e-4)


def test_a_task_that_saves_other_files_is_told_to_load_them(tmp_path):
    class Text(Toy):
        def save_model(self, model, folder):
            (folder / "weights.txt").write_text("")

    fit(Text(), Settings(out=tmp_path, max_steps=1, workers=0), CPU)
    with pytest.raises(InputError, match=r"has written no model\.safetensors(?s:.*)a method load_model"):
        load_own_model(Text(), open_run(tmp_path))
