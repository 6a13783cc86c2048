"""Which columns and which objective a table gets, and when it is refused instead."""

import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from kiln.cli.data import inspect_data
from kiln.data import index
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.declaration import DECLARATIONS
from kiln.tasks.objectives import OBJECTIVES


@pytest.fixture
def report(tmp_path):
    def report(header, rows, **flags):
        with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header.split(",")] * bool(header) + [list(row) for row in rows])
        found, refusal = inspect_data(Settings(data=tmp_path / "t.csv", **flags))
        assert refusal is None
        return found

    return report


def labeled(labels, count=120):
    return [(f"the film number {at}", labels[at % len(labels)]) for at in range(count)]


def test_every_objective_has_its_labels_and_its_flag():
    assert ["auto", *OBJECTIVES] == DECLARATIONS["objective"].kind.metavar.split("|")


@pytest.mark.parametrize(
    ("name", "labels", "objective"),
    [
        ("label", [number / 5 for number in range(26)], "regression"),
        ("label", [f"{number / 5:.1f}".replace(".", ",") for number in range(26)], "regression"),
        ("price", range(1000, 121_000, 1000), "regression"),
        ("age", range(18, 70), "regression"),
        ("rating", [1, 2, 3, 4, 5], "classification"),
        ("label", range(40), "classification"),
        ("class", range(1000, 1400, 10), "classification"),
        ("label", ["250.1", "401.9", "428"], "classification"),
        ("label", ["Sci/Tech", "Food, Drink", "Paris, France", "Lyon, France"], "classification"),
        ("label", ["positive", "very positive", "negative", "very negative"], "classification"),
        ("labels", ["a", "b", "a,b"], "multi-label"),
        ("tags", ["a", "b", "b|a"], "multi-label"),
        ("labels", ["['a']", "['a', 'b']", "[]"], "multi-label"),
        ("labels", ["1", "4", "7", "1,4,7", "4,7"], "multi-label"),
    ],
)
def test_the_objective_is_inferred(report, name, labels, objective):
    assert report(f"text,{name}", labeled(labels))["objective"] == objective


@pytest.mark.parametrize(
    ("name", "labels", "other"),
    [
        ("label", [number / 2 for number in range(1, 11)], "regression"),
        ("target", range(18, 70), "regression"),
        ("code", [f"{number}.1" for number in range(400, 430)], "regression"),
        ("labels", ["a,b", "b,c", "a,c"], "multi-label"),
        ("labels", ["scab", "rust", "rot", "scab rust", "rust rot"], "multi-label"),
        ("labels", ["1", "2", "3", "1,2", "2,3", "1,3"], "multi-label"),
        ("labels", ["a", "b", "a b"], "multi-label"),
    ],
)
def test_unclear_labels_are_refused_and_either_flag_settles_them(report, name, labels, other):
    with pytest.raises(InputError, match=f"--objective {other} or --objective classification"):
        report(f"text,{name}", labeled(labels))
    for objective in (other, "classification"):
        assert report(f"text,{name}", labeled(labels), objective=objective)["objective"] == objective


