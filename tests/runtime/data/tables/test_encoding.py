import pytest

from kiln.data.source import Unreadable
from kiln.data.tables import Layout, open_table
from kiln.errors import InputError

SIMPLIFIED = [
    "味道很好，送餐也快",
    "等了两个小时，饭都凉了",
    "这家店的服务不错，我们还会再来",
    "分量太少了，不值这个价",
]
TRADITIONAL = [
    "味道很好，送餐也快",
    "等了兩個小時，飯都涼了",
    "這家店的服務不錯，我們還會再來",
    "分量太少了，不值這個價",
]
WESTERN = ["Très bon café, à recommander", "Das Gerät ist zu groß", "It’s “fine” – for 5 €", "El niño comió mañana"]
TURKISH = ["Çok güzel bir ürün, teşekkürler", "Kargo hızlı değil", "Beğenmedim, kırık geldi", "Fiyatı uygun"]
POLISH = ["Bardzo dobry produkt, świetna jakość", "Słaba obsługa", "Nie polecam, są lepsze", "Działa dobrze"]


def saved(folder, texts, encoding, tail=b""):
    lines = [f"{text}\t{at % 2}\r\n" for at, text in enumerate(texts)]
    (folder / "data.txt").write_bytes("".join(["text\tlabel\r\n", *lines]).encode(encoding) + tail)
    return folder / "data.txt"


def texts_of(path, **layout):
    return [row if isinstance(row, Unreadable) else row.text for row in open_table(path, Layout(**layout)).rows()]


@pytest.mark.parametrize(
    ("texts", "encoding"),
    [
        (SIMPLIFIED, "gbk"),
        ([*SIMPLIFIED, "很好吃😀"], "gb18030"),
        (TRADITIONAL * 2 + ["我覺得這個是他們最好的一道菜，大家都可以來試一下"], "big5"),
        (WESTERN, "cp1252"),
        (SIMPLIFIED + WESTERN, "utf-16"),
        (SIMPLIFIED + WESTERN, "utf-8-sig"),
        (["★★★☆☆ ¯\\_(ツ)_/¯", "😀😀 ±§¶"], "utf-8"),
    ],
)
def test_the_encoding_is_told(tmp_path, texts, encoding):
    assert texts_of(saved(tmp_path, texts, encoding)) == texts


@pytest.mark.parametrize("rows", [200, 17_000], ids=["past a block", "past the head"])
def test_gbk_below_a_head_of_ascii(tmp_path, rows):
    texts = ["words " * 170 + "end"] * rows + SIMPLIFIED
    assert texts_of(saved(tmp_path, texts, "gbk"))[-5:] == texts[-5:]


@pytest.mark.parametrize(
    ("texts", "encoding"),
    [
        (["好吃", "fine"], "gbk"),
        (TURKISH, "cp1254"),
        (POLISH, "cp1250"),
        (WESTERN, "mac-roman"),
        (WESTERN, "utf-16-le"),
    ],
)
def test_an_encoding_in_doubt_must_be_named(tmp_path, texts, encoding):
    path = saved(tmp_path, texts, encoding)
    with pytest.raises(InputError, match=r"(?s)cannot tell the encoding of data\.txt.*--encoding"):
        texts_of(path)
    assert texts_of(path, encoding=encoding) == texts


def test_damage_is_not_taken_for_a_byte_order_mark(tmp_path):
    path = saved(tmp_path, ["fine", "dull"], "ascii", tail=b"\xff\xfe\t1\n")
    with pytest.raises(InputError, match="cannot tell the encoding"):
        texts_of(path)


def test_a_damaged_row_costs_only_itself(tmp_path):
    path = saved(tmp_path, WESTERN, "utf-8", tail=b"cut in caf\xc3\t1\n")
    cause = "its text holds bytes that are not characters in the file's encoding"
    assert texts_of(path) == [*WESTERN, Unreadable("data.txt:6", cause)]


@pytest.mark.parametrize(
    ("given", "message"), [("utf-8", "is not in utf-8"), ("utf-16", "is not in utf-16"), ("gbq", "not an encoding")]
)
def test_a_wrong_flag_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        texts_of(saved(tmp_path, SIMPLIFIED, "gbk"), encoding=given)
