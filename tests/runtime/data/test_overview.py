"""The dataset summary and warnings that `train` and `kiln data` print."""

import json
import os
import time
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from PIL import Image

from kiln.cli.data import inspect_data
from kiln.data import files
from kiln.data.splits import check_data_quality
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.data.vision.test_dataset import deep_png
from tests.runtime.inference.runs import kiln, text_run
from tests.runtime.toy import Toy, whole
from tests.runtime.training import CPU, write_images


def table(path, labels, encoding="utf-8", text="a b c"):
    rows = [f'{at},{text} {"d " * at},"{label}",x' for at, label in enumerate(labels)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["id,text,label,note", *rows]), encoding)
    return path


def report_on(data, **flags):
    report = inspect_data(Settings(data=data, **flags))[0]
    return report | {"causes": " ".join(finding["cause"] for finding in report["findings"])}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(text_run(tmp_path_factory.mktemp("models") / "bert", "text-classification"))


def test_thousands_stay_apart_and_merged_spellings_are_named(tmp_path):
    report = report_on(table(tmp_path / "t.csv", ["1", "1,000", "10", "10,000"] * 3))
    assert (list(report["classes"]), "spelled" in report["causes"]) == (["1", "10", "1,000", "10,000"], False)
    assert (
        "'250' = '250.0' = '250.00'" in report_on(table(tmp_path / "t.csv", ["250", "250.0", "250.00", "4"]))["causes"]
    )
    across = report_on(table(tmp_path / "t.csv", "0101"), val=table(tmp_path / "v.csv", ["0.0", "1.0"], text="e"))
    assert "'0' = '0.0'; '1' = '1.0'" in across["causes"]


def test_a_class_that_is_a_dangling_link_is_refused(image_folder):
    (image_folder / "001.yellow").symlink_to("/mnt/not-mounted")
    with pytest.raises(InputError, match=r"(?s)001\.yellow is a link to /mnt/not-mounted.*mount"):
        report_on(image_folder)


@pytest.mark.parametrize(
    ("place", "target"), [("red/up", ".."), ("red/up", "../.."), ("all", "."), ("red/more", "gone")]
)
def test_a_link_back_up_or_to_nowhere_adds_nothing_and_is_named(image_folder, place, target):
    (image_folder / place).symlink_to(target)
    report = report_on(image_folder)
    assert report["classes"] == {"blue": 12, "green": 12, "red": 12}
    assert f"{place} is not followed" in report["causes"]


def sixteen_bits(folder, *values):
    for number, value in enumerate(values * 4):
        (folder / str(value)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8 + number), value, np.uint16)).save(folder / f"{value}/{number}.png")
    return Settings(data=folder, val=folder, model="small-cnn", image_size=8, out=folder.with_name("run"), epochs=20)


@pytest.mark.parametrize(("values", "read"), [((1024, 4095), {64, 255}), ((16384, 65535), {64, 255})])
def test_twelve_bit_images_fill_the_range_in_training_and_in_predict(tmp_path, capsys, values, read):
    task, asked = open_task(sixteen_bits(tmp_path / "scans", *values))
    assert set(whole(task.val_set).tensors["pixels"].unique().tolist()) == read
    assert ("16-bit images" in task.describe_data()) == (values[1] == 4095)
    summary = fit(task, asked, CPU)
    answers = json.loads(kiln(capsys, "predict", asked.out, asked.data, "--json")[1])
    losses = [-np.log(each["probabilities"][each["input"].split("/")[-2]]) for each in answers]
    assert np.mean(losses) == pytest.approx(summary["val_loss"], rel=1e-3)


def test_one_bright_image_among_dark_ones_is_warned_of(tmp_path):
    task = open_task(sixteen_bits(tmp_path / "scans", 900, 4000, 65535))[0]
    assert any("nearly black" in finding.cause for finding in check_data_quality(task.selection))


