"""The kinds of value that a setting takes. Every source gives text, so each kind has one parser."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_ON_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[\w.%-]+))?(?:/([^?\x00-\x1f]+))?", re.ASCII)

_CURRENCY = r"[$€£¥₹₩元]|[A-Za-z]{3}"
_PRICE = re.compile(
    rf"(?P<before>{_CURRENCY})? *(?P<number>\d+(\.\d*)?|\.\d+|\d+,\d\d?) *(?P<after>{_CURRENCY})?"
    r" *((/|per) *(h|hr|hour|时|小时))?"
)
_SIGNS = {"元": "¥", "CNY": "¥", "RMB": "¥", "USD": "$", "EUR": "€", "GBP": "£"}

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_MAX_WEIGHT = 100
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BUCKET = (
    "s3://BUCKET/PATH (for OSS too, with AWS_ENDPOINT_URL; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)"
)
_OPTIONS = f"#limit=N after it takes N rows, and #weight=X repeats them X times, up to {_MAX_WEIGHT}"

# Those of torch 2.14. A later torch's can be given in PYTORCH_ALLOC_CONF.
_NAMES = (
    r"backend|expandable_segments|garbage_collection_threshold|graph_capture_record_stream_reuse"
    r"|(large_segment_size|max_non_split_rounding|max_split_size)_mb|per_process_memory_fraction|pinned_\w+"
    r"|release_lock_on_(cuda|hip)malloc|roundup_power2_divisions|throw_on_cudamalloc_oom"
)
_OPTION = rf"({_NAMES}) *: *([\w.]+|\[[^\]]+\])"


class Address(str):
    """s3://BUCKET/KEY, with no slash at its end."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        # s3fs would take `?versionId=` for a version.
        found = re.fullmatch(r"(?i:s3)://([A-Za-z0-9][\w.-]*)(/[^?\x00-\x1f]*)?", text, re.ASCII)
        if not found or {".", ".."} & set(parts := list(filter(None, (found[2] or "").split("/")))):
            raise ValueError(text)
        return cls("/".join([f"s3://{found[1]}", *parts]))

    @property
    def path(self) -> str:
        return self.removeprefix("s3://")

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]


class HubAddress(Address):
    """hf://datasets/OWNER/NAME[@REVISION][/PATH], as pandas and Datasets write it."""

    @classmethod
    def parse(cls, text: str) -> "HubAddress":
        found = _ON_HUB.fullmatch(text.rstrip("/"))
        if not found or {"", ".", ".."} & set(found[0].split("/")[2:]):
            raise ValueError(text)
        return cls(found[0])

    @property
    def parts(self) -> tuple[str, str, str]:
        """The repository, the revision, and the path within it."""
        found = _ON_HUB.fullmatch(self)
        assert found
        return found[1], unquote(found[2] or "main"), found[3] or ""


class DataSource(NamedTuple):
    place: Path | Address
    limit: int | None = None
    """How many of its rows are used."""
    weight: float = 1.0
    """How often each of its training samples is seen in an epoch."""

    def __str__(self) -> str:
        limit, weight = f"#limit={self.limit}", f"#weight={self.weight!r}"
        return f"{self.place}{limit if self.limit else ''}{weight if self.weight != 1 else ''}"


class Mixture(str):
    """Several --data, or one with a limit or a weight. As text it has a line for each, so it is stored like a path."""

    sources: tuple[DataSource, ...]

    @classmethod
    def of(cls, sources: Iterable[DataSource]) -> "Mixture":
        listed = tuple(sources)
        mixture = cls("\n".join(map(str, listed)))
        mixture.sources = listed
        return mixture


def sources_in(data: Path | Address | Mixture | None) -> tuple[DataSource, ...]:
    if isinstance(data, Mixture):
        return data.sources
    return (DataSource(data),) if data else ()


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
PLACE = ValueType("PATH", f"a path, hf://datasets/OWNER/NAME, or {_BUCKET}", _parse_place)
SOURCES = ValueType("PATH", f"{PLACE.expected}. {_OPTIONS}", _parse_data)
ADDRESS = ValueType("s3://…", _BUCKET, Address.parse)
COMMAND = ValueType("COMMAND", "a shell command", _parse_command, is_secret=True)


ALLOCATOR = matching(
    "OPTIONS",
    "default, or options of torch's allocator, such as expandable_segments:True,max_split_size_mb:128",
    rf"default|{_OPTION}( *, *{_OPTION})*",
)
