import csv
import io

import pytest

from kiln.data.sampler import Unreadable
from kiln.data.tables import Layout, Row, open_table
from kiln.errors import InputError

CLEAN = [("a fine film, really", "1"), ("dull and slow", "0"), ("we loved it", "1"), ("never again", "0")]


def written(rows, separator=",", end="\n", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end, **options).writerows(rows)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(text, name="reviews.csv", **layout):
        (tmp_path / name).write_bytes(text.encode())
        rows = open_table(tmp_path / name, Layout(**layout)).rows()
        return [row[:2] if isinstance(row, Row) else row for row in rows]

    return read


HEADED = [("text", "label"), *CLEAN]
SAME_AS_CLEAN = {
    "bom and crlf": "\ufeff" + written(HEADED, end="\r\n"),
    "cr": written(HEADED, end="\r"),
    "no header": written(CLEAN),
    "label first, no header": written([row[::-1] for row in CLEAN], "\t"),
    "unknown names": written([("Aussage", "Stimmung"), *CLEAN]),
    "all quoted": written(HEADED, "\t", quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\n" + written(HEADED, ";"),
    "decimal commas": written([(text.replace(",", "@"), f"{label},0") for text, label in CLEAN], ";").replace("@", ","),
    "decimal points": written([(text, f"{label}.0") for text, label in CLEAN]),
    "empty rows": "\n" + written(HEADED[:2]) + "\n,\n  \n" + written(HEADED[2:]) + ",\n,\n",
    "title": "Reviews,\n,\n" + written(HEADED),
    "title with a comma": "Reviews, March 2024\n" + written(HEADED, ";"),
    "title over unknown names": "Export\n" + written([("Aussage", "Stimmung"), *CLEAN]),
    "two rows of names": written([("Details", "Values"), ("Aussage", "Stimmung"), *CLEAN]),
    "pandas index": written([("", "text", "label")] + [(9 - at, *row) for at, row in enumerate(CLEAN)]),
    "pandas index and numbered columns": written([("", 0, 1)] + [(at, *row) for at, row in enumerate(CLEAN)]),
    "index and no header": written([(at, *row) for at, row in enumerate(CLEAN)]),
    "trailing separator": written([(*row, "") for row in HEADED]),
    "space after separator": 'label, text\n1, "a fine film, really"\n' + written([row[::-1] for row in CLEAN[1:]]),
    "joined files": written(HEADED[:3]) + "\ufeff" + written([HEADED[0], *HEADED[3:]]),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_reads_as_the_clean_file(read, form):
    assert read(SAME_AS_CLEAN[form]) == CLEAN


@pytest.mark.parametrize("label_first", [False, True])
def test_stray_quotes_in_tsv_swallow_no_row(read, label_first):
    texts = ['"opens and never closes', "in the middle", 'a screen of 27"', '"Wow" he said', '"all quoted"', '"again']
    rows = [(text, str(at % 2)) for at, text in enumerate(texts)]
    lines = ["\t".join(row[::-1] if label_first else row) + "\n" for row in rows]
    assert read("".join(lines), "tweets.tsv") == rows


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_stray_quote_far_from_the_head_and_from_the_end(read, separator):
    rows = [(f"text {at} " + "long " * 100, str(at % 2)) for at in range(9000)]
    rows[6000] = ('"opens and never closes', "0")
    assert read("".join(separator.join(row) + "\n" for row in rows)) == [(text.strip(), label) for text, label in rows]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_properly_quoted_cells(read, separator):
    rows = [('"Wow" he said', "1"), ("two\r\nlines", "0"), ("def f():\n\treturn 1", "1"), ("a;b,c\n\nd,1", "0")]
    expected = [(text.replace("\r", ""), label) for text, label in rows]
    assert read(written([("label", "text")] + [row[::-1] for row in rows], separator, "\r\n")) == expected


def test_a_cell_that_looks_like_two_rows_in_a_tsv_that_is_known_to_quote(read):
    rows = [("yes", 'he said "fine"'), ("no", "one\ntwo\tthree")]
    assert read(written([("label", "text"), *rows], "\t")) == [row[::-1] for row in rows]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["NA", "None", "null", " NA "], ["NA", "None", "null", "NA"]),
        (["TRUE", "FALSE", "WAHR", "False"], ["true", "false", "true", "false"]),
        (["5", "-1,0", "1.10", "2.000000e+00"], ["5", "-1", "1.10", "2"]),
        (["１", "0E-01", "1E3", "007"], ["1", "0", "1E3", "007"]),
        (["caf\u00e9", "cafe\u0301", "0,5", "0.5"], ["café", "café", "0.5", "0.5"]),
    ],
)
def test_labels_are_canonical(read, labels, expected):
    rows = read(written([("text", "label")] + [("some words", label) for label in labels]))
    assert [label for _, label in rows] == expected


def test_unreadable_rows_are_named_by_line(read):
    text = 'text,label\n"two\nlines",1\n,1\nno label,\nunquoted, comma,0\n#NAME?,1\nshort\nlast one,0\n'
    assert read(text) == [
        ("two\nlines", "1"),
        Unreadable("reviews.csv:4", "its text is empty"),
        Unreadable("reviews.csv:5", "its label is empty"),
        Unreadable("reviews.csv:6", "it has 3 cells, where the table has 2"),
        Unreadable("reviews.csv:7", "its text is the spreadsheet error #NAME?"),
        Unreadable("reviews.csv:8", "its label is empty"),
        ("last one", "0"),
    ]


def test_one_column_keeps_its_unquoted_commas(read):
    assert read("text\nwell, yes\nno, thanks\n", labelled=False) == [("well, yes", None), ("no, thanks", None)]
    assert read(",text\n0,well yes\n1,no thanks\n", labelled=False) == [("well yes", None), ("no thanks", None)]


def test_a_row_at_the_limit_is_read(read):
    assert read(written([*HEADED, ("x" * 999_998, "1")]))[-1] == ("x" * 999_998, "1")


@pytest.mark.parametrize("giant", ["好" * 1_000_001, "some words\n" * 100_000], ids=["one line", "many lines"])
def test_a_row_past_the_limit_is_refused(read, giant):
    with pytest.raises(InputError, match=r"reviews\.csv:6 is longer than the limit of 1,000,000"):
        read(written([row[::-1] for row in [*HEADED, (giant, "1")]]))
