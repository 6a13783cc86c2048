import pytest

from kiln.data.sampler import Unreadable
from kiln.data.tables import Layout, Row, open_table
from kiln.errors import InputError

UNLABELED = Layout(labelled=False)


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_shards_are_read_in_order_and_again(tmp_path):
    junk = dict.fromkeys(["README.txt", "LICENSE.txt", "notes.md", ".a.csv", "~$a.xlsx", "__MACOSX/a.csv"], "?")
    shards = {"0.csv": "text,label\n", "a/2.jsonl": '{"text": "two", "label": 0}', "b.csv": "label;text\n1,0;three"}
    table = open_table(fill(tmp_path, junk | shards), Layout())
    assert table.files == tuple(tmp_path / name for name in shards)
    assert list(table.rows()) == list(table.rows()) == [Row("two", "0", "a/2.jsonl:1"), Row("three", "1", "b.csv:2")]


def test_class_folders(tmp_path):
    files = {
        "neg/1.txt": "\ufeffDull.\r\nSlow.\r\n",
        "neg/2.txt": " ",
        "pos/deep/1.txt": "Fine, really",
        "urls.txt": "x",
    }
    assert list(open_table(fill(tmp_path, files), Layout()).rows()) == [
        Row("Dull.\nSlow.", "neg", "neg/1.txt"),
        Unreadable("neg/2.txt", "its text is empty"),
        Row("Fine, really", "pos", "pos/deep/1.txt"),
        Unreadable("urls.txt", "it is not in a class folder"),
    ]


def test_tables_saved_as_txt_are_shards_even_in_subfolders(tmp_path):
    files = {f"{year}/a.txt": f"text\tlabel\r\nfrom {year}\tgood\r\n".encode("utf-16") for year in (2023, 2024)}
    rows = open_table(fill(tmp_path, files), Layout()).rows()
    assert [row[:2] for row in rows] == [("from 2023", "good"), ("from 2024", "good")]


def test_a_folder_without_data_says_what_it_has(tmp_path):
    with pytest.raises(InputError, match=r"no files of text data, only others such as a\.csv\.gz"):
        open_table(fill(tmp_path, {"a.csv.gz": "?"}), Layout())


def test_passages_join_to_the_file(tmp_path):
    text = "".join(f"  Line {at}, with some words.\n" for at in range(5000)) + "\n"
    fill(tmp_path, {"a.txt": "\ufeff" + text.replace("\n", "\r\n"), "b.txt": "", "c.md": "# Short"})
    *rows, last = open_table(tmp_path, UNLABELED).rows()
    assert "".join(row.text for row in rows) == text
    assert all(1000 <= len(row.text) < 1030 and row.text.endswith("\n") for row in rows[:-1])
    assert [row.ends_document for row in rows] == [False] * (len(rows) - 1) + [True]
    assert rows[1].place == f"a.txt:{len(rows[0].text.splitlines()) + 1}"
    assert last == Row("# Short", None, "c.md:1")


@pytest.mark.parametrize(("unit", "start"), [(" words", " words"), ("没有空格", "没有空格")])
def test_an_endless_line_is_cut(tmp_path, unit, start):
    rows = list(open_table(fill(tmp_path, {"a.txt": unit * 300_000}) / "a.txt", UNLABELED).rows())
    assert "".join(row.text for row in rows) == unit * 300_000
    assert all(len(row.text) <= 20_000 and row.text.startswith(start) for row in rows)


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
@pytest.mark.parametrize(
    "text",
    [
        "Chapter 1\n\nIt was late, and dark, and cold.\nNobody came.\nWe left, at last.\n",
        "It was late in the day, and it was dark.\nNobody came to the door, so we left the house.\n",
        "天色已晚，没有人来。\n我们终于走了。\n",
    ],
)
def test_prose_has_no_labels(tmp_path, name, text):
    with pytest.raises(InputError, match="--objective causal-lm"):
        open_table(fill(tmp_path, {name: text}) / name, Layout())
