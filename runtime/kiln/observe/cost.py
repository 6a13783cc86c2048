"""A run's cost, from its GPU hours and the user's prices."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError, size
from kiln.observe.events import Record, spans_of
from kiln.observe.terminal import format_duration
from kiln.settings.value_types import Price, parse_price

_MOST_BYTES = 2**20
_EXAMPLE = "save a CSV table with the columns GPU, memory and price, in rows such as: RTX 3090,24 GB,¥1.2"
_MEMORY = re.compile(r"(\d+(?:[.,]\d\d?)?) *(?:gi?b?)?", re.IGNORECASE)
_HEADINGS = {
    "memory": ("vram|显存|(gpu|card|video).*mem", "mem|ram|gb"),
    "price": ("hour|/ *h|时", "price|cost|价"),
    "card": ("model|型号", "card|gpu|卡", "name"),
}
"""Patterns for each column's heading, the most reliable first."""
_OTHER_HEADINGS = "count|number|数|day|week|month|minute|天|日|月|cpu|host"
_MOST_TITLE_ROWS = 5

_FITS = 0.8


@dataclass(frozen=True)
class Offer:
    card: str
    memory_bytes: int
    price: Price


EXAMPLES = (Offer("RTX 3090", 24 * 2**30, Price(1.2, "¥")), Offer("A100", 40 * 2**30, Price(4.8, "¥")))


def read_offers(path: Path) -> list[Offer]:
    rows = _rows(path)
    headers = ((at, found) for at, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]) if (found := _columns(path, cells)))
    start, columns = next(headers, (0, None))
    rows = rows[start:]
    offers = [_offer(f"{path}:{number}", cells, columns or (0, 1, 2)) for number, cells in rows[bool(columns) :]]
    if wide := next((number for number, cells in rows if any(cells[len(rows[0][1]) if columns else 3 :])), None):
        raise InputError(f"{path}:{wide} has more cells than the table has columns.", "write decimals with a point.")
    if not offers:
        raise InputError(f"{path} lists no GPU.", _EXAMPLE)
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


def _columns(path: Path, cells: list[str]) -> tuple[int, ...] | None:
    """The indexes of the GPU, memory and price columns. None if the row is not a header."""
    free = {at: cell.lower() for at, cell in enumerate(cells) if not re.search(_OTHER_HEADINGS, cell.lower())}
    named: dict[str, list[int]] = {}
    for name, patterns in _HEADINGS.items():
        matches = ([at for at, cell in free.items() if re.search(pattern, cell)] for pattern in patterns)
        named[name] = next(filter(None, matches), [])
        free = {at: cell for at, cell in free.items() if at not in named[name]}
    if not all(named.values()) or any(map(_MEMORY.fullmatch, cells)):
        return None
    for name, places in named.items():
        if len(places) > 1:
            either = " or ".join(repr(cells[at]) for at in places)
            raise InputError(
                f"in {path}, the {'GPU' if name == 'card' else name} could be {either}.", "keep one of those columns."
            )
    return named["card"][0], named["memory"][0], named["price"][0]


def _offer(place: str, cells: list[str], columns: tuple[int, ...]) -> Offer:
    if len(cells) <= max(columns) or not cells[columns[0]]:
        raise InputError(f"{place} lacks a GPU name, its memory or its price.", _EXAMPLE)
    gpu, memory, price = (cells[column] for column in columns)
    if not (gigabytes := _MEMORY.fullmatch(memory)) or not 0 < (count := float(gigabytes[1].replace(",", "."))) < 1024:
        raise InputError(f"{place}: {memory!r} is not a GPU memory size in GB.", _EXAMPLE)
    try:
        return Offer(gpu, int(count * 2**30), parse_price(price))
    except ValueError:
        raise InputError(f"{place}: {price!r} is not a price.", _EXAMPLE) from None


