"""The kinds of value that a setting takes. Every source gives text, so each kind has one parser."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from kiln.settings.address import Address, DataSource, HubAddress, Mixture
from kiln.settings.price import parse_price

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_MAX_WEIGHT = 100
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class ValueType:
    metavar: str
    expected: str
    parse: Callable[[str], object]
    """Raises ValueError for text that is not of this kind."""
    is_secret: bool = False
    """It is never stored or shown."""


def integer(lowest: int, highest: int | None = None) -> ValueType:
    def parse(text: str) -> int:
        value = float(text)  # files written by other programs hold 3.0 and 1e5
        if not value.is_integer() or value < lowest or (highest is not None and value > highest):
            raise ValueError(text)
        return int(value)

    bounds = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
    return ValueType("N", f"a whole number {bounds}", parse)


def number(expected: str, accepts: Callable[[float], bool]) -> ValueType:
    def parse(text: str) -> float:
        value = float(text)
        if not math.isfinite(value) or not accepts(value):
            raise ValueError(text)
        return value

    return ValueType("X", expected, parse)


def matching(metavar: str, expected: str, pattern: str) -> ValueType:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(text)
        return text

    return ValueType(metavar, expected, parse)


def one_of(*words: str) -> ValueType:
    def parse(text: str) -> str:
        return words[words.index(text.lower())]

    return ValueType("|".join(words), f"one of {', '.join(words)}", parse)


def or_auto(kind: ValueType) -> ValueType:
    """`auto` is None: the task or the plan decides."""
    metavar = f"auto|{kind.metavar}"
    return ValueType(
        metavar, f"auto, or {kind.expected}", lambda text: None if text.lower() == "auto" else kind.parse(text)
    )


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError(text)
    return _TRUTH[text.lower()]


def _parse_path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError(text)
    try:
        return Path(text).expanduser()
    except RuntimeError:  # there is no such home, so the tilde is part of the name
        return Path(text)


def _parse_place(text: str) -> Path | Address:
    if text.startswith("hf://"):
        return HubAddress.parse(text)
    return Address.parse(text) if re.match(r"[A-Za-z][\w+]+://", text) else _parse_path(text)


def _parse_data(text: str) -> Path | Address | Mixture:
    """A line for each source: PLACE, with perhaps #limit=N and #weight=X after it."""
    sources = []
    for line in filter(None, map(str.strip, text.split("\n"))):
        place, *options = re.split(r"[#,&](limit|weight)=", line) if re.search("#(limit|weight)=", line) else [line]
        given = dict(zip(options[::2], options[1::2], strict=True))
        limit, weight = int(given.get("limit", 1)), float(given.get("weight", 1))
        if limit < 1 or not 0 < weight <= _MAX_WEIGHT:
            raise ValueError(line)
        sources.append(DataSource(_parse_place(place), limit if "limit" in given else None, weight))
    if not sources:
        raise ValueError(text)
    return sources[0].place if sources == [DataSource(sources[0].place)] else Mixture.of(sources)


def _parse_command(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(text)
    return text


def or_off(kind: ValueType) -> ValueType:
    """`off` undoes what a file or a variable has set."""
    return ValueType(
        kind.metavar, f"{kind.expected}; or off", lambda text: None if text.lower() == "off" else kind.parse(text)
    )


def seconds_of(text: str) -> float:
    """90s, 10m, 1.5h, 1h30m, 2d, or a clock's 1:30:00."""
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    part = r"(\d+(?:\.\d+)?) *(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? *"
    if not re.fullmatch(f"({part})+", text.lower()):
        raise ValueError(text)
    seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(part, text.lower()))
    if not seconds:
        raise ValueError(text)
    return seconds


def _parse_duration(text: str) -> str:
    """Kept as text, so that settings.json reads back."""
    text += "s" if text.replace(".", "", 1).isdecimal() else ""
    seconds_of(text)
    return text


def _parse_interval(text: str) -> int | str:
    if text.isdecimal() and int(text):
        return int(text)
    seconds_of(text)
    return text


def _parse_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", text):
        raise ValueError(text)
    return text


def _parse_price(text: str) -> str:
    parse_price(text)
    return text


PRICE = ValueType("PRICE", "a price for the hour, such as 1.2, ¥1.2 or '$0.50'", _parse_price)
URL = ValueType("URL", "an address that begins with https:// or http://", _parse_url, is_secret=True)
DURATION = ValueType("TIME", "a time, such as 90s, 10m or 1h30m", _parse_duration)
INTERVAL = ValueType("N|TIME", "a number of steps, such as 50, or a time, such as 10m", _parse_interval)
BOOLEAN = ValueType("", "true or false", _parse_boolean)
SWITCH = or_auto(ValueType("on|off", "on or off", _parse_boolean))
PATH = ValueType("PATH", "a path", _parse_path)
_BUCKET = (
    "s3://BUCKET/PATH (for OSS too, with AWS_ENDPOINT_URL; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)"
)
PLACE = ValueType("PATH", f"a path, hf://datasets/OWNER/NAME, or {_BUCKET}", _parse_place)
_OPTIONS = f"#limit=N after it takes N rows, and #weight=X repeats them X times, up to {_MAX_WEIGHT}"
SOURCES = ValueType("PATH", f"{PLACE.expected}. {_OPTIONS}", _parse_data)
ADDRESS = ValueType("s3://…", _BUCKET, Address.parse)
COMMAND = ValueType("COMMAND", "a shell command", _parse_command, is_secret=True)
