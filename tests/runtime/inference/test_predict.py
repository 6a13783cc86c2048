import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from kiln import hub
from kiln.data.sampler import BatchIndexes
from kiln.data.tables import Layout
from kiln.inference.loading import load_image_model
from kiln.inference.predict import Options, open_inputs, predictions
from kiln.inference.trained_run import open_run
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.tasks.models import find_architecture
from kiln.trainer.fit import fit
from tests.runtime.inference.runs import CLASSES, WORDS, describe, image_run, kiln, text_run
from tests.runtime.training import CPU, environment


def predict(capsys, run, *arguments):
    status, out, err = kiln(capsys, "predict", run, *arguments, "--device=cpu", "--json")
    return status, json.loads(out) if out else None, err


def test_images_score_as_in_validation_after_the_model_s_folder_is_gone(image_folder, tmp_path, capsys):
    (folder := tmp_path / "model").mkdir()
    (folder / hub.NOTE).write_bytes(hub.note_for("test_resnet.r160_in1k"))
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    run = tmp_path / "run"
    settings = Settings(data=image_folder, model=str(folder), image_size=32, augment="crop", max_steps=2, out=run)
    task, settings = open_task(settings)
    fit(task, settings, CPU)
    model = task.build_model().eval()
    model.load_state_dict(safetensors.torch.load_file(run / "model.safetensors"))
    batch = task.val_set.load_batch(BatchIndexes.of([0]))
    expected = task.forward(model, task.prepare(batch.tensors)).softmax(1)[0].tolist()
    shutil.rmtree(folder)

    status, answers, _ = predict(capsys, run, image_folder, "--batch-size=5")
    assert (status, len(answers)) == (0, 36)
    answer = next(answer for answer in answers if answer["input"] == task.val_set.data.images[0])
    assert answer["probabilities"] == pytest.approx(
        dict(zip(["blue", "green", "red"], expected, strict=True)), abs=1e-5
    )
    assert answer["probability"] == answer["probabilities"][answer["label"]] == max(answer["probabilities"].values())


def test_unreadable_images_are_reported_and_the_rest_are_classified(image_folder, tmp_path, capsys):
    (tmp_path / "torn.png").write_text("no image")
    (tmp_path / "empty").mkdir()
    good = [str(image_folder / "red/0.png"), str(image_folder / "blue/0.png")]
    bad = [tmp_path / name for name in ("torn.png", "gone.png", "empty")]
    status, answers, err = predict(capsys, image_run(tmp_path / "run"), good[0], *bad, good[1])
    assert (status, [answer["input"] for answer in answers]) == (2, good)
    assert all(str(path) in err for path in bad)


@pytest.mark.parametrize(("name", "options"), [("googlenet", {"init_weights": False}), ("mnasnet0_5", {})])
def test_a_pretrained_torchvision_model_is_the_same_when_it_is_built_again(monkeypatch, tmp_path, name, options):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.models.get_model_weights(name).DEFAULT.value, "url", "file:///published.pth")
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(torchvision.models.get_model(name, **options).state_dict(), tmp_path / "hub/checkpoints/published.pth")
    trained = find_architecture(f"torchvision/{name}", pretrained=True).build(3, 32).eval()
    again = load_image_model(open_run(image_run(tmp_path / "run", f"torchvision/{name}", trained)))
    pixels = 1000 * torch.randn(1, 3, 32, 32)
    assert torch.equal(trained(pixels), again(pixels))
    assert getattr(trained, "transform_input", None) == getattr(again, "transform_input", None)


