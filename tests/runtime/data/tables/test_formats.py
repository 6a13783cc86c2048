import csv
import gzip
import json
import subprocess
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.data.sampler import Unreadable
from kiln.data.tables import Layout, Row, open_table
from kiln.data.tables.layout import ROW_LIMIT
from kiln.errors import InputError

ROWS = [("text", "label"), ("a fine film", 1), ("dull and slow", 0)]
EXPECTED = [("a fine film", "1"), ("dull and slow", "0")]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write(path, rows):
    objects = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if path.suffix == ".xlsx":
        write_workbook(path, data=rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects), encoding="utf-8")
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def read(path, **layout):
    return [row[:2] if isinstance(row, Row) else row for row in open_table(path, Layout(**layout)).rows()]


LABELS = [{0: "0", 7: "7"}, {1.0: "1", 2.5: "2.5"}, {True: "true", False: "false"}, {"NA": "NA", "好": "好"}]
TEXTS = st.text("ab1 ,;|\t\n\"'\\é好😀\u2028", max_size=12).filter(str.strip)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(data=st.data(), labels=st.sampled_from(LABELS), order=st.sampled_from([1, -1]))
def test_every_format_gives_back_what_was_written(tmp_path_factory, data, labels, order):
    rows = data.draw(st.lists(st.tuples(TEXTS, st.sampled_from(list(labels))), min_size=1, max_size=8))
    folder = tmp_path_factory.mktemp("formats")
    for suffix in ("csv", "tsv", "jsonl", "parquet", "xlsx"):
        path = write(folder / f"data.{suffix}", [row[::order] for row in [ROWS[0], *rows]])
        assert read(path) == [(text.strip(), labels[label]) for text, label in rows], suffix


def test_json_lines_that_cannot_be_read_are_named(tmp_path):
    lines = [
        '{"text": "a fine film", "label": 1}',
        '{"text": "cut sho',
        "",
        '{"label": 0, "more": [], "text": "dull and slow"}',
        '{"text": ["a"], "label": 1}',
        '{"text": "no label", "label": NaN}',
        '{"text": "half \\ud83d", "label": 1}',
        "7",
    ]
    (tmp_path / "d.jsonl").write_text("\n".join(lines))
    assert read(tmp_path / "d.jsonl") == [
        EXPECTED[0],
        Unreadable("d.jsonl:2", "it is not valid JSON"),
        EXPECTED[1],
        Unreadable("d.jsonl:5", "its text is a list or an object"),
        Unreadable("d.jsonl:6", "its label is empty"),
        Unreadable("d.jsonl:7", "its text has bytes that are not valid in the file's encoding"),
        Unreadable("d.jsonl:8", "it is not a JSON object"),
    ]


def test_parquet_of_many_types(tmp_path):
    columns = {
        "vector": [[0.5], [1.5], [2.5]],
        "when": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")),
        "text": [b"a fine film", None, b"dull and slow"],
        "label": pyarrow.array(["1", "1", "0"]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "d.parquet", row_group_size=2)
    assert read(tmp_path / "d.parquet") == [EXPECTED[0], Unreadable("d.parquet:2", "its text is empty"), EXPECTED[1]]


def test_a_table_anywhere_on_its_sheet_beside_notes(tmp_path):
    moved = [[], [None, "Reviews"], [], *[[None, *row] for row in ROWS], [None, "two_x000D_\nlines", 1.0]]
    path = write_workbook(tmp_path / "d.xlsx", notes=[["Exported"], ["in March"]], data=moved, empty=[])
    assert read(path) == [*EXPECTED, ("two\nlines", "1")]


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = write_workbook(tmp_path / "d.xlsx", March=ROWS[:2], April=ROWS)
    with pytest.raises(InputError, match=r"(?s)several sheets with data: 'March', 'April'.*--sheet"):
        read(path)
    with pytest.raises(InputError, match="has no sheet 'May'"):
        read(path, sheet="May")
    assert read(path, sheet="april") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", b'[{"text": "a", "label": 1}, {"text": "b", "la', "(?s)not a valid JSON array, at item 2.*cut off"),
        ("d.json", b'{\n "text": "a",\n "label": 1\n}', "not JSON objects"),
        ("d.jsonl", b'{"messages": [{"role": "user"}]}', "no column that looks like texts; it has 'messages'"),
        ("d.xls", b"anything", r"(?s)\.xls workbook.*save it as \.xlsx"),
        ("d.xlsx", b"\xd0\xcf\x11\xe0", "one with a password"),
        ("d.xlsx", b"text,label", "not a valid .xlsx workbook"),
        ("d.parquet", b"PAR1\x15 cut short", "not a valid Parquet file"),
        ("d.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("d.csv.gz", gzip.compress(b"text,label", mtime=0), "(?s)compressed.*unpack"),
        ("d.csv", bytes(range(256)) * 9, "is not text"),
        ("d.dat", b"text,label", "has no known file extension"),
    ],
)
def test_what_is_unsupported_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_table(tmp_path / name, Layout())


