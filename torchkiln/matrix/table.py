"""TOML tables as frozen records, and their faults in the user's terms."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from torchkiln.errors import InputError
from torchkiln.files import read_text


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


T = TypeVar("T", bound=Table)


def matching(pattern: str, meaning: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {meaning}")
        return text

    return AfterValidator(check)


def read_table(path: Path, kind: type[T]) -> T:
    try:
        return kind.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.", 'mend that line; text goes in straight quotes, as in name = "x".'
        ) from None
    except ValidationError as error:
        faults = "\n".join(f"  {_describe(fault, kind)}" for fault in error.errors()[:8])
        raise InputError(f"{path} cannot be used:\n{faults}", "mend these keys; docs/matrix.md lists them.") from None


def _describe(fault: ErrorDetails, kind: type[Table]) -> str:
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    match fault["type"]:
        case "extra_forbidden":
            near = difflib.get_close_matches(str(fault["loc"][-1]).lower(), _keys(kind), n=1)
            problem = "unknown key" + (f"; did you mean {near[0]}?" if near else "")
        case "missing":
            problem = "missing"
        case "string_type" if isinstance(fault["input"], int | float):
            problem = "write it in quotes (as a number, 3.10 would be read as 3.1)"
        case "tuple_type":
            problem = 'should be a list, as in ["a", "b"]'
        case _:
            problem = fault["msg"].removeprefix("Value error, ").splitlines()[0]
    return f"{key}: {problem}" if key else problem


def _keys(kind: type[Table]) -> set[str]:
    schema = kind.model_json_schema()
    return {key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", {})}