def test_texts_come_from_arguments_lines_and_tables(classifier, tmp_path, capsys, monkeypatch):
    import transformers

    (tmp_path / "in.txt").write_text("c d e f\r\n\r\ng\r\n", encoding="utf-16")
    (tmp_path / "in.csv").write_text("id,other,words\n1,x y z,h i\n2,x y,j\n")
    (tmp_path / "piped").write_bytes(b"k l\n\xff\xfe\n" + b"m " * 100)
    with (tmp_path / "piped").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        arguments = "a and/or b", tmp_path / "in.txt", tmp_path / "in.csv", "-", "--text-column=words"
        status, answers, err = predict(capsys, classifier, *arguments)
    texts = ["a and/or b", "c d e f", "g", "h i", "j", "k l", " ".join("m" * 100)]
    assert (status, [answer["input"] for answer in answers]) == (2, texts)
    assert "standard input:2" in err

    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    alone = model(torch.tensor([[WORDS.index("g")]])).logits.softmax(1)[0]
    assert list(answers[2]["probabilities"].values()) == pytest.approx(alone.tolist(), abs=1e-5)
    line = f"{CLASSES[alone.argmax()]}\t{alone.max():.4f}\tg\n"
    assert kiln(capsys, "predict", classifier, "g", "--device=cpu") == (0, line, "")


def test_texts_sorted_into_batches_keep_their_order_and_their_scores(classifier, tmp_path, capsys):
    import transformers

    texts = [" ".join(WORDS[3 + at % 9 :][: 1 + at * 7 % 13]) for at in range(60)]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    _, answers, _ = predict(capsys, classifier, tmp_path / "in.txt", "--batch-size=3")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    for text, answer in zip(texts, answers, strict=True):
        alone = model(torch.tensor([list(map(WORDS.index, text.split()))])).logits.softmax(1)[0].tolist()
        assert (answer["input"], list(answer["probabilities"].values())) == (text, pytest.approx(alone, abs=1e-5))


def test_a_piped_line_is_answered_before_the_next_has_come(classifier, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as piped, os.fdopen(writing, "w") as typing:
        monkeypatch.setattr(sys, "stdin", piped)
        print("a b", file=typing, flush=True)
        inputs = open_inputs(run := open_run(classifier), ["-"], Layout(labelled=False), None)
        assert (
            next(predictions(run, inputs, Options(device="cpu", batch_size=1, max_new_tokens=None))).row.text == "a b"
        )


@pytest.mark.parametrize("name", ["reviews.csv", "my notes.TXT", "./gone", "/no/such", "cat.jpg"])
def test_a_missing_file_is_not_taken_for_a_sentence(classifier, capsys, name):
    status, answers, err = predict(capsys, classifier, "a b", name)
    assert (status, answers) == (2, None)
    assert f"there is no file {name}" in err


def test_generation_is_greedy_for_prompts_of_any_length(language_model, capsys):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    prompts = ["a", "b c d e", "f g " * 40]
    status, answers, _ = predict(capsys, language_model, *prompts, "--max-new-tokens=4")
    assert status == 0
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = [WORDS.index(word) for word in prompt.split()][-28:]
        for _ in range(4):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        assert answer == {"input": prompt, "text": "".join(f" {WORDS[at]}" for at in tokens[-4:]).split(" [END]")[0]}
    assert "no room" in predict(capsys, language_model, "a", "--max-new-tokens=32")[2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "there is no run folder"),
        (lambda run: (run / "model.json").unlink(), "run the same train command again"),
        (lambda run: (run / "model.json").write_text("{"), "damaged"),
        (lambda run: (run / "model.safetensors").write_text("{"), "cannot load"),
        (lambda run: (run / "tokenizer.json").unlink(), "copy the whole run folder"),
        (lambda run: describe(run, {"task": "own"}), "load_state_dict"),
    ],
)
def test_a_run_that_cannot_predict_says_why(tmp_path, capsys, damage, message):
    damage(run := text_run(tmp_path / "run", "text-classification"))
    status, answers, err = predict(capsys, run, "a")
    assert (status, answers) == (2, None)
    assert message in err


def test_the_commands_start_without_torch():
    code = """
import sys, kiln.cli
kiln.cli.kiln_app("runs")
assert "numpy" not in sys.modules
kiln.cli.kiln_app()
import kiln.inference.predict
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
