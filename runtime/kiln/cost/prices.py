"""The user's table of cards and prices."""

import csv
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError
from kiln.settings.price import Price, parse_price

_MOST_BYTES = 2**20
_EXAMPLE = "save a CSV table with the columns card, memory and price, in rows such as: RTX 3090,24 GB,¥1.2"
_MEMORY = re.compile(r"(\d+(?:[.,]\d\d?)?) *(?:gi?b?)?", re.IGNORECASE)
_HEADINGS = {"memory": "mem|ram|gb|显存", "price": "price|cost|hour|价", "card": "card|gpu|name|model|卡|型号"}


@dataclass(frozen=True)
class Offer:
    card: str
    memory_bytes: int
    price: Price


EXAMPLES = (Offer("RTX 3090", 24 * 2**30, Price(1.2, "¥")), Offer("A100", 40 * 2**30, Price(4.8, "¥")))


def read_offers(path: Path) -> list[Offer]:
    rows = _rows(path)
    columns = _columns(rows[0][1]) if rows else None
    offers = [_offer(f"{path}:{number}", cells, columns or (0, 1, 2)) for number, cells in rows[bool(columns) :]]
    if wide := next((number for number, cells in rows if any(cells[len(rows[0][1]) if columns else 3 :])), None):
        raise InputError(f"{path}:{wide} has more cells than the table has columns.", "write decimals with a point.")
    if not offers:
        raise InputError(f"{path} lists no card.", _EXAMPLE)
    currencies = sorted({offer.price.currency for offer in offers} - {""})
    if len(currencies) > 1:
        raise InputError(f"{path} has prices in {' and '.join(currencies)}.", "give them all in one currency.")
    return [replace(offer, price=Price(offer.price.amount, "".join(currencies))) for offer in offers]


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is over the limit of 1 MB")
        lines = [unicodedata.normalize("NFKC", line) for _, line in TextFile(path, str(path), None).lines()]
        lines = ["\n" if line.lstrip().startswith(("#", "sep=")) else line for line in lines]
        separator = next((each for each in "\t;|" if each in next(filter(str.strip, lines), "")), ",")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except InputError as error:
        raise InputError(error.cause, "save it as CSV, in UTF-8.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}.", _EXAMPLE) from None


def _columns(cells: list[str]) -> tuple[int, ...] | None:
    """None if the first row is a card."""
    named: dict[str, int] = {}
    for place, cell in enumerate(cells):
        if name := next((name for name, words in _HEADINGS.items() if re.search(words, cell.lower())), None):
            named.setdefault(name, place)
    is_header = len(named) == len(_HEADINGS) and not _MEMORY.fullmatch(cells[named["memory"]])
    return (named["card"], named["memory"], named["price"]) if is_header else None


def _offer(place: str, cells: list[str], columns: tuple[int, ...]) -> Offer:
    if len(cells) <= max(columns) or not cells[columns[0]]:
        raise InputError(f"{place} lacks a card, its memory or its price.", _EXAMPLE)
    card, memory, price = (cells[column] for column in columns)
    if not (gigabytes := _MEMORY.fullmatch(memory)) or not 0 < (count := float(gigabytes[1].replace(",", "."))) < 1024:
        raise InputError(f"{place}: {memory!r} is not a card's memory in GB.", _EXAMPLE)
    try:
        return Offer(card, int(count * 2**30), parse_price(price))
    except ValueError:
        raise InputError(f"{place}: {price!r} is not a price.", _EXAMPLE) from None


def offer_for(card: str, memory_bytes: int | None, offers: list[Offer]) -> Offer | None:
    """The table's `A100` is the driver's `NVIDIA A100-SXM4-40GB`; its `A10` is not."""
    words = _words(card)
    found = [offer for offer in offers if _words(offer.card) <= words and _variant(offer.card) == _variant(card)]
    return min(
        found,
        key=lambda offer: (abs(offer.memory_bytes - (memory_bytes or offer.memory_bytes)), -len(offer.card)),
        default=None,
    )


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower())) - {"g", "gb", "nvidia"}


def _variant(name: str) -> set[str]:
    return _words(name) & {"ti", "super", "d", "s", "ada"}
