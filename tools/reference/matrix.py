"""matrix.md: every key of images/matrix.toml."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from tools.reference.markup import code, joined, table
from tools.reference.source import attributes_of, doc_of, required
from torchkiln.matrix.mirrors import Mirror
from torchkiln.matrix.model import Cell, Flavor, Image, Matrix, Slim
from torchkiln.matrix.run_settings import Mount, RunSettings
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
_WITHOUT_DOCSTRING = {
    "RunSettings.shm_size": "Size of the shared memory in `/dev/shm`.",
    "RunSettings.gpus": "`all`, or a number of GPUs. 0 passes none in.",
    "RunSettings.mounts": "Folders of the host to mount in the container.",
    "Mount.target": "An absolute path in the container.",
    "Mount.read_only": "Mount it read-only.",
    "Mirror.pip": "The Python package index.",
    "Mirror.apt": "The Debian archive.",
    "Mirror.apt_security": "The Debian security archive.",
    "Mirror.ubuntu": "The Ubuntu archive, for an Ubuntu base image.",
    "Mirror.models": "The Hugging Face Hub endpoint.",
}


def blocks() -> dict[str, str]:
    return {name: joined(doc_of(model), _keys(model)) for name, model in TABLES.items()}


def _keys(model: type[Table]) -> str:
    attributes, rows = attributes_of(model), []
    for key, field in model.model_fields.items():
        name = f"{model.__name__}.{key}"
        doc = required(attributes[key].doc or _WITHOUT_DOCSTRING.get(name, ""), name)
        rows.append((code(key), _default(field), doc))
    return table(("Key", "Default", "Description"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default: Any = field.get_default(call_default_factory=True)
    if isinstance(default, Table):
        default = {}
    return "none" if default is None else code(json.dumps(default))
