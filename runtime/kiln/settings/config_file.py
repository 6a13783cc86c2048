"""Reads `--config FILE` (TOML, YAML or JSON) into keys and the text of their values."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kiln.errors import InputError, print_stderr
from kiln.utils.encoding import UNICODE, encoding_of

_DEEPEST = 1
_LARGEST_BYTES = 2**20
_DEEP_KEY = r"(?m)^(?:[^.=#\n,]*\.){100}"
_EXAMPLE = "write one setting a key, such as epochs and batch_size, with no sections."


def read_config(path: Path) -> dict[str, str]:
    """A key whose value is null or empty is left out."""
    document = read_document(path, "--config")
    if not document or not isinstance(document, dict):
        raise InputError(f"{path} does not hold keys and values.", _EXAMPLE)
    for key, value in document.items():
        if isinstance(value, dict | list):
            raise InputError(f"{key!r} in {path} holds a section or a list, not one value.", _EXAMPLE)
    return {key: str(value) for key, value in document.items() if value not in (None, "")}


def read_document(path: Path, flag: str) -> object:
    text, encoding = _read_text(path, flag)
    document = _parse(path, text)
    if encoding not in UNICODE and not str(document).isascii():  # comments alone do no harm
        if path.suffix.lower() == ".toml":
            raise InputError(f"{path} is not UTF-8, as TOML must be.", "save it as UTF-8.")
        print_stderr(f"{path} is not UTF-8, and is read as {encoding}")
    return document


def _read_text(path: Path, flag: str) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"give {flag} the path of a file.") from None
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB.", f"check that it is the file that {flag} means.")
    if not (encoding := encoding_of(content)):
        raise InputError(f"{path} is not text.", "save it as UTF-8.")
    return content.decode(encoding).removeprefix("\ufeff"), encoding


def _parse(path: Path, text: str) -> object:
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise InputError(f"the name of {path} does not tell its format.", f"end it in one of {', '.join(_PARSERS)}.")
    try:
        return parser(text)
    except ValueError as error:
        raise InputError(f"cannot parse {path}: {error}.", "correct the file at that place.") from None
    except RecursionError:
        raise InputError(f"cannot parse {path}: it is nested too deeply.", _EXAMPLE) from None


def _parse_toml(text: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if re.search(_DEEP_KEY, text):  # tomllib's time and memory grow with the square of its parts
        raise RecursionError
    return tomllib.loads(text)


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_yaml(text: str) -> object:
    import yaml

    # The text as written, since YAML's own types would read `seed: 010` as 8 and `out: 1.10` as 1.1.
    def as_written(node: yaml.Node, depth: int = 0) -> object:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if depth > _DEEPEST:  # an alias can hold itself
            return []
        if isinstance(node, yaml.MappingNode):
            pairs = [(str(as_written(key, depth + 1)), as_written(value, depth + 1)) for key, value in node.value]
            return _without_repeats(pairs)
        return [as_written(item, depth + 1) for item in node.value]

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error.problem} (line {error.problem_mark.line + 1 if error.problem_mark else 1})") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    return root and as_written(root)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
