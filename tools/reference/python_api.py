"""python-api.md: the names in `kiln.__all__`, the exceptions, and the other modules that have an `__all__`."""

import ast
import inspect
from collections.abc import Iterator
from importlib import import_module

import kiln
from kiln.errors import InputError, KilnError, MachineError
from tools.reference.markup import WIDTH, code, codes, fenced, joined, table
from tools.reference.source import ROOT, attributes_of, definition_of, doc_of, required, source_of

_FIRST = ("fit", "Task", "Defaults", "SamplePreview", "get_plan", "prepare", "loader", "scaler", "Resumable", "log")
"""The order of the page. Other names follow."""


def blocks() -> dict[str, str]:
    errors = [(code(f"kiln.errors.{error.__name__}"), doc_of(error)) for error in (KilnError, InputError, MachineError)]
    modules = [(code(name), codes(import_module(name).__all__)) for name in _modules_with_all()]
    return {
        "names": joined(*_sections()),
        "exceptions": table(("Exception", "Description"), errors),
        "modules": table(("Module", "Public names"), modules),
    }


def _sections() -> Iterator[str]:
    for name in dict.fromkeys([*_FIRST, *kiln.__all__]):
        subject, title = getattr(kiln, name), f"kiln.{name}"
        yield f"## {title}"
        if inspect.isclass(subject):
            yield from _of_class(subject, title)
        else:
            yield from _of_function(definition_of(subject), title)


def _of_function(node: ast.FunctionDef, name: str) -> Iterator[str]:
    yield _signature(node, name)
    yield required(ast.get_docstring(node) or "", name)


def _of_class(subject: type, name: str) -> Iterator[str]:
    methods = {node.name: node for node in definition_of(subject).body if isinstance(node, ast.FunctionDef)}
    if "__init__" in methods:
        yield _signature(methods["__init__"], name)
    yield required(doc_of(subject), name)
    if rows := [
        (code(key), each.annotation and code(each.annotation), each.default and code(each.default), each.doc)
        for key, each in attributes_of(subject).items()
        if each.doc
    ]:
        yield table(("Attribute", "Type", "Default", "Description"), rows)
    for method, node in methods.items():
        if not method.startswith("_"):
            yield f"### {name.removeprefix('kiln.')}.{method}"
            yield from _of_function(node, method)


def _signature(node: ast.FunctionDef, name: str) -> str:
    arguments = node.args
    defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults]
    parameters = [*map(_parameter, arguments.args, defaults)]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (source_of(arguments.vararg) if arguments.vararg else ""))
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{source_of(arguments.kwarg)}")
    is_constructor = node.name == "__init__"
    parameters = parameters[1:] if is_constructor else parameters
    returns = f" -> {source_of(node.returns)}" if node.returns and not is_constructor else ""
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])
    return fenced(text, "text")


def _parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return source_of(argument) + (f" = {source_of(default)}" if default else "")


def _modules_with_all() -> list[str]:
    runtime = ROOT / "runtime"
    paths = [path for path in (runtime / "kiln").rglob("*.py") if b"\n__all__ = " in path.read_bytes()]
    names = {".".join(path.relative_to(runtime).with_suffix("").parts).removesuffix(".__init__") for path in paths}
    return sorted(names - {"kiln"})
