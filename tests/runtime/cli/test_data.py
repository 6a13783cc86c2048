"""`kiln data`, and the dataset reading that it shares with `train`."""

import json
import shutil
import unicodedata

import pytest
from PIL import Image

from tests.runtime.inference.runs import kiln
from tests.runtime.training import write_images


@pytest.fixture
def data(capsys):
    def report(*arguments, status=0):
        exit_status, out, err = kiln(capsys, "data", *arguments, "--json")
        assert exit_status == status, err
        return json.loads(out) if out else err

    return report


def table(path, labels, start=0):
    rows = "".join(f"a review of some length number {start + number},{label}\n" for number, label in enumerate(labels))
    path.write_text(f"text,label\n{rows}")
    return path


def causes(report):
    return " ".join(finding["cause"] for finding in report["findings"])


def test_mixed_formats_and_junk_files_give_the_same_report(data, image_folder):
    clean = data(image_folder)
    assert [clean[key] for key in ("kind", "samples", "skipped", "findings")] == ["images", 36, 0, []]
    assert clean["classes"] == {"blue": 12, "green": 12, "red": 12}
    (image_folder / "red/0.png").rename(image_folder / "red/0.JPG")
    Image.open(image_folder / "red/1.png").save(image_folder / "red/1 照片.WebP", lossless=True)
    (image_folder / "red/1.png").unlink()
    for junk in ("red/.DS_Store", "red/desktop.ini", "red/._2.png", "System Volume Information/a.png", "labels.csv"):
        (image_folder / junk).parent.mkdir(exist_ok=True)
        (image_folder / junk).touch()
    unused = [str(image_folder / name) for name in ("labels.csv", "red/desktop.ini")]
    assert data(image_folder) == clean | {"unused_files": unused}


def test_damage_is_counted_and_named_and_too_much_is_refused(data, image_folder):
    data(image_folder)  # what it has cached must not hide the change
    cut = image_folder / "red/0.png"
    cut.write_bytes(cut.read_bytes()[:200])
    report = data(image_folder, status=2)
    assert (report["samples"], report["skipped"], report["unreadable"][0]["name"]) == (35, 1, str(cut))
    assert data(image_folder, "--max-skipped", 0.05) == report


def test_splits_under_one_root_are_found_and_compared(data, tmp_path):
    train, val = write_images(tmp_path / "root/Train"), write_images(tmp_path / "root/valid", each=3, seed=1)
    write_images(tmp_path / "root/test", each=1, seed=2)
    (train / "red").rename(train / unicodedata.normalize("NFD", "rosé"))
    (val / "red").rename(val / "rosé")
    shutil.rmtree(val / "blue")
    shutil.copy(train / "green/5.png", val / "green/copy.png")
    report = data(tmp_path / "root")
    assert report["split"] == {"blue": [12, 0], "green": [11, 4], "rosé": [12, 3]}
    assert report["overview"]["overlap"] == "1 training samples are left out, since the validation data has them"
    assert "missing from the validation split: blue" in causes(report)


def test_a_class_may_be_called_train(data, image_folder):
    (image_folder / "red").rename(image_folder / "train")
    assert list(data(image_folder)["classes"]) == ["blue", "green", "train"]


def test_tables_that_were_split_while_sorted_are_reported(data, tmp_path):
    table(tmp_path / "reviews_train.csv", [2] * 90 + [10] * 10)
    table(tmp_path / "reviews_dev.csv", [10] * 40 + [7], start=100)
    report = data(tmp_path)
    assert (report["kind"], list(report["classes"].items())) == ("text", [("2", 90), ("10", 10)])
    assert "very different label balance" in causes(report)
    assert "missing from the training split: 7" in causes(report)


@pytest.mark.parametrize(
    ("path", "message"),
    [("PICTURES/Red", "use --data {}/pictures/red"), ("a.zip", "unpack it"), ("pictures/red", "FOLDER/CLASS/IMAGE")],
)
def test_the_wrong_path_gets_its_fix(data, image_folder, tmp_path, path, message):
    (tmp_path / "a.zip").write_bytes(b"PK\3\4")
    assert message.format(tmp_path) in data(tmp_path / path, status=2)


def test_the_plain_output_shows_classes_and_warnings(capsys, tmp_path):
    _, out, _ = kiln(capsys, "data", table(tmp_path / "t.csv", ["good"] * 20 + ["bad"] * 10 + ["Good"]))
    assert "       19       2  good\n" in out
    assert "merged into one class: 'Good' = 'good'" in out


def test_a_word_in_a_files_name_does_not_make_it_the_training_split(data, tmp_path):
    for start, name in enumerate(("bus_reviews.csv", "train_reviews.csv")):
        table(tmp_path / name, ["a", "b"] * 5, start=10 * start)
    assert data(tmp_path)["samples"] == 20
    (tmp_path / "train_reviews.csv").rename(tmp_path / "train.csv")
    assert "and not bus_reviews.csv" in causes(data(tmp_path))


def test_a_test_file_without_labels_is_not_scored_on_another_column(data, tmp_path):
    rows = [f"{number},{number % 2},a tweet of some length {number}" for number in range(60)]
    (tmp_path / "train.csv").write_text(
        "\n".join(["id,verified,text,target", *(f"{row},{int(row[-1]) % 3}" for row in rows[:40])])
    )
    (tmp_path / "test.csv").write_text("\n".join(["id,verified,text", *rows[40:]]))
    report = data(tmp_path)
    assert (report["val_path"], report["train_samples"] + report["val_samples"]) == (None, 40)
    assert "has them in 'target'" in data(tmp_path / "train.csv", "--val", tmp_path / "test.csv", status=2)


def test_images_that_are_not_read_and_splits_of_other_names_are_mentioned(data, tmp_path):
    for seed, name in enumerate(("甲", "乙")):
        write_images(tmp_path / name, each=2, seed=seed)
    shutil.copy(tmp_path / "甲/red/0.png", tmp_path)
    message = causes(data(tmp_path))
    assert "1 images are not in a class folder" in message
    assert "乙 and 甲 are treated as classes" in message


def test_numbers_that_are_all_different_are_refused_as_classes(capsys, tmp_path):
    path = table(tmp_path / "t.csv", [number / 7 for number in range(200)])
    status, _, err = kiln(capsys, "data", path, "--objective", "classification")
    assert (status, "--objective regression" in err) == (2, True)
