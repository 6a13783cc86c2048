"""Loads a custom task from a Python file."""

import hashlib
import importlib.util
import inspect
import sys
import tokenize
from pathlib import Path
from types import ModuleType

from kiln.errors import InputError
from kiln.tasks.task import Task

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
