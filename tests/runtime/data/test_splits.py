"""No score is leaked, several --data are mixed, and a resume reads the data as the run began."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.cli.data import inspect_data
from kiln.data.index import IndexBuilder
from kiln.data.indexing import begin_indexing, text_layout
from kiln.data.sources import data_of
from kiln.data.spec import DataSpec
from kiln.data.splits import make_splits
from kiln.data.tables import Row
from kiln.data.tokens import Counted, count_text
from kiln.errors import InputError
from kiln.rundir.folder import output_dir_of
from kiln.settings import Settings, resolve_settings
from kiln.settings.resolve import as_flags, settings_from_keywords
from tests.runtime.training import write_images


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reviews(numbers, **more):
    return [{"text": f"this is review number {number}", "label": number % 2} | more for number in numbers]


def sizes(data, **flags):
    report = inspect_data(settings_from_keywords({"data": data} | flags, {}))[0]
    return report["train_samples"], report["val_samples"], report["test_samples"]


def indexed(asked, spec=None):
    data = begin_indexing(data_of(asked, spec), asked, spec)
    data.open_tables(text_layout(data.found, replace(asked, objective=data.objective), data.spec))
    data.index_tables(lambda table: Counted(count_text(table)))
    return data


def rows_of(asked):
    data = indexed(asked)
    rows = list(data.tables["train"].rows())
    return {name: [rows[row] for row in part.rows] for name, part in data.splits(asked).parts().items()}


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["reviews.jsonl"], ["test.jsonl"]),
        (["a.jsonl", "b.jsonl"], ["reviews_test.jsonl"]),
        (["drugsComTrain_raw.jsonl"], ["drugsComTest_raw.jsonl"]),
        (["contest.jsonl", "latest.jsonl"], ["testset.jsonl"]),
        (["Training Data/a.jsonl"], ["Test Data/a.jsonl"]),
        (["news/news-bydate-train/a.jsonl"], ["news/news-bydate-test/a.jsonl"]),
        (["训练集.jsonl"], ["测试集.jsonl"]),
        (["2024/a.jsonl", "b.jsonl"], ["test/a.jsonl"]),
        (["part-0.jsonl", "part-1.jsonl"], ["test-00000-of-00002.jsonl", "test-00001-of-00002.jsonl"]),
    ],
)
def test_a_test_split_is_only_scored_whatever_lies_beside_it(tmp_path, trained, tested):
    for names, numbers in ((trained, range(200)), (tested, range(200, 260))):
        for name, part in zip(names, np.array_split(numbers, len(names)), strict=True):
            write(tmp_path / name, reviews(part.tolist()))
    assert sizes(tmp_path) == (180, 20, 60)


def test_a_test_split_deep_in_the_folder_is_refused_unless_it_is_declared(tmp_path):
    for at, name in enumerate(("en/reviews", "en/test", "de/reviews")):
        write(tmp_path / f"all/{name}.jsonl", reviews(range(100 * at, 100 * at + 100)))
    with pytest.raises(InputError, match=r"en/test\.jsonl looks like test data"):
        sizes(tmp_path / "all")
    assert sizes(tmp_path / "all", test=tmp_path / "all/en/test.jsonl") == (180, 20, 100)
    assert sizes((tmp_path / "all").rename(tmp_path / "train")) == (270, 30, 0)


def test_test_images_are_no_class(tmp_path):
    write_images(tmp_path / "pets", each=10)
    write_images(tmp_path / "pets/test", each=2, seed=1)
    assert sizes(tmp_path / "pets") == (27, 3, 6)
    (tmp_path / "pets/test/red").rename(tmp_path / "pets/red/test")
    with pytest.raises(InputError, match="red/test looks like test data"):
        sizes(tmp_path / "pets")


@pytest.mark.parametrize("folder", ["seg_{0}/seg_{0}", "xray/chest_xray/{0}", "{0}ing_set"])
def test_image_splits_are_found_as_they_are_published(tmp_path, folder):
    write_images(tmp_path / folder.format("train"), each=10)
    write_images(tmp_path / folder.format("test"), each=2, seed=1)
    assert sizes(tmp_path) == (27, 3, 6)


def test_a_class_may_have_the_word_of_a_split_in_its_name(tmp_path):
    write_images(tmp_path, each=10)
    (tmp_path / "red").rename(tmp_path / "bullet_train")
    (tmp_path / "green").rename(tmp_path / "test_tube")
    assert sizes(tmp_path) == (27, 3, 0)


@pytest.mark.parametrize("placeholder", [-1, "?", 0])
def test_a_placeholder_in_the_rows_marked_test_is_no_class(tmp_path, placeholder):
    rows = reviews(range(100), split="train") + reviews(range(100, 130), split="test", label=placeholder)
    asked = Settings(data=write(tmp_path / "a.jsonl", rows))
    splits = indexed(asked).splits(asked)
    assert (splits.classes, len(splits.train), len(splits.val), splits.test) == (["0", "1"], 90, 10, None)


def test_labels_that_differ_in_case_are_one_class_unless_they_are_letters(tmp_path):
    for name, labels in (("train", ["good", "good", "Good", "bad", "A", "a"] * 5), ("val", ["GOOD", "bad", "a"])):
        write(tmp_path / f"{name}.jsonl", [{"text": f"{name} review {n}", "label": x} for n, x in enumerate(labels)])
    splits = indexed(asked := Settings(data=tmp_path)).splits(asked)
    counts = zip(splits.classes, splits.counts(splits.train), splits.counts(splits.val), strict=True)
    assert sorted(counts) == [("A", 5, 0), ("a", 5, 1), ("bad", 5, 1), ("good", 15, 1)]


def test_tables_whose_labels_do_not_fit_together_are_not_mixed(tmp_path):
    numbers = write(tmp_path / "numbers.jsonl", reviews(range(60)))
    names = [row | {"label": ("neg", "pos")[row["label"]]} for row in reviews(range(60, 120))]
    with pytest.raises(InputError, match=r"has the labels 0, 1, and .* only others: neg, pos"):
        sizes([numbers, write(tmp_path / "names.jsonl", names)])
    scores = [row | {"label": n / 7} for n, row in enumerate(names)]
    with pytest.raises(InputError, match=r"is for classification, and .* for regression"):
        sizes([numbers, write(tmp_path / "scores.jsonl", scores)])
    assert sum(sizes([numbers, write(tmp_path / "neutral.jsonl", reviews(range(60, 80), label=2))])) == 80


def test_a_test_file_that_comes_later_does_not_stop_a_resume(tmp_path):
    write(tmp_path / "reviews.jsonl", reviews(range(60)))
    first = indexed(asked := Settings(data=tmp_path))
    write(tmp_path / "test.jsonl", reviews(range(60, 70)))
    before, after = first.splits(asked), indexed(asked, first.inferred(asked)).splits(asked)
    assert after.digest(after.train) == before.digest(before.train)


def test_a_manual_may_have_a_chapter_on_tests(tmp_path):
    for name in ("guide/unit-test.txt", "guide/test/fixtures.txt", "load-test.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"All about {name}.")
    assert sizes(tmp_path, objective="causal-lm") == (2, 1, 0)


def test_rows_that_name_their_split_go_there(tmp_path):
    rows = reviews(range(100), split="train") + reviews(range(100, 130), split="Test")
    assert sizes(write(tmp_path / "a.jsonl", rows)) == (90, 10, 30)
    assert sizes(write(tmp_path / "a.jsonl", rows + reviews(range(130, 150), split="dev"))) == (100, 20, 30)
    assert sizes(write(tmp_path / "a.jsonl", reviews(range(100), split="test"))) == (90, 10, 0)


@pytest.mark.parametrize("at_root", [False, True])
def test_an_imagefolder_needs_no_flag_and_keeps_its_splits_apart(tmp_path, at_root):
    rows = {}
    for seed, (split, each) in enumerate((("train", 10), ("test", 2))):
        (tmp_path / "photos" / split).mkdir(parents=True)
        for at, file in enumerate(sorted(write_images(tmp_path / split, each=each, seed=seed).glob("*/*"))):
            file.rename(tmp_path / f"photos/{split}/{at}.png")
            row = {"file_name": f"{split}/{at}.png" if at_root else f"{at}.png", "label": file.parent.name}
            rows.setdefault("." if at_root else split, []).append(row)
    for folder, own in rows.items():
        write(tmp_path / "photos" / folder / "metadata.jsonl", own)
    assert sizes(tmp_path / "photos") == (27, 3, 6)


def test_the_same_data_on_both_sides_is_kept_and_called_a_training_score(tmp_path):
    path = write(tmp_path / "a.jsonl", reviews(range(40)))
    report = inspect_data(Settings(data=path, val=path))[0]
    assert (report["train_samples"], report["val_samples"]) == (40, 40)
    assert "is a training score" in report["findings"][0]["cause"]


def test_a_validation_split_that_is_a_copy_of_the_test_split_chooses_nothing(tmp_path):
    for name, numbers in (("train", range(100)), ("val", range(100, 130)), ("test", range(100, 130))):
        write(tmp_path / f"{name}.jsonl", reviews(numbers))
    assert sizes(tmp_path) == (90, 10, 30)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=3, max_size=3))
def test_two_splits_share_nothing_unless_they_are_the_same_data(keys):
    indexes = {}
    for name, own in zip(("train", "val", "test"), keys, strict=True):
        builder = IndexBuilder()
        for key in own:
            builder.add(Row("", None, ""), key)
        indexes[name] = builder.build()
    parts = make_splits(indexes, objective="causal-lm", seed=0, any_order=False).parts()
    train, val, test = (set(parts[name].keys.tolist()) for name in indexes)
    assert train and val and test
    for one, other in ((train, val), (train, test), (val, test)):
        assert not one & other or len(one & other) > 0.9 * max(len(one), len(other))
    if not keys[0] & keys[1] and not keys[1] & keys[2] and 2 * len(keys[0] & keys[2]) <= len(keys[0]):
        assert (train, val, test) == (keys[0] - keys[2], keys[1], keys[2])


def turns(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.parametrize(
    "row",
    [
        lambda prompt, n: {"prompt": prompt, "chosen": f"a good answer {n}", "rejected": f"a bad answer {n}"},
        lambda prompt, n: turns(prompt, f"an answer {n}"),
        lambda prompt, n: turns("Hi", "Hello", prompt, "Yes", *["And then?", "More"] * n),
        lambda prompt, n: turns("a long preamble that every row begins with", "OK", prompt, f"an answer {n}"),
        lambda prompt, n: {"premise": prompt, "hypothesis": f"it follows that {n} and {prompt}", "label": n % 2},
    ],
)
def test_rows_with_one_prompt_stay_on_one_side(tmp_path, row):
    rows = [row(f"the question number <{number}>?", n) for number in range(40) for n in range(4)]
    parts = rows_of(Settings(data=write(tmp_path / "a.jsonl", rows)))
    train, val = (
        {(row.conversation.as_json if row.conversation else row.text).split("<")[1].split(">")[0] for row in part}
        for part in parts.values()
    )
    assert (len(train), len(val), train & val) == (36, 4, set())


def test_each_data_has_its_own_columns_limit_and_weight(tmp_path):
    large = write(tmp_path / "large.jsonl", sorted(reviews(range(1000)), key=lambda row: row["label"]))
    (small := tmp_path / "small.csv").write_text("class,body\n" + "".join(f"{n % 2},my note {n}\n" for n in range(50)))
    asked = settings_from_keywords({"data": [f"{large}#limit=150", f"{small}#weight=2.5"]}, {})
    parts = rows_of(asked)
    seen, held = Counter(row.text for row in parts["train"]), [row.text for row in parts["val"]]
    notes = [count for text, count in seen.items() if "note" in text]
    assert len(seen) + len(held) == 200 and not seen.keys() & held
    assert set(notes) == {2, 3} and abs(sum(notes) - 2.5 * len(notes)) <= 1
    assert {row.label for row in parts["train"] if "review" in row.text} == {"0", "1"}
    assert output_dir_of(asked).name.startswith("large-small-")
    assert as_flags({"data": asked.data}) == ["--data", f"{large}#limit=150", "--data", f"{small}#weight=2.5"]


def test_class_folders_mix_too_but_not_with_text(tmp_path):
    one, other = write_images(tmp_path / "a", each=10), write_images(tmp_path / "b", each=20, seed=1)
    assert sum(sizes([one, f"{other}#limit=15"])) == 45
    with pytest.raises(InputError, match="different kinds of data"):
        sizes([one, write(tmp_path / "a.jsonl", reviews(range(9)))])


@pytest.mark.parametrize("option", ["limit=0", "limit=1.5", "weight=0", "weight=nan", "weight=1e9", "limit="])
def test_a_bad_limit_or_weight_is_refused(option):
    with pytest.raises(InputError, match="--data cannot be"):
        resolve_settings({"data": f"a.csv#{option}"}, {})


def test_a_resume_reads_the_columns_and_splits_that_the_run_began_with(tmp_path):
    rows = [{"text": f"this is review number {n}", "split": "train", "grade": n / 7} for n in range(60)]
    write(tmp_path / "data/train.jsonl", rows)
    first = indexed(asked := Settings(data=tmp_path / "data"))
    spec = DataSpec.from_json(json.loads(json.dumps(first.inferred(asked).to_json())))
    assert (spec, spec.objective, spec.sources[0].columns.labels) == (first.inferred(asked), "regression", ("grade",))
    write(tmp_path / "data/train.jsonl", [row | {"label": n % 2} for n, row in enumerate(rows)])
    write(tmp_path / "data/val.jsonl", reviews(range(9)))
    moved = Settings(data=(tmp_path / "data").rename(tmp_path / "moved"))
    before, after = first.splits(asked), indexed(moved, spec).splits(moved)
    assert [after.digest(part) for part in (after.train, after.val)] == list(
        map(before.digest, before.parts().values())
    )


@pytest.mark.parametrize(
    ("column", "trained", "tested"),
    [
        ("Usage", "Training", "PublicTest"),
        ("data_type", "train", "holdout"),
        ("is_test", 0, 1),
        ("is_train", True, False),
    ],
)
def test_a_column_of_splits_is_known_by_its_values_or_as_a_flag(column, trained, tested, tmp_path):
    rows = reviews(range(40), **{column: trained}) + reviews(range(40, 50), **{column: tested})
    assert sizes(write(tmp_path / "d.jsonl", rows)) == (36, 4, 10)


def test_a_flag_that_most_rows_are_valid_holds_nothing_out(tmp_path):
    assert sizes(write(tmp_path / "d.jsonl", reviews(range(38), valid=True) + reviews([38, 39], valid=False)))[0] == 36


def test_test_rows_with_no_label_are_not_counted_as_unreadable(tmp_path):
    rows = reviews(range(40), split="train") + reviews(range(40, 80), split="test", label=None)
    assert sizes(write(tmp_path / "d.jsonl", rows))[:2] == (36, 4)


def test_a_label_that_the_first_rows_lack_is_not_passed_over(tmp_path):
    rows = [{"text": f"this is review number {number}", "shop": "ab"[number % 2]} for number in range(1100)]
    path = write(tmp_path / "d.jsonl", [*rows, rows[0] | {"label": 1}])
    with pytest.raises(InputError, match="has the key 'label'"):
        sizes(path)
    assert sum(sizes(path, label_column="shop")[:2]) == 1101
