import random
from pathlib import Path

import pytest

from kiln.data.sampler import Unreadable
from kiln.data.tables import Layout, open_table
from kiln.data.tables.text_file import open_document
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
        (["。。。。！！！！？？？？……", *SIMPLIFIED * 3_000], "gbk"),
        (["很好吃😊" * at for at in range(1, 200)], "utf-16"),
        (["很好吃😊" * 20_000, "好"], "utf-8"),
        (SIMPLIFIED + WESTERN, "utf-16"),
        (SIMPLIFIED + WESTERN, "utf-8-sig"),
        (["★★★☆☆ ¯\\_(ツ)_/¯", "😀😀 ±§¶"], "utf-8"),
    ],
)
def test_the_encoding_is_detected(tmp_path, texts, encoding):
    assert texts_of(saved(tmp_path, texts, encoding)) == texts


@pytest.mark.parametrize("rows", [200, 17_000], ids=["past a block", "past the head"])
def test_gbk_below_a_head_of_ascii(tmp_path, rows):
    texts = ["words " * 170 + "end"] * rows + SIMPLIFIED
    assert texts_of(saved(tmp_path, texts, "gbk"))[-5:] == texts[-5:]


CODE_PAGES = {
    "cp1250": POLISH,
    "cp1252": WESTERN,
    "mac-roman": WESTERN,
    "cp1254": TURKISH,
    "cp874": ["อาหารอร่อยมาก บริการดี", "ส่งช้ามาก"],
    "koi8-r": ["Очень хороший товар, рекомендую всем", "Доставка была долгой и неудобной"],
    "cp1253": ["Πολύ καλό προϊόν, το συνιστώ", "Η παράδοση άργησε πολύ"],
    "cp932": ["とても美味しかったです。また注文します", "配達が遅くて料理が冷めていた"],
    "cp949": ["정말 맛있어요 또 주문할게요", "배달이 너무 늦었어요"],
    "gbk": [*SIMPLIFIED, "好吃"],
    "big5": [*TRADITIONAL, "好吃"],
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_a_code_page_is_read_as_written_or_refused(tmp_path, encoding):
    for rows in (1, 2, 5, 40):
        path = saved(tmp_path, texts := random.Random(rows).choices(CODE_PAGES[encoding], k=rows), encoding)
        try:
            assert texts_of(path) == texts
        except InputError as error:
            assert "--encoding" in str(error)
        assert texts_of(path, encoding=encoding) == texts


def test_a_refusal_shows_what_each_guess_would_give(tmp_path):
    with pytest.raises(InputError, match=r"(?s)cp1250 gives '[^']*świetna jakość.*--encoding"):
        texts_of(saved(tmp_path, POLISH, "cp1250"))


def test_a_stored_run_reads_its_files_as_it_did(tmp_path):
    garbled = [text.encode("cp1250").decode("cp1256") for text in POLISH]
    assert texts_of(saved(tmp_path, POLISH, "cp1250"), usual_encodings=("ascii", "cp1256")) == garbled
    assert texts_of(saved(tmp_path, POLISH, "utf-8"), usual_encodings=("utf_8", "cp1256")) == POLISH
    assert texts_of(saved(tmp_path, WESTERN, "cp1252"), usual_encodings=("gb18030", "cp1252")) == WESTERN


def test_short_files_in_class_folders_are_detected_together(tmp_path):
    texts = {Path(f"{at % 2}/{at}.txt"): text for at, text in enumerate(["好吃", *SIMPLIFIED])}
    for path, text in texts.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(text.encode("gbk"))
    assert {path: next(open_document(tmp_path, path, Layout()).rows()).text for path in texts} == texts


def test_utf_16_with_no_byte_order_mark_must_be_named(tmp_path):
    path = saved(tmp_path, WESTERN, "utf-16-le")
    with pytest.raises(InputError, match="--encoding utf-16-le"):
        texts_of(path)
    assert texts_of(path, encoding="utf-16-le") == WESTERN


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_unicode_outranks_the_flag(tmp_path, encoding):
    assert texts_of(saved(tmp_path, SIMPLIFIED, encoding), encoding="gb18030") == SIMPLIFIED


def test_a_damaged_row_costs_only_itself(tmp_path):
    path = saved(tmp_path, WESTERN, "utf-8", tail=b"cut in caf\xc3\t1\n")
    cause = "its text has bytes that are not valid in the file's encoding"
    assert texts_of(path) == [*WESTERN, Unreadable("data.txt:6", cause)]


@pytest.mark.parametrize(
    ("given", "message"), [("utf-8", "is not in utf-8"), ("utf-16", "is not in utf-16"), ("gbq", "not a text encoding")]
)
def test_a_wrong_flag_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        texts_of(saved(tmp_path, SIMPLIFIED, "gbk"), encoding=given)