def offer_for(gpu: str, memory_bytes: int | None, offers: list[Offer]) -> Offer | None:
    """The table's `A100` is the driver's `NVIDIA A100-SXM4-40GB`; its `A10` is not."""
    words, in_name = _words(gpu), re.search(r"(\d+) ?GB", gpu)
    if memory_bytes := memory_bytes or (int(in_name[1]) * 2**30 if in_name else None):
        offers = [offer for offer in offers if abs(offer.memory_bytes / memory_bytes - 1) < 0.15]
    found = [offer for offer in offers if _words(offer.card) <= words and _variant(offer.card) == _variant(gpu)]
    return min(
        found,
        key=lambda offer: (abs(offer.memory_bytes - (memory_bytes or offer.memory_bytes)), -len(offer.card)),
        default=None,
    )


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[rg]tx)|(?<=\d)(?=ti|super|d\b)", " ", re.sub(r"\b\d+ ?gb?\b", " ", name.lower()))
    return set(re.findall(r"\w+", spaced)) - {"nvidia"}


def _variant(name: str) -> set[str]:
    return _words(name) & {"ti", "super", "d", "ada"}


@dataclass(frozen=True)
class CostModel:
    price: Price | None
    offers: list[Offer]
    """The rows of --prices."""

    @classmethod
    def of(cls, price: str | None, prices: Path | None) -> "CostModel | None":
        if not price and not prices:
            return None
        hourly, offers = parse_price(price) if price else None, read_offers(prices) if prices else []
        if hourly and offers and (listed := offers[0].price.currency):
            if hourly.currency not in ("", listed):
                cause = f"--price is in {hourly.currency}, and {prices} in {listed}."
                raise InputError(cause, "give both in one currency.")
            hourly = replace(hourly, currency=listed)
        return cls(hourly, offers)

    def bill(self, history: Iterable[Record], peak_bytes: int | None) -> dict[str, Any]:
        """The cost of all attempts, including lost steps. `text` is the line to print."""
        records = list(history)
        gpu = next((each.get("card") for each in reversed(records) if each["event"] == "start"), None)
        if (price := self.price or self._listed(gpu, records)) is None:
            return {
                "amount": None,
                "text": f"cost: unknown, since --prices does not list {gpu or 'a CPU'}; add --price",
            }
        spans = spans_of(records)
        seconds = sum(span.seconds for span in spans)
        gpu_hours = sum(span.seconds * (span.ranks if gpu else 1) for span in spans) / 3600
        total = Price(gpu_hours * price.amount, price.currency)
        each = f" for each of {spans[-1].ranks} GPUs" if gpu and spans[-1].ranks > 1 else ""
        text = f"cost: {total} for {format_duration(seconds)} at {price} an hour{each}"
        ends = [record["summary"].get("peak_memory_bytes") or 0 for record in records if record["event"] == "end"]
        peak = max([peak_bytes or 0, *ends, *(record.get("allocated_bytes") or 0 for record in records)])
        if cheaper := self._cheaper(price, peak):
            whose = "" if gpu else " (of the process, on a CPU)"
            offer = (
                f"{size(cheaper.memory_bytes)}, {cheaper.price} an hour{'' if self.offers else ', an example price'}"
            )
            text += f"\nits peak memory of {size(peak)}{whose} fits a cheaper GPU: {cheaper.card} ({offer})"
        return {
            "amount": round(total.amount, 6),
            "currency": price.currency,
            "price": price.amount,
            "card_hours": round(gpu_hours, 6),
            "cheaper_card": cheaper.card if cheaper else None,
            "text": text,
        }

    def _listed(self, gpu: str | None, records: list[Record]) -> Price | None:
        seen = [each["total_bytes"] for record in records for each in record.get("cards", ()) if each["name"] == gpu]
        offer = offer_for(gpu, seen[-1] if seen else None, self.offers) if gpu else None
        return offer.price if offer else None

    def _cheaper(self, price: Price, peak: int) -> Offer | None:
        offers = self.offers or [offer for offer in EXAMPLES if price.currency in ("", offer.price.currency)]
        fitting = [
            each for each in offers if each.price.amount < price.amount and 0 < peak <= _FITS * each.memory_bytes
        ]
        return min(fitting, key=lambda offer: offer.price.amount, default=None)