def test_train_and_the_report_show_what_is_trained_on_and_what_is_not(tmp_path, bert, capsys):
    for name in ("train", "dev", "test"):
        table(tmp_path / f"data/{name}.csv", ["no", "yes"] * 5, "cp1252", text=f"a b c d e café {name}")
    flags = "--model", bert, "--lora", "--lora-rank", 1, "--max-steps", 1, "--max-length", 12, "--out", tmp_path / "run"
    status, output, _ = kiln(capsys, "train", "--data", tmp_path / "data", "--encoding", "cp1252", *flags)
    kiln(capsys, "report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text().replace("&#39;", "'")
    assert status == 0
    for words in (
        "data/train.csv",
        "data/dev.csv",
        "'no' 5 + 5, 'yes' 5 + 5",
        "cp1252",
        "'id', 'note'",
        "data/test.csv",
        "5 training texts reach --max-length 12",
        "'a b c d e [UNK] [UNK] d",
        "258 of 3,",
    ):
        assert words in output.partition("\ndevice")[0] and words in page, output


def test_a_split_beside_the_file_and_files_of_other_kinds_are_named(tmp_path, image_folder):
    train, dev = (table(tmp_path / f"{name}.csv", "0101") for name in ("train", "dev"))
    assert report_on(train)["unused_files"] == [str(dev)]
    (image_folder / "red/clip.mp4").touch()
    assert report_on(image_folder)["unused_files"] == [str(image_folder / "red/clip.mp4")]


@pytest.mark.parametrize("out", ["runs/first", "."])
def test_a_second_run_reads_none_of_the_first_ones_files(tmp_path, bert, out):
    data = table(tmp_path / "data/reviews.csv", "01" * 10).parent
    asked = Settings(data=data, model=bert, out=data / out, cache=data / "cache", max_steps=1)
    first, filled = open_task(asked)
    fit(first, filled, CPU)
    assert open_task(asked)[0].identity() == first.identity()


def test_a_folder_of_runs_does_not_turn_a_split_into_a_class(tmp_path):
    write_images(tmp_path / "train")
    asked = Settings(data=tmp_path, model="small-cnn", image_size=8, out=tmp_path / "runs/first", max_steps=1)
    fit(*open_task(asked), CPU)
    assert open_task(asked)[0].selection.classes == ["blue", "green", "red"]


@pytest.mark.parametrize("name", ["tokens", "offsets.npy", "census.npz", "census.json", "sizes.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)], ids=["missing", "truncated"])
def test_a_damaged_token_cache_is_made_again(tmp_path, bert, name, damage):
    asked = Settings(data=table(tmp_path / "t.csv", "01" * 10), model=bert, cache=tmp_path / "cache")
    before = whole(open_task(asked)[0].train_set).tensors["input_ids"]
    damage(next(asked.cache.glob(f"index-*/{name}")))
    assert whole(open_task(replace(asked))[0].train_set).tensors["input_ids"].equal(before)


def test_the_cache_drops_its_own_unused_entries_alone(tmp_path):
    old, in_use, mine = f"staged/{'a' * 16}", f"staged/{'b' * 16}", ["index-of-mine", "staged/mine"]
    for name in (f"index-{'0' * 32}", old, in_use, *mine):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "lock").touch()
        if name == in_use:
            files.hold(tmp_path / name)
        os.utime(tmp_path / name, (0, time.time() - 31 * 86400))
    files.cached(tmp_path, "f" * 32, lambda entry: (entry / "x").touch())
    assert sorted(str(lock.parent.relative_to(tmp_path)) for lock in tmp_path.rglob("lock")) == sorted([in_use, *mine])


def test_a_giant_cell_of_a_workbook_is_refused_unread(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["GIANT", 1])
    book.save(tmp_path / "small.xlsx")
    with zipfile.ZipFile(tmp_path / "small.xlsx") as small, zipfile.ZipFile(tmp_path / "t.xlsx", "w", 8) as large:
        for name in small.namelist():
            large.writestr(name, small.read(name).replace(b"GIANT", b"x" * 20_000_000))
    monkeypatch.delattr(openpyxl, "load_workbook")
    with pytest.raises(InputError, match="a cell that is longer than the limit"):
        report_on(tmp_path / "t.xlsx")


def test_escape_codes_and_tabs_in_the_data_do_not_reach_the_terminal(tmp_path, bert, capsys):
    path = table(tmp_path / "t\x1b[2J.csv", ["\x1b[31mred", "two\tcells\nand lines"] * 5)
    outputs = [kiln(capsys, "data", path), kiln(capsys, "data", tmp_path / "no\x1b[2J")]
    outputs.append(kiln(capsys, "train", "--data", path, "--model", bert, "--epochs", 1, "--out", tmp_path / "run"))
    outputs.append(kiln(capsys, "predict", tmp_path / "run", "a\tb\nc\x1b[0m", "d"))
    assert [status for status, _, _ in outputs] == [0, 2, 0, 0]
    assert not any("\x1b" in text for _, *texts in outputs for text in texts)
    assert [line.count("\t") for line in outputs[-1][1].splitlines()] == [2, 2]


def test_mislabeled_and_ignored_files_are_reported(tmp_path, image_folder):
    (image_folder / "red/more").symlink_to("../blue")
    assert "in more than one class" in report_on(image_folder)["causes"]
    (image_folder / "red/more").unlink()
    fit(Toy(), Settings(out=image_folder / "green"), CPU)
    assert report_on(image_folder)["unused_files"] == [f"{image_folder}/green/"]
    for name in ("reviews", "others"):
        table(tmp_path / f"tables/{name}.csv", "0101", text=name)
    (tmp_path / "tables/venv").symlink_to("gone")
    output = report_on(tmp_path / "tables")["causes"]
    assert "venv is not followed" in output


@pytest.mark.release
def test_twelve_bit_color_is_scaled_alike_in_training_in_a_resume_and_in_predict(tmp_path, capsys):
    asked = sixteen_bits(tmp_path / "scans", 1024, 4095)
    for path in asked.data.glob("*/*"):
        path.write_bytes(deep_png(np.full((8, 8 + int(path.stem), 3), int(path.parent.name))))
    assert set(whole(open_task(asked)[0].val_set).tensors["pixels"].unique().tolist()) == {64, 255}
    command = "train", "--data", asked.data, "--model", "small-cnn", "--image-size", 8, "--out", asked.out, "--epochs"
    assert [kiln(capsys, *command, epochs)[0] for epochs in (1, 30)] == [0, 0]
    assert json.loads((asked.out / "model.json").read_text())["bit_depth"] == [16, 12]
    answers = json.loads(kiln(capsys, "predict", asked.out, asked.data, "--json")[1])
    assert all(each["probabilities"][each["input"].split("/")[-2]] > 0.5 for each in answers)


def test_a_resumed_run_keeps_its_bit_depth(tmp_path, capsys, monkeypatch):
    asked = sixteen_bits(tmp_path / "scans", 1024, 4095)
    command = "train", "--data", asked.data, "--model", "small-cnn", "--image-size", 8, "--out", asked.out, "--epochs"
    with monkeypatch.context() as first_release:
        first_release.setattr("kiln.data.vision.index.bits_in_use", lambda headers: 16)
        fit(*open_task(replace(asked, val=None, epochs=1)), CPU)
    for more, depth in (([2], None), ([2, "--fresh"], 12), ([3], 12)):
        assert kiln(capsys, *command, *more)[0] == 0
        assert json.loads((asked.out / "model.json").read_text()).get("bit_depth") == depth
