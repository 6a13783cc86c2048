"""Reads `--config FILE` (TOML, YAML or JSON) into keys and the text of their values."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.utils.encoding import marked_encoding

_LONGEST_ALIAS = 1_000
_LARGEST_BYTES = 2**20
_DEEP_KEY = r"(?m)^(?:[^.=#\n,]*\.){100}"
_EXAMPLE = "write one setting a key, such as epochs and batch_size, with no sections."


def read_config(path: Path) -> dict[str, str]:
    """A key whose value is null or empty is left out."""
    document = read_document(path, "--config")
    if not document or not isinstance(document, dict):
        raise InputError(f"{path} does not hold keys and values.", _EXAMPLE)
    for key, value in document.items():
        if key == "data" and isinstance(value, list) and all(isinstance(each, str) for each in value):
            document[key] = "\n".join(value)  # as when --data is repeated
        elif isinstance(value, dict | list):
            raise InputError(f"{key!r} in {path} holds a section or a list, not one value.", _EXAMPLE)
    return {key: str(value) for key, value in document.items() if value not in (None, "")}


def read_document(path: Path, flag: str) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"give {flag} the path of a file.") from None
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB.", f"check that it is the file that {flag} means.")
    text = content.decode(marked_encoding(content) or "utf-8", "replace").removeprefix("\ufeff")
    document = _parse(path, text)
    if "\ufffd" in text and not str(document).isascii():  # comments alone do no harm
        raise InputError(f"{path} is not UTF-8.", "save it as UTF-8.")
    return document


def _parse(path: Path, text: str) -> object:
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise InputError(f"the name of {path} does not tell its format.", f"end it in one of {', '.join(_PARSERS)}.")
    try:
        return parser(text)
    except ValueError as error:
        fix = "save it as UTF-8." if "\ufffd" in text else "correct the file at that place."
        raise InputError(f"cannot parse {path}: {error}.", fix) from None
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

    class Loader(yaml.BaseLoader):
        """Keeps the text as written: YAML's own types would read `seed: 010` as 8 and `out: 1.10` as 1.1."""

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            is_text = isinstance(node, yaml.ScalarNode)
            if node in self.constructed_objects and not (is_text and len(node.value) < _LONGEST_ALIAS):
                raise ValueError("an alias can stand only for one short value")  # nested, they grow without limit
            if isinstance(node, yaml.MappingNode):
                _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            is_null = is_text and not node.style and node.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else super().construct_object(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error.problem} (line {error.problem_mark.line + 1 if error.problem_mark else 1})") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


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
