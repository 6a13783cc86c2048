"""Reads `--config FILE` (TOML, YAML or JSON) into keys and the text of their values."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kiln.errors import InputError

_DEEPEST = 1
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
    return _parse(path, _read_text(path, flag))


def _read_text(path: Path, flag: str) -> str:
    from charset_normalizer import from_bytes

    try:
        text = from_bytes(path.read_bytes()).best()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"give {flag} the path of a file.") from None
    if text is None:
        raise InputError(f"{path} is not text.", "save it as UTF-8.")
    return str(text)


def _parse(path: Path, text: str) -> object:
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise InputError(f"the name of {path} does not tell its format.", f"end it in one of {', '.join(_PARSERS)}.")
    try:
        return parser(text)
    except ValueError as error:
        raise InputError(f"cannot parse {path}: {error}.", "correct the file at that place.") from None


def _parse_toml(text: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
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
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