@pytest.mark.parametrize("chat", [None, "sft"])
@pytest.mark.parametrize(
    ("indent", "length"), [(None, 1), (2, 1), (None, ROW_LIMIT)], ids=["plain", "indented", "large"]
)
def test_json_by_column_is_named_with_the_way_to_write_rows(tmp_path, indent, length, chat):
    columns = {"prompt": {"7": "a" * length, "2": "b"}, "answer": {"7": "c", "2": "d"}}
    (tmp_path / "d.json").write_text(json.dumps(columns, indent=indent))
    with pytest.raises(InputError, match=r'(?s)by column.*orient="records"'):
        open_table(tmp_path / "d.json", Layout(chat=chat))


def test_a_row_that_begins_like_a_column_is_read(tmp_path):
    rows = ({"votes": {"0": 1}, "text": text, "label": label} for text, label in ROWS[1:])
    (tmp_path / "d.json").write_text("\n".join(map(json.dumps, rows)))
    assert read(tmp_path / "d.json") == EXPECTED


@pytest.mark.parametrize(("name", "message"), [("d.zip", "a zip archive"), ("d.xlsx", "not a valid .xlsx")])
def test_a_zip_archive_is_refused(tmp_path, name, message):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("d.csv", "text,label")
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("suffix", "library"), [("parquet", "pyarrow"), ("xlsx", "openpyxl")])
def test_a_missing_library_is_named(tmp_path, monkeypatch, suffix, library):
    path = write(tmp_path / f"d.{suffix}", ROWS)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        read(path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_reading_holds_no_more_than_a_few_rows(tmp_path, suffix):
    path = write(tmp_path / f"d.{suffix}", ROWS[:1] + [(f"{at}, " + "word " * 200, at % 2) for at in range(5000)])
    table = open_table(path, Layout())
    tracemalloc.start()
    count = sum(1 for _ in table.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < path.stat().st_size / 10


def test_importing_loads_no_heavy_library():
    code = "import sys, kiln.data.tables; print({'torch', 'pandas', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {code}"]
    assert subprocess.check_output(command, text=True).strip() == "set()"


@pytest.mark.parametrize("nested", [False, True])
def test_a_value_that_parquet_repeats_is_not_unpacked_for_every_row(tmp_path, nested):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 100, ["word " * 800_000])
    columns = {"text": texts, "label": [0, 1] * 50}
    if nested:
        columns |= {"text": ["word " * 200_001, *"a" * 99], "tags": pyarrow.ListArray.from_arrays(range(101), texts)}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    tracemalloc.start()
    with pytest.raises(InputError, match="longer than the limit"):
        list(open_table(tmp_path / "a.parquet", Layout(text_column="text", label_column="label")).rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


def test_a_part_of_a_workbook_that_unpacks_a_thousandfold_is_refused(tmp_path):
    write_workbook(path := tmp_path / "a.xlsx", data=ROWS)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings2.xml", b"<si/>" * 10**7)
    with pytest.raises(InputError, match="times its size"):
        open_table(path, Layout())


FLATS = [f"flat {at},{price}" for at, price in enumerate([10.5, 20, 30.5, 61, 7, 1])]


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        ([*FLATS, "Total,130"], FLATS),
        ([*FLATS, "Total:,99", "Source: a survey,"], FLATS),
        ([*FLATS, "合计,130", "Average,21.67"], FLATS),
        ([*FLATS, "All flats,130.01"], FLATS),
        ([*FLATS[:3], "North total,61", *FLATS[3:], "Subtotal,69", "Grand Total,130"], FLATS),
        ([*FLATS, "a mansion,130", *FLATS], None),
        ([*FLATS, "total,3", "a total ruin,2"], None),
        (["good,1", "total rubbish,0", "a total joy,1"], None),
    ],
)
def test_totals_are_left_out_and_named_but_not_for_a_stored_run(tmp_path, lines, kept):
    (path := tmp_path / "a.csv").write_text("\n".join(["text,label", *lines]))
    for skips, expected in ((True, kept or lines), (False, [line for line in lines if line[-1] != ","])):
        table = open_table(path, Layout(skips_totals=skips))
        assert [f"{row.text},{row.label}" for row in table.rows() if isinstance(row, Row)] == expected
        assert ("ignored totals" in table.all_read_as()) == bool(skips and kept)
