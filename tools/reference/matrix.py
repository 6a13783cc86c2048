"""matrix.md: every key of images/matrix.toml."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from tools.reference.markup import code, joined, table
from tools.reference.source import attributes_of, doc_of, required
from torchkiln.matrix.mirrors import Mirror
from torchkiln.matrix.model import Cell, Flavor, Image, Matrix, Mount, RunSettings, Slim
from torchkiln.matrix.table import Table

TABLES: dict[str, type[Table]] = {
    "top-level": Matrix,
    "image": Image,
    "cells": Cell,
    "flavors": Flavor,
    "slim": Slim,
    "run": RunSettings,
    "mounts": Mount,
    "mirrors": Mirror,
}


def blocks() -> dict[str, str]:
    return {name: joined(doc_of(model), _keys(model)) for name, model in TABLES.items()}


def _keys(model: type[Table]) -> str:
    attributes = attributes_of(model)
    rows = [
        (code(key), _default(field), required(attributes[key].doc, f"{model.__name__}.{key}"))
        for key, field in model.model_fields.items()
    ]
    return table(("Key", "Default", "Description"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default: Any = field.get_default(call_default_factory=True)
    if isinstance(default, Table):
        default = {}
    return "none" if default is None else code(json.dumps(default))
