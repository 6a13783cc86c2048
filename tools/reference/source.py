"""Reads signatures and docstrings from the source, because Python drops the docstrings of attributes."""

import ast
import inspect
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Attribute:
    annotation: str
    default: str
    doc: str


def definition_of(subject: Any) -> Any:
    """The syntax tree of a module, or of a top-level class or function."""
    tree = ast.parse(Path(inspect.getfile(subject)).read_text(encoding="utf-8"))
    if inspect.ismodule(subject):
        return tree
    return next(node for node in tree.body if getattr(node, "name", None) == subject.__name__)


def doc_of(subject: Any) -> str:
    return ast.get_docstring(definition_of(subject)) or ""


def attributes_of(subject: Any) -> dict[str, Attribute]:
    """The public attributes of a class or module, including those that `__init__` assigns."""
    body = definition_of(subject).body
    in_init = [line for node in body if getattr(node, "name", None) == "__init__" for line in node.body]
    found = {}
    for node, following in pairwise([*body, *in_init, None]):
        match node:
            case ast.AnnAssign(target=target, annotation=annotation, value=value):
                written = source_of(annotation)
            case ast.Assign(targets=[ast.Name() | ast.Attribute() as target], value=value):
                written = ""
            case _:
                continue
        if not (name := source_of(target).removeprefix("self.")).startswith("_"):
            found[name] = Attribute(written, source_of(value) if value else "", _docstring_in(following))
    return found


def source_of(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


def required(doc: str, name: str) -> str:
    if not doc:
        raise ValueError(f"{name} appears in the reference, so it needs a docstring")
    return doc


def _docstring_in(node: ast.stmt | None) -> str:
    match node:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return ""