def test_every_way_to_write_several_labels_gives_the_same_counts(report, tmp_path):
    rng = random.Random(0)
    sets = [sorted(rng.sample(["a", "b", "c"], rng.randint(0, 3))) for _ in range(60)]
    texts, counts = (
        [f"the film number {at}" for at in range(60)],
        {name: sum(name in each for each in sets) for name in "abc"},
    )
    for written in (",".join, "; ".join, "|".join, repr, json.dumps):
        assert report("text,labels", zip(texts, map(written, sets), strict=True))["classes"] == counts
    assert (
        report("text,labels", zip(texts, map(" ".join, sets), strict=True), objective="multi-label")["classes"]
        == counts
    )
    for yes, no in ((1, 0), ("TRUE", "FALSE"), ("1.0", "")):
        rows = [
            (at, text, *(yes if name in each else no for name in "abcd"))
            for at, (text, each) in enumerate(zip(texts, sets, strict=True))
        ]
        flags = {} if no != "" else {"label_column": "a,b,c,d"}
        assert report("id,text,a,b,c,d", rows, **flags)["classes"] == counts | {"d": 0}
    rows = [{"text": text, "genres": each} for text, each in zip(texts, sets, strict=True)]
    (tmp_path / "t.json").write_text(json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    for name in ("t.json", "t.parquet"):
        assert inspect_data(Settings(data=tmp_path / name))[0]["classes"] == counts
    (tmp_path / "t.json").write_text(
        json.dumps([row | {"genres": [float(name in row["genres"]) for name in "abc"]} for row in rows])
    )
    assert inspect_data(Settings(data=tmp_path / "t.json"))[0]["classes"] == dict(
        zip("012", counts.values(), strict=True)
    )


@pytest.mark.parametrize(
    "written", [lambda at: f"${at}", lambda at: f"{at * 40:,}", lambda at: at / 7 if at % 9 else "NA"]
)
def test_numbers_that_do_not_all_parse_are_no_classes(report, written):
    with pytest.raises(InputError, match="no units or thousands separators"):
        report("text,price", labeled([written(at) for at in range(1, 41)]))


def test_a_column_of_folds_does_not_beat_a_score(report):
    with pytest.raises(InputError, match="'kfold', 'score' could be the label"):
        report("text,kfold,score", [(f"the film number {at}", at % 5, at / 7) for at in range(60)])


def test_a_label_with_a_space_is_one_label_in_every_split(report, tmp_path):
    (tmp_path / "v.csv").write_text("text,labels\nthe other film,science fiction\nthe last film,drama")
    found = report(
        "text,labels",
        [*labeled(["drama", "science fiction"], 1100), ("a film", "drama,science fiction")],
        val=tmp_path / "v.csv",
    )
    assert found["split"] == {"drama": (551, 1), "science fiction": (551, 1)}


def test_one_bad_cell_costs_its_row_and_not_its_column(report):
    found = report(
        "text,a,b,c", [(f"the film number {at}", at % 2 if at else "NA", at % 3 // 2, 1 - at % 2) for at in range(120)]
    )
    assert (list(found["classes"]), found["skipped"]) == (["a", "b", "c"], 1)


def test_a_label_that_is_no_number_is_skipped_by_its_row(report):
    found = report("text,score", [*labeled([number / 7 for number in range(200)], 200), ("the last film", "n/a")])
    assert (found["samples"], [each["name"] for each in found["unreadable"]]) == (200, ["t.csv:202"])


def test_regression_takes_more_values_than_there_may_be_classes(report, monkeypatch):
    monkeypatch.setattr(index, "MAX_CLASSES", 50)
    rows = labeled([number + 0.5 for number in range(120)])
    assert "to 119.5" in report("text,label", rows)["overview"]["objective"]
    with pytest.raises(InputError, match="over 50 different labels"):
        report("text,label", rows, objective="classification")


def pairs():
    return [
        (f"a short one {at}", f"a much longer text, which is the second of number {at}", at % 2) for at in range(60)
    ]


@pytest.mark.parametrize("header", ["sentence1,sentence2,label", "Premise,Hypothesis,gold", "title,content,label", ""])
def test_usual_pairs_are_found(report, header):
    assert report(header, pairs())["examples"][0].startswith("'a short one 0' and 'a much longer text")


def test_neither_of_two_other_texts_is_picked_by_its_length(report):
    rows = [(f"Jo Smith{at}", second, label) for at, (_, second, label) in enumerate(pairs())]
    with pytest.raises(InputError, match=r"(?s)'who', 'said' could be the text.*--pair-column 2"):
        report("who,said,label", rows)
    assert report("who,said,label", rows, text_column="said", pair_column="who")["read_as"]["pair column"] == "who"
    assert "pair column" not in report("title,content,label", rows, text_column="content")["read_as"]


@pytest.mark.parametrize(("name", "pattern"), [("photo", "{}.jpg"), ("image_id", "ISIC_{}"), ("id", "{}f")])
def test_file_names_are_not_trained_on_as_text(report, name, pattern):
    with pytest.raises(InputError, match="--images"):
        report(f"{name},label", [(pattern.format(at), at % 2) for at in range(40)])
