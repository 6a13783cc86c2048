"""A price for the hour, as people write it."""

import re
import unicodedata
from dataclasses import dataclass

_CURRENCY = r"[$€£¥₹₩元]|[A-Za-z]{3}"
_PRICE = re.compile(
    rf"(?P<before>{_CURRENCY})? *(?P<number>\d+(\.\d*)?|\.\d+|\d+,\d\d?) *(?P<after>{_CURRENCY})?"
    r" *((/|per) *(h|hr|hour|时|小时))?"
)
_SIGNS = {"元": "¥", "CNY": "¥", "RMB": "¥", "USD": "$", "EUR": "€", "GBP": "£"}


@dataclass(frozen=True)
class Price:
    amount: float
    currency: str = ""

    def __str__(self) -> str:
        # An amount too small for two decimals is not shown as nothing.
        number = f"{self.amount:,.2f}" if self.amount >= 0.095 or not self.amount else f"{self.amount:.4f}"
        return f"{number} {self.currency}" if len(self.currency) > 1 else f"{self.currency}{number}"


def parse_price(text: str) -> Price:
    """1.2, ¥1.2, $0.50/h, 1,20 €, 1.2元/时. 1,200 is refused, since it could be either number."""
    found = _PRICE.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if not found or (found["before"] and found["after"]):
        raise ValueError(text)
    currency = (found["before"] or found["after"] or "").upper()
    return Price(float(found["number"].replace(",", ".")), _SIGNS.get(currency, currency))
