import pytest

from kiln.data.tables import Layout, open_table
from kiln.errors import InputError


@pytest.fixture
def table(tmp_path):
    def table(lines, **layout):
        (tmp_path / "data.csv").write_text("\n".join(lines), encoding="utf-8")
        return open_table(tmp_path / "data.csv", Layout(**layout))

    return table


def lines_of(pattern, count=30):
    return [pattern.format(n=at, bit=at % 2, word=("good", "bad", "so-so")[at % 3]) for at in range(count)]


@pytest.mark.parametrize(
    ("header", "pattern", "text", "label"),
    [
        ("id,Review Text,Sentiment", "r{n},film number {n},{word}", "Review Text", "Sentiment"),
        ("text,label_text,label", "film number {n},{word},{bit}", "text", "label"),
        ("review,text", "{word},film number {n}", "text", "review"),
        ("标签,评论", "{bit},味道很好{n}", "评论", "标签"),
        ("when,who,said,mood", "2024-01-01 10:{n},user{n},film number {n} was it,{word}", "said", "mood"),
        ("said,mood,remarks", "film number {n},{word},checked", "said", "mood"),
        (None, "{word},word{n}", "2", "1"),
        (None, "question,where is order {n}", "2", "1"),
    ],
)
def test_columns_are_inferred(table, header, pattern, text, label):
    opened = table([header or "", *lines_of(pattern)])
    assert (opened.describe()["text column"], opened.describe()["label column"]) == (text, label)
    assert len(list(opened.rows())) == 30


@pytest.mark.parametrize("header", ["", "mood,said"])
def test_rows_sorted_by_label(table, header):
    opened = table([header, *lines_of("happy,film number {n}", 1500), "sad,the last film"])
    rows = list(opened.rows())
    assert (len(rows), rows[0][:2], rows[-1][:2]) == (1501, ("film number 0", "happy"), ("the last film", "sad"))


def test_a_column_that_is_constant_so_far_may_be_the_label(table):
    with pytest.raises(InputError, match="'mood', 'shop' could be the label"):
        table(["said,mood,shop", *lines_of("film number {n},happy,{word}", 1500)])


@pytest.mark.parametrize(
    ("lines", "layout", "message"),
    [
        (["a,b,label", *lines_of("first of {n},second of {n},{bit}")], {}, "(?s)'a', 'b' could be.*--text-column"),
        (["text,rating,topic", *lines_of("film {n},{bit},{word}")], {}, "(?s)'rating', 'topic' could.*--label-column"),
        (["id,text", *lines_of("{n},film number {n}")], {}, "(?s)looks like labels.*causal-lm"),
        (["a,label", *lines_of("{n},{bit}")], {}, "no column that looks like texts"),
        (["text,label", "a b,1"], {"text_column": "body"}, "(?s)no column 'body'.*'text', 'label'"),
        (["text,label", "a b,1"], {"label_column": "3"}, "no column '3'"),
        (["text,label", "a b,1"], {"text_column": "1", "label_column": "text"}, "both text and label"),
        (["hi,greet", "where is it,asking", "see you soon,farewell"], {}, "--header on or --header off"),
        (["text,label"], {}, "has no rows"),
        ([], {}, "has no rows"),
    ],
)
def test_what_is_unclear_is_refused(table, lines, layout, message):
    with pytest.raises(InputError, match=message):
        table(lines, **layout)


def test_flags_override_detection(table):
    lines = ["a,B b,c,d", *lines_of("first of {n},second of {n},{bit},{word}")]
    assert next(table(lines, text_column="b_b", label_column="4").rows())[:3] == ("second of 0", "good", "data.csv:2")
    assert next(table(["text,label", *lines_of("film {n},{word}")], header=False).rows())[:2] == ("text", "label")
    assert next(table(["hi,greet", "where is it,ask", "see you,bye"], header=True).rows())[:2] == ("where is it", "ask")


def test_describe(table):
    assert table(["Export", "text;label", "très bon;1"]).describe() == {
        "format": "delimited text",
        "encoding": "utf_8",
        "separator": "semicolon",
        "header": "row 2",
        "text column": "text",
        "label column": "label",
    }
