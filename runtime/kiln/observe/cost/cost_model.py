"""Computes a run's cost from its GPU hours."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.observe.cost.prices import EXAMPLES, Offer, offer_for, read_offers
from kiln.observe.event_log import Record, spans_of
from kiln.observe.formatting import format_duration
from kiln.settings.price import Price, parse_price
from kiln.system.checks.finding import size

_FITS = 0.8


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
