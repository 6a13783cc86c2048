"""Each objective from training to `kiln predict` and `kiln eval`, against scikit-learn, SciPy and Transformers."""

import csv
import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from scipy import stats
from sklearn import metrics

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from kiln.trainer.session import resumed_spec, with_data_defaults
from tests.runtime.data.test_sources import as_parquet
from tests.runtime.inference.runs import kiln, text_run
from tests.runtime.training import CPU, read_events, read_json, stopped_at, write_images


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = text_run(tmp_path_factory.mktemp("models") / "bert", "text-classification")
    config = transformers.AutoConfig.from_pretrained(folder, initializer_range=0.05)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    for name in ("model.json", "settings.json"):
        (folder / name).unlink()
    return str(folder)


@pytest.fixture
def as_json(capsys):
    def call(*arguments):
        status, out, err = kiln(capsys, *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return call


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def text_tables(folder, header, row_of):
    rng = random.Random(0)
    for name, count in (("train", 200), ("dev", 30), ("test", 45)):
        texts = [" ".join(rng.choices("abcdef", k=6)) for _ in range(count)]
        write_csv(
            folder / f"{name}.csv", f"id,{header}", [(f"00{at}", *row_of(text, rng)) for at, text in enumerate(texts)]
        )


def trained(folder, model, **flags):
    settings = Settings(data=folder, model=model, out=folder / "run", lr=0.01, precision="fp32", **flags)
    return fit(*open_task(settings), CPU)


def assert_scores(expected, summary, evaluated):
    assert {name: summary[f"test_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert {name: evaluated[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert evaluated["loss"] == pytest.approx(summary["test_loss"], rel=1e-3)


@pytest.mark.parametrize("classes", ["ab", "abcd"])
def test_classification(tmp_path, bert, as_json, classes):
    text_tables(tmp_path, "text,label", lambda text, rng: (text, max(classes, key=text.count)))
    summary = trained(tmp_path, bert, metric="f1", label_smoothing=0.1)
    found = as_json("predict", tmp_path / "run", tmp_path / "test.csv")
    labels, predicted = [row["label"] for row in read_csv(tmp_path / "test.csv")], [each["label"] for each in found]
    scores = np.array([list(each["probabilities"].values()) for each in found])
    report = metrics.classification_report(labels, predicted, output_dict=True, zero_division=0)
    expected = {name: report["macro avg"][name.replace("f1", "f1-score")] for name in ("f1", "precision", "recall")}
    expected |= {"auc": metrics.roc_auc_score(labels, scores[:, 1] if classes == "ab" else scores, multi_class="ovr")}
    evaluated = as_json("eval", tmp_path / "run", "--data", tmp_path)
    assert_scores(expected | {"accuracy": report["accuracy"]}, summary, evaluated)
    assert {name: row["recall"] for name, row in evaluated["per_class"].items()} == {
        name: report[name]["recall"] for name in classes
    }
    assert summary["val_f1"] == max(event["metrics"]["f1"] for event in read_events(tmp_path / "run", "validation"))


@pytest.mark.parametrize("flags", [{"ema": 0.5}, {"lora": True}], ids=str)
def test_regression_on_pairs_reaches_prices(tmp_path, bert, as_json, flags):
    """Only the token types say in which of the two texts a word is."""

    def row_of(text, rng):
        return text[:5], text[6:], 300_000 + 50_000 * text[6:].count("a") + rng.randint(0, 9999)

    text_tables(tmp_path, "premise,hypothesis,price", row_of)
    summary, run = trained(tmp_path, bert, epochs=8, **flags), tmp_path / "run"
    rows = read_csv(tmp_path / "test.csv")
    labels, predicted = (
        [float(row["price"]) for row in rows],
        [each["value"] for each in as_json("predict", run, tmp_path / "test.csv")],
    )
    expected = {"mae": metrics.mean_absolute_error(labels, predicted), "pearson": stats.pearsonr(labels, predicted)[0]}
    expected |= {
        "spearman": stats.spearmanr(labels, predicted)[0],
        "rmse": metrics.root_mean_squared_error(labels, predicted),
    }
    assert_scores(expected, summary, as_json("eval", run, "--data", tmp_path / "test.csv"))
    assert summary["test_mae"] < (10_000 if "ema" in flags else 30_000)
    pipeline = transformers.pipeline("text-classification", str(run))
    assert pipeline({"text": rows[0]["premise"], "text_pair": rows[0]["hypothesis"]})["score"] == pytest.approx(
        predicted[0], rel=1e-5
    )
    assert as_json("predict", run, f"{rows[0]['premise']}\t{rows[0]['hypothesis']}")[0]["value"] == pytest.approx(
        predicted[0], rel=1e-5
    )
    kept = run / f"checkpoints/step-{summary['kept_step']:010}-validated"
    assert as_json("eval", kept, "--data", tmp_path / "dev.csv")["mae"] == pytest.approx(summary["val_mae"], rel=1e-4)


def test_multi_label(tmp_path, bert, as_json, capsys):
    text_tables(tmp_path, "text,a,b,c", lambda text, rng: (text, *(int(name in text) for name in "abc")))
    summary, out = trained(tmp_path, bert, class_weights="balanced"), tmp_path / "predictions.csv"
    assert kiln(capsys, "predict", tmp_path / "run", tmp_path / "test.csv", "--out", out)[0] == 0
    rows, found = read_csv(tmp_path / "test.csv"), read_csv(out)
    assert [row["id"] for row in found] == [row["id"] for row in rows]
    labels, scores = (
        [[float(row[prefix + name]) for name in "abc"] for row in table]
        for prefix, table in (("", rows), ("probability_", found))
    )
    predicted = [[name in row["prediction"].split(",") for name in "abc"] for row in found]
    expected = {
        name: metrics.f1_score(labels, predicted, average=kind)
        for name, kind in (("f1", "macro"), ("micro_f1", "micro"))
    }
    expected |= {"accuracy": metrics.accuracy_score(labels, predicted), "auc": metrics.roc_auc_score(labels, scores)}
    assert_scores(expected, summary, as_json("eval", tmp_path / "run", "--data", tmp_path / "test.csv"))
    assert read_json(tmp_path / "run/config.json")["problem_type"] == "multi_label_classification"


@pytest.mark.parametrize(("header", "objective"), [("age", "regression"), ("tags", "multi-label")])
def test_images_in_a_table(tmp_path, as_json, capsys, header, objective):
    (images := tmp_path / "images").mkdir()
    rows, rng = [], np.random.default_rng(0)
    for number, color in enumerate(rng.integers(0, 256, (120, 3)).tolist()):
        Image.new("RGB", (8, 8), tuple(color)).save(images / f"{number:04}.png")
        tags = ",".join(name for name, level in zip("rgb", color, strict=True) if level > 127)
        rows.append((f"{number:04}", 1000 + color[0] if header == "age" else tags))
    table = write_csv(tmp_path / "train.csv", f"Id,{header}", rows)
    settings = Settings(
        data=table, test=table, images=images, model="small-cnn", image_size=8, batch_size=16, out=tmp_path / "run"
    )
    summary = fit(*open_task(replace(settings, precision="fp32")), CPU)
    evaluated = as_json("eval", settings.out, "--data", table, "--images", images, "--all-rows")
    name = "mae" if objective == "regression" else "f1"
    assert (evaluated["objective"], evaluated[name]) == (objective, pytest.approx(summary[f"test_{name}"], rel=1e-3))
    assert evaluated["mae"] < 20 if objective == "regression" else evaluated["f1"] > 0.85
    unlabeled = write_csv(tmp_path / "new.csv", "Id", [row[:1] for row in rows[:5]])
    assert kiln(capsys, "predict", settings.out, unlabeled, "--images", images, "--out", tmp_path / "p.csv")[0] == 0
    assert [row["Id"] for row in read_csv(tmp_path / "p.csv")] == [row[0] for row in rows[:5]]


def test_a_model_that_always_answers_the_same_is_called_that(tmp_path, bert, capsys):
    table = write_csv(
        tmp_path / "t.csv",
        "text,label",
        [(" ".join(f"{at:b}".replace("0", "a").replace("1", "b")), int(at % 20 == 7)) for at in range(200)],
    )
    status, _, err = kiln(
        capsys, "train", "--data", table, "--model", bert, "--out", run := tmp_path / "run", "--epochs", 1, "--lr", 0.01
    )
    said = "no better than the majority class: always predicting"
    summary = read_json(run / "summary.json")
    assert (status, said in err, summary["val_accuracy"], summary["val_f1"]) == (0, True, 0.95, pytest.approx(19 / 39))
    assert said in kiln(capsys, "eval", run, "--data", table)[2]
    assert kiln(capsys, "report", run)[0] == 0
    assert said in (run / "report.html").read_text().partition('class="tiles"')[0]


def test_a_published_model_is_evaluated_by_its_names_or_numbers(tmp_path, bert, as_json, capsys):
    model = shutil.copytree(bert, tmp_path / "model")
    transformers.AutoConfig.from_pretrained(bert, id2label={0: "NO", 1: "YES", 2: "MAYBE"}).save_pretrained(model)
    texts, labels = ["a b", "c d e", "f", "g h"], [2, 0, 1, 2]
    logits = [
        transformers.pipeline("text-classification", str(model), function_to_apply="none", top_k=None)(text)[0]
        for text in texts
    ]
    logits = [
        [{each["label"]: each["score"] for each in row}[name] for name in ("NO", "YES", "MAYBE")] for row in logits
    ]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()
    for names in ("012", ["no", "yes", "maybe"]):
        table = write_csv(tmp_path / "t.csv", "text,label", zip(texts, (names[label] for label in labels), strict=True))
        assert as_json("eval", model, "--data", table)["loss"] == pytest.approx(loss)
    status, _, err = kiln(
        capsys, "eval", model, "--data", write_csv(tmp_path / "t.csv", "text,label", [("a b", "good")])
    )
    assert (status, "lacks: 'good'" in err) == (2, True)


def test_an_imagenet_model_is_evaluated_by_synsets(tmp_path, as_json):
    (folder := tmp_path / "model").mkdir()
    state = timm.create_model("test_resnet").state_dict()
    state["fc.bias"][1] = 100
    safetensors.torch.save_file(state, folder / "model.safetensors")
    (folder / "kiln-model.json").write_text('{"model": "test_resnet"}')
    images = write_images(tmp_path / "images", each=2)
    for own, name in (("red", "n01443537"), ("green", "tench"), ("blue", "hen")):
        (images / own).rename(images / name)
    assert as_json("eval", folder, "--data", images)["per_class"]["n01443537"] == pytest.approx(
        {"precision": 1 / 3, "recall": 1, "f1": 0.5, "samples": 2}
    )


def test_an_earlier_run_on_images_is_a_model(tmp_path, image_folder):
    first = Settings(data=image_folder, model="small-cnn", image_size=8, epochs=1, out=tmp_path / "first")
    fit(*open_task(first), CPU)
    saved = safetensors.torch.load_file(first.out / "model.safetensors")
    for new in ([], ["6.weight", "6.bias"]):
        task, settings = open_task(Settings(data=image_folder, model=str(first.out)))
        state = task.build_model().state_dict()
        assert [name for name in state if not torch.equal(state[name], saved[name])] == new
        assert (settings.image_size, task.describe()["model"]) == (8, "small-cnn")
        next(image_folder.iterdir()).rename(image_folder / f"other{len(new)}")


def test_predictions_stay_text_in_a_spreadsheet_and_overwrite_only_their_own(tmp_path, capsys):
    run, texts = text_run(tmp_path / "run", "text-classification"), ["=1+1 a", "@a b", "-a b", 'a, "b"\nc']
    table = write_csv(tmp_path / "new.csv", "textID,text", zip(["-7", "=A1", "007", "x"], texts, strict=True))
    out = tmp_path / "out.csv"
    assert [kiln(capsys, "predict", run, table, "--out", out)[0] for _ in range(2)] == [0, 0]
    rows = read_csv(out)
    assert list(rows[0])[:5] == ["textID", "input", "prediction", "probability", "probability_bad"]
    assert [(row["textID"], row["input"]) for row in rows] == [
        ("-7", "'=1+1 a"),
        ("'=A1", "'@a b"),
        ("007", "'-a b"),
        ("x", texts[3]),
    ]
    before = table.read_bytes()
    assert (kiln(capsys, "predict", run, table, "--out", table)[0], table.read_bytes()) == (2, before)


def released_tables(folder):
    """With the flags that make this version read each as the first release did."""
    rows = [(f"a b {'c ' * at}", f"d e f g h i {'j ' * at}", at % 2, at / 4) for at in range(24)]
    yield write_csv(folder / "pair.csv", "title,content,label", [row[:3] for row in rows]), {"text_column": "content"}
    names = [(f"k {'l' * (at + 1)}", "d e f g h i " * 2 + "j " * at, at % 2) for at in range(24)]
    yield write_csv(folder / "longer.csv", "who,said,label", names), {"text_column": "said"}
    yield write_csv(folder / "scores.csv", "text,label", [row[::3] for row in rows]), {"objective": "classification"}
    tags = [(row[0], ["a", "b", "a,b"][at % 3]) for at, row in enumerate(rows)]
    yield write_csv(folder / "tags.csv", "text,label", tags), {"objective": "classification"}
    table = pyarrow.parquet.read_table(path := as_parquet(write_images(folder / "images"), folder / "images.parquet"))
    pyarrow.parquet.write_table(table.append_column("note", [[row[0] for row in (rows * 2)[:36]]]), path)
    yield path, {"text_column": "note"}


def test_a_run_that_the_first_release_began_resumes_on_what_it_was_trained_on(tmp_path, bert):
    for table, flags in released_tables(tmp_path):
        settings = Settings(data=table, model=bert, out=tmp_path / table.stem, epochs=2)
        stopped_at(1, *open_task(replace(settings, **flags)))
        settings = with_data_defaults(settings)
        assert fit(*open_task(settings, resumed_spec(settings)), CPU)["status"] == "done"
        assert read_events(settings.out, "resume")[0]["step"] == 1
        with pytest.raises(InputError):  # a new run reads it otherwise
            fit(*open_task(settings), CPU)
