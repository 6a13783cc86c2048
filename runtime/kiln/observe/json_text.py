"""Strict JSON, which every parser accepts."""

import json
import math
from typing import Any


def to_json_text(document: Any, *, indent: int | None = None, encoding: str = "utf-8") -> str:
    """NaN and infinity, which JSON lacks, become null; paths become strings. `encoding` is that of its destination."""
    text = json.dumps(
        _finite(document), indent=indent, ensure_ascii=not encoding.lower().startswith("utf"), default=str
    )
    return text.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
