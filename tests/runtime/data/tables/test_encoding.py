import pytest

from kiln.data.inspection import inspect_data
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout, open_table
from kiln.errors import InputError
from kiln.settings import Settings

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
        (["plain words"] * 300 + ["it’s the one curly quote"], "cp1252"),
        (["Очень хороший товар, рекомендую всем", "Доставка была долгой и неудобной"] * 4, "cp1251"),
        (["とても美味しかったです。また注文します", "配達が遅くて料理が冷めていた"] * 5, "cp932"),
        (["정말 맛있어요 또 주문할게요", "배달이 너무 늦었어요"] * 5, "cp949"),
        (["Πολύ καλό προϊόν, το συνιστώ", "Η παράδοση άργησε πολύ"] * 4, "cp1253"),
        (["好吃", "fine"], "gbk"),
        (["很好吃😊" * at for at in range(1, 200)], "utf-16"),
        (["很好吃😊" * at for at in range(1, 200)], "gb18030"),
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


@pytest.mark.parametrize(("texts", "encoding"), [(TURKISH, "cp1254"), (POLISH, "cp1250"), (WESTERN, "mac-roman")])
def test_a_guess_is_shown_with_a_sample_and_the_flag_corrects_it(tmp_path, texts, encoding):
    path = saved(tmp_path, texts, encoding)
    shown = inspect_data(Settings(data=path))[0]["all_read_as"]["encoding"]
    assert "a guess that gives" in shown and "--encoding" in shown and texts[0] not in shown
    assert texts_of(path, encoding=encoding) == texts


def test_utf_16_with_no_byte_order_mark_must_be_named(tmp_path):
    path = saved(tmp_path, WESTERN, "utf-16-le")
    with pytest.raises(InputError, match="--encoding utf-16-le"):
        texts_of(path)
    assert texts_of(path, encoding="utf-16-le") == WESTERN


def test_a_byte_order_mark_outranks_the_flag(tmp_path):
    assert texts_of(saved(tmp_path, SIMPLIFIED, "utf-16"), encoding="gb18030") == SIMPLIFIED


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
