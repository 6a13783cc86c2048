"""Markdown that GitHub and MkDocs render alike."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 120
_CODE_SPAN = re.compile(r"`([^`]+)`")
_FLAG_OR_VARIABLE = r"(?<![\w-])--[a-z][\w-]*|\b[A-Z]+(?:_[A-Z]+)+\b"


def code(text: object) -> str:
    return f"`{text}`"


def codes(texts: Iterable[object]) -> str:
    return ", ".join(map(code, texts))


def fenced(text: str, language: str) -> str:
    return f"```{language}\n{text}\n```"


def joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def one_line(text: str) -> str:
    return " ".join(text.split())


def wrapped(text: str) -> str:
    return textwrap.fill(one_line(text), WIDTH, break_long_words=False, break_on_hyphens=False)


def from_help(text: str) -> str:
    """Converts a help text, which is written for a terminal: flags and variables become code."""

    def convert(match: re.Match[str]) -> str:
        return match["span"] or (code(match["name"]) if match["name"] else {"<": "&lt;", "*": r"\*"}[match[0]])

    return re.sub(rf"(?P<span>`[^`]+`)|(?P<name>{_FLAG_OR_VARIABLE})|[<*]", convert, one_line(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    """GitHub needs a pipe in a code span escaped, and MkDocs would show the backslash. Both read an entity."""

    def as_html(span: re.Match[str]) -> str:
        return f"<code>{html.escape(span[1], quote=False)}</code>" if "|" in span[1] else span[0]

    return _CODE_SPAN.sub(as_html, one_line(text)).replace("|", "&#124;")
