"""Notices when a script's model or dataset has state that a trial would disturb, or that a worker would miss."""

import dis
import io
import logging
import random
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ITEMS, _DEEPEST = 16, 6
_MOST_BYTES = 2**19
_OPEN_FILES = ("h5py", "lmdb", "Environment", "sqlite3", "socket", "netCDF4", "tables", "av", "decord")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_ENTRIES = ("forward", "__call__", "__getitem__", "__getitems__")


class Unforkable(str):
    """What a forked process could not use as its parent does."""


def state_of(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Marks that change when the value does. Of a large container or array, only the beginning is read."""
    if isinstance(value, int | float | str | bytes | np.number | None):
        yield hash(value)
    elif isinstance(value, Tensor):
        yield id(value), 0 if value.is_inference() else value._version
        yield from [Unforkable("tensors on the GPU")] if value.is_cuda else ()
    elif isinstance(value, np.ndarray):
        rows = np.atleast_1d(value)
        yield id(value), zlib.crc32(rows[: len(rows) * _MOST_BYTES // max(1, rows.nbytes)].tobytes())
    elif isinstance(value, torch.Generator):
        yield hash(value.get_state().numpy().tobytes())
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        yield hash(repr(value.__reduce__()[-1] or value.bit_generator.state))  # type: ignore[union-attr]
    elif isinstance(value, io.IOBase) or type(value).__module__.partition(".")[0] in _OPEN_FILES:
        yield Unforkable("an open file")
    elif isinstance(value, dict | list | tuple | set):
        yield len(value)
        for item in islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS if depth else 0):
            yield from state_of(item, depth - 1)
    else:
        yield id(value)
        for item in parts_of(value) if depth else ():
            yield from state_of(item, depth - 1)


def parts_of(value: Any, *, without: frozenset[str] = frozenset()) -> list[Any]:
    """Its attributes, and the global and enclosed variables that the script's code for it uses."""
    if isinstance(value, type | ModuleType | logging.Logger):
        return []
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    parts = [part for name, part in getattr(value, "__dict__", {}).items() if name not in without]
    kind: Any = type(value)
    for function in filter(_is_the_scripts, [value] if isinstance(value, FunctionType) else _methods_of(kind)):
        parts += map(function.__globals__.get, _names_in(function.__code__, "GLOBAL"))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                parts.append(cell.cell_contents)
    return parts


def _is_the_scripts(function: Any) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


@lru_cache(256)
def _methods_of(kind: type) -> list[FunctionType]:
    """The script's own that a call or a read may reach."""
    names, methods = list(_ENTRIES), []
    for name in names:
        for method in filter(_is_the_scripts, (vars(base).get(name) for base in kind.__mro__)):
            assert method
            methods.append(method)
            names += [each for each in _names_in(method.__code__, "") if each not in names]
    return methods


@lru_cache(1024)
def _names_in(code: CodeType, operation: str) -> list[str]:
    own = [
        each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname and operation in each.opname
    ]
    nested = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each, operation)]
    return list(dict.fromkeys(own + nested))
