import pytest

from kiln.errors import InputError
from kiln.observe.cost import EXAMPLES, CostModel, Offer, offer_for, read_offers
from kiln.settings.value_types import Price, parse_price

GB = 2**30
TABLE = "card,memory,price\nRTX 3090,24,¥1.2\nA100,40,¥4.8\n"


def start(time, **more):
    return {"event": "start", "time": time, "card": "NVIDIA A100-SXM4-40GB"} | more


def table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prices.csv").write_bytes(text.encode(encoding))
    return tmp_path / "prices.csv"


@pytest.mark.parametrize("text", ["¥1.2", "￥１.２", "1.2元", "1.2 元/小时", "1,20 CNY", "¥ 1.20 per hour", "rmb1.2/h"])
def test_a_price_is_read_as_people_write_it(text):
    assert parse_price(text) == Price(1.2, "¥")


@pytest.mark.parametrize("text", ["", "free", "-1", "1,200", "$1€", "1.2/day", "nan"])
def test_a_doubtful_price_is_refused(text):
    with pytest.raises(ValueError):
        parse_price(text)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n") + ",,\r\n", "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        ("RTX 3090, 24 GB, ¥1.2\n\nA100, 40G, 4.8", "utf-8"),
        (
            "Prices,,\nGPU count,GPU,RAM,VRAM,price a day,price an hour\n1,RTX 3090,9,24,9,¥1.2\n1,A100,9,40,9,4.8",
            "utf-8",
        ),
        ("Price per hour;GPU;Memory (GB)\n1,2 ¥;RTX 3090;24\n4,8 ¥;A100;40\n", "utf-8"),
        (
            "显卡型号，显存，每小时价格\nRTX 3090，24，1.2元\nA100，40，4.8元\n"
            "# 这是我们在一个网站上看到的价格，不是最新的，可以自己去看",
            "gb18030",
        ),
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, text, encoding):
    assert tuple(read_offers(table(tmp_path, text, encoding))) == EXAMPLES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("card,memory,price\n", "lists no GPU"),
        ("card,memory,spot price,price\nT4,16,1,2", "could be 'spot price' or 'price'"),
        (TABLE + "T4,16\n", ":4 lacks"),
        (TABLE + "T4,16384,1\n", "not a GPU memory size"),
        (TABLE + "T4,16,1,5\n", "more cells"),
        (TABLE + "T4,16,$1\n", r"in \$ and ¥"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_offers(table(tmp_path, text))


def test_every_start_and_gpu_is_paid_for_but_not_the_time_between():
    killed = [start(200, began=100, ranks=2), {"event": "resources", "time": 1900}, {"event": "fault", "time": 90_000}]
    bill = CostModel.of("¥4.8", None).bill([*killed, start(90_000), {"event": "step", "time": 93_600}], 19 * GB)
    assert (bill["amount"], bill["card_hours"], bill["cheaper_card"]) == (9.6, 2, "RTX 3090")
    assert bill["text"].startswith("cost: ¥9.60 for 1:30:00 at ¥4.80 an hour")


@pytest.mark.parametrize(
    ("price", "peak", "cheaper"),
    [("4.8", 19.2, "RTX 3090"), ("4.8", 19.3, None), ("9", 30, "A100"), ("1.2", 1, None), ("$9", 1, None)],
)
def test_a_cheaper_gpu_must_hold_the_peak_in_four_fifths(price, peak, cheaper):
    assert CostModel.of(price, None).bill([start(0)], int(peak * GB))["cheaper_card"] == cheaper


def test_the_table_gives_the_price_of_the_run_s_gpu(tmp_path):
    cost_model = CostModel.of(None, table(tmp_path, TABLE))
    assert cost_model.bill([start(0), {"event": "step", "time": 3600}], GB)["amount"] == 4.8
    assert "does not list NVIDIA A10;" in cost_model.bill([start(0, card="NVIDIA A10")], GB)["text"]
    offers = [Offer(name, size * GB, Price(1)) for name, size in (("A100", 40), ("A100", 80), ("RTX 3090", 24))]
    assert offer_for("NVIDIA A100 80GB PCIe", 80 * GB, offers) is offers[1]
    assert offer_for("NVIDIA GeForce RTX 3090 Ti", None, offers) is None


@pytest.mark.parametrize(
    ("gpu", "row", "gigabytes", "is_it"),
    [
        ("NVIDIA A100-SXM4-40GB", "A40", 40, False),
        ("NVIDIA A100-SXM4-80GB", "A100", 40, False),
        ("NVIDIA RTX A4000", "RTX 4000", 16, False),
        ("NVIDIA L40S", "L40", 48, False),
        ("NVIDIA GeForce RTX 4090 D", "rtx4090D", 24, True),
        ("Tesla V100-SXM2-32GB", "V100 32G", 32, True),
    ],
)
def test_a_row_is_only_its_own_gpu(gpu, row, gigabytes, is_it):
    assert bool(offer_for(gpu, None, [Offer(row, gigabytes * GB, Price(1))])) == is_it
