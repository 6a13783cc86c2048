"""TOML tables and JSON records as frozen pydantic models, with readable validation errors."""

import difflib
import json
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from torchkiln.errors import InputError
from torchkiln.files import UNDECODABLE, read_text, write_text


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


T = TypeVar("T", bound=Table)


def matching(pattern: str, meaning: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {meaning}")
        return text

    return AfterValidator(check)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        if re.search(r"(?m)^(?:[^.=#\n,]*\.){100}", text):  # tomllib's time and memory are quadratic in a key's parts
            raise RecursionError
        document = tomllib.loads(text)
        if UNDECODABLE in text and UNDECODABLE in str(document):
            raise InputError(f"{path} is not UTF-8, as TOML must be.", "save it as UTF-8.")
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", "check that it is the file you meant.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.", 'fix that line; text goes in straight quotes, as in name = "x".'
        ) from None
    return document


def read_table(path: Path, kind: type[T]) -> T:
    try:
        return kind.model_validate(read_toml(path))
    except ValidationError as error:
        problems = "\n".join(f"  {_describe(detail, kind)}" for detail in error.errors()[:8])
        raise InputError(
            f"{path} cannot be used:\n{problems}", "fix these keys; docs/reference/matrix.md lists them."
        ) from None


def read_json(path: Path, kind: type[T]) -> T:
    """A record that torchkiln wrote."""
    try:
        return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["loc"] == ("format",) and problem["type"] == "literal_error":
            raise InputError(f"{path} has an unknown format, {problem['input']!r}.", "upgrade torchkiln.") from None
        raise InputError(f"{path} cannot be read: {problem['msg']}.", "restore it from git, or delete it.") from None


def write_json(path: Path, record: Table) -> None:
    write_text(path, json.dumps(record.model_dump(), indent=2) + "\n")


def _describe(detail: ErrorDetails, kind: type[Table]) -> str:
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]).lstrip(".")
    match detail["type"]:
        case "extra_forbidden":
            near = difflib.get_close_matches(str(detail["loc"][-1]).lower(), _keys(kind), n=1)
            problem = "unknown key" + (f"; did you mean {near[0]}?" if near else "")
        case "missing":
            problem = "missing"
        case "string_type" if isinstance(detail["input"], int | float):
            problem = "write it in quotes (as a number, 3.10 would be read as 3.1)"
        case "tuple_type":
            problem = 'should be a list, as in ["a", "b"]'
        case _:
            problem = detail["msg"].removeprefix("Value error, ").splitlines()[0]
    return f"{key}: {problem}" if key else problem


def _keys(kind: type[Table]) -> set[str]:
    schema = kind.model_json_schema()
    return {key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", {})}
