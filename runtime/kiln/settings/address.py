"""Where data is: paths, addresses in object storage and on the Hugging Face hub, and mixtures of them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_ON_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[\w.%-]+))?(?:/([^?\x00-\x1f]+))?", re.ASCII)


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
