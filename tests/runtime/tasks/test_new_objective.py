"""A new objective is a spec and a class: a copy of the runtime that has only those added can use it everywhere."""

import json
import random
import shutil
from pathlib import Path

import pytest

import kiln as package
from kiln.settings.specs import OBJECTIVE_SPECS, Target
from kiln.tasks.objectives import OBJECTIVES
from tests.runtime.chat import chat_model, write_chats, write_preferences, write_rows
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.inference.runs import text_run
from tests.runtime.training import write_images

pytestmark = pytest.mark.ci

LABELS = {
    Target.CLASS: lambda text: text[0],
    Target.NUMBER: lambda text: text.count("a") + 0.5,
    Target.LABEL_SET: lambda text: ",".join(sorted({*text[:3].split()})),
}


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A folder whose `kiln` has a twin of each built-in objective. `python -m` looks in the working folder first."""
    folder = tmp_path_factory.mktemp("extended")
    copy = shutil.copytree(Path(package.__file__).parent, folder / "kiln")
    specs, objectives = copy / "settings/specs.py", copy / "tasks/objectives.py"
    added = "".join(
        f'"new-{name}": ObjectiveSpec("it", {spec.target}, needs_lora={spec.needs_lora}),'
        for name, spec in OBJECTIVE_SPECS.items()
    )
    specs.write_text(specs.read_text().replace("\nOBJECTIVE_SPECS = {", f"\nOBJECTIVE_SPECS = {{{added}"))
    with objectives.open("a") as file:
        for name, kind in OBJECTIVES.items():
            file.write(f'class New({kind.__name__}):\n    name = "new-{name}"\nOBJECTIVES[New.name] = New\n')
    return folder


def data_and_model(target, folder):
    data, rng = folder / "data.jsonl", random.Random(0)
    texts = [" ".join(rng.choices("abc", k=8)) for _ in range(60)]
    if target in LABELS:
        model = text_run(folder / "model", "text-classification")
        for name in ("model.json", "settings.json"):
            (model / name).unlink()
        return write_rows(data, [{"text": text, "label": LABELS[target](text)} for text in texts]), model
    if target == Target.TEXT:
        write_rows(data, [{"text": text} for text in texts])
    else:
        (write_chats if target == Target.ANSWERS else write_preferences)(data)
    return data, chat_model(folder / "model")


def results_of(objective, data, model, cwd):
    run, table = data.with_name(objective), data.with_name(f"{objective}.csv")
    flags = ("--data", data, "--model", model, "--out", run, "--max-steps", 2, "--max-length", 32)
    if OBJECTIVE_SPECS[objective.removeprefix("new-")].target in (Target.ANSWERS, Target.PREFERENCE):
        flags = (*flags[:-2], "--sample-answers", 0)
    summary = kiln_json("train", "--objective", objective, *flags, cwd=cwd)
    evaluated = kiln_json("eval", run, "--data", data, cwd=cwd)
    kiln("predict", run, "a b c", "--out", table, cwd=cwd)
    assert evaluated["objective"] == objective
    lr = json.loads((run / "settings.json").read_text())["lr"]
    return lr, summary["val_loss"], evaluated["samples"], evaluated["loss"], table.read_text()


@pytest.mark.parametrize(
    "name",
    [name if name == "multi-label" else pytest.param(name, marks=pytest.mark.release) for name in OBJECTIVES],
)
def test_a_twin_trains_evaluates_and_predicts_as_the_built_in_objective(extended, tmp_path, name):
    data, model = data_and_model(OBJECTIVE_SPECS[name].target, tmp_path)

    assert results_of(f"new-{name}", data, model, extended) == results_of(name, data, model, extended)


def test_a_new_objective_of_classes_takes_class_folders(extended, tmp_path):
    flags = ("--data", write_images(tmp_path / "pets"), "--model", "small-cnn", "--max-steps", 2)
    new, built_in = (
        kiln_json("train", "--objective", name, "--out", tmp_path / name, *flags, cwd=extended)
        for name in ("new-classification", "classification")
    )
    assert new["val_loss"] == built_in["val_loss"]
    assert json.loads((tmp_path / "new-classification/model.json").read_text())["task"] == "image-new-classification"
