"""A lock file: its entries, and a digest of the inputs that they were resolved from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from torchkiln import digests
from torchkiln.errors import InputError
from torchkiln.files import read_text, write_text
from torchkiln.lock.entries import Entry

FORMAT = "1"
E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Lock(Generic[E]):
    inputs: str
    entries: tuple[E, ...]
    facts: Mapping[str, str] = field(default_factory=dict)
    """Header values for dependent locks and the build, such as the base's glibc."""

    @property
    def pins(self) -> list[str]:
        return [entry.pin for entry in self.entries]

    @property
    def digest(self) -> str:
        return digests.of_value([sorted(entry.sha256 for entry in self.entries), dict(self.facts)])

    def beyond(self, other: "Lock[E]") -> tuple[E, ...]:
        have = {entry.sha256 for entry in other.entries}
        return tuple(entry for entry in self.entries if entry.sha256 not in have)


def write_lock(path: Path, lock: Lock[E]) -> None:
    header = {"format": FORMAT, "inputs": lock.inputs, **lock.facts}
    lines = ["# Written by `torchkiln lock`; do not edit.", *(f"# {key}: {value}" for key, value in header.items())]
    lines += [entry.format() for entry in sorted(lock.entries, key=lambda entry: entry.name)]
    write_text(path, "\n".join(lines) + "\n")


def hashes_in(path: Path) -> list[str]:
    return re.findall(r"--hash=sha256:(\w+)", read_text(path))


def read_lock(path: Path, kind: type[E]) -> Lock[E]:
    text = read_text(path)
    facts = dict(re.findall(r"^# ([\w-]+): (.*?)\s*$", text, re.MULTILINE))
    if facts.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} is a lock of format {facts['format']}, from a later release.", "upgrade torchkiln.")
    pattern = re.compile(rf"^{kind.pattern}[ \t]*$", re.MULTILINE)
    try:
        if stray := re.search(r"^[ \t]*[^#\s].*", pattern.sub("", text), re.MULTILINE):
            raise ValueError(f"cannot read {stray[0].strip()[:80]!r}")
        if not {"format", "inputs"} <= set(facts):
            raise ValueError("its header is missing")
        entries = tuple(kind.parse(match) for match in pattern.finditer(text))
    except ValueError as error:
        raise InputError(
            f"the lock {path} is damaged: {error}.", "restore it from git, or delete it and run `torchkiln lock`."
        ) from None
    del facts["format"]
    return Lock(facts.pop("inputs"), entries, facts)
