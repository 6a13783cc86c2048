"""Builds the task that the settings describe, or loads it from the user's file."""

import hashlib
import importlib.util
import inspect
import sys
import tokenize
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from kiln.data.indexing import begin_indexing, layout_of, text_layout
from kiln.data.sources import data_of
from kiln.data.spec import DataSpec
from kiln.errors import InputError
from kiln.hub import find_adapter, is_chat_model
from kiln.settings import Settings
from kiln.settings.resolve import applicable_to
from kiln.settings.specs import LANGUAGE_MODELING
from kiln.system.machine import Machine
from kiln.tasks.causal_lm.task import language_model_task
from kiln.tasks.task import Task
from kiln.tasks.text import text_task
from kiln.tasks.vision import digits_task, image_task

_MODULE = "kiln_user_task"
_LAYOUT = (tokenize.COMMENT, tokenize.NL)
_STRUCTURE = {tokenize.NEWLINE: "\n", tokenize.INDENT: "{", tokenize.DEDENT: "}"}


def load_task(path: Path) -> Task:
    """The file's `task`, or else its one subclass of Task. An error in the file keeps its traceback."""
    module = _imported(path)
    named = getattr(module, "task", None)
    if isinstance(named, Task):
        return named
    own = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == _MODULE]
    tasks = [kind for kind in own if issubclass(kind, Task)]
    leaves = [kind for kind in tasks if not any(other is not kind and issubclass(other, kind) for other in tasks)]
    if len(leaves) != 1:
        names = ", ".join(kind.__name__ for kind in leaves)
        cause = f"{path} has several tasks: {names}." if leaves else f"{path} has no subclass of kiln.Task."
        fix = "end the file with `task = MyTask()`." if leaves else f"write one, or run it as a script: train {path}"
        raise InputError(cause, fix)
    (kind,) = leaves
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"{kind.__name__} in {path} lacks {' and '.join(missing)}.", "implement these methods.")
    try:
        inspect.signature(kind).bind()
    except TypeError:
        cause = f"{kind.__name__} in {path} takes arguments."
        raise InputError(cause, f"end the file with `task = {kind.__name__}(…)`.") from None
    return kind()


def code_digest(path: Path) -> str:
    """A hash of the file's code that ignores comments and formatting."""
    with tokenize.open(path) as file:
        tokens = [token for token in tokenize.generate_tokens(file.readline) if token.type not in _LAYOUT]
    code = "".join(_STRUCTURE.get(token.type, token.string) for token in tokens)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _imported(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"--task {path} is not a Python file.", "check the path; in a container, mount its folder.")
    sys.path.insert(0, str(path.absolute().parent))  # as for a script, so that it can import sibling modules
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def open_task(
    settings: Settings, spec: DataSpec | None = None, machine: Machine | None = None
) -> tuple[Task, Settings]:
    """The task, and the settings with its defaults filled in. `spec` is that of a run that is resumed."""
    if settings.task:
        return load_task(settings.task), settings
    if not settings.data:
        return digits_task(applicable_to("images", settings))
    data = begin_indexing(data_of(settings, spec), settings, spec, is_chat_model)
    if data.found.kind == "text" and settings.model and find_adapter(settings.model):
        settings = replace(settings, lora=True)
    if data.found.kind != "text":
        task, settings = image_task(applicable_to(data.found.kind, settings), data)
    elif data.objective in LANGUAGE_MODELING:
        settings = applicable_to("text", replace(settings, objective=data.objective))
        data.open_tables(text_layout(data.found, settings, data.spec))
        task, settings = language_model_task(settings, data, machine)
    else:
        settings = applicable_to("text", settings)
        data.open_tables(layout_of(settings))
        task, settings = text_task(settings, data)
    assert task.selection
    task.selection = replace(task.selection, spec=data.inferred(settings))
    return task, settings
