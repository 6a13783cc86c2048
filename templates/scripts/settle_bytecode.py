"""Makes the bytecode in /out the same in every build, for a Python before 3.11."""

import marshal
import os
import shutil
import sys
from pathlib import Path
from types import CodeType

import finishing
from finishing import OUT

_HEADER_BYTES = 16


def compile_itself_again() -> None:
    """In one process: what a compiler writes depends on whether another has yet compiled the modules it imports."""
    for cache in list(OUT.rglob("__pycache__")):
        shutil.rmtree(cache)
    finishing.FILES_PER_COMPILER = sys.maxsize
    finishing.compile_bytecode(OUT.rglob("*.py"), checked=False)


def depends_on_addresses(value: object, *, in_set: bool = False) -> bool:
    """A set is written in the order of its hashes, and that of None is its address."""
    if isinstance(value, CodeType):
        return depends_on_addresses(value.co_consts)
    if isinstance(value, (tuple, frozenset)):
        return any(depends_on_addresses(each, in_set=in_set or isinstance(value, frozenset)) for each in value)
    return in_set and (value is None or value is ... or value != value)


def without_references(pyc: bytes) -> bytes:
    """Later marshal formats mark each object that has a second reference, and that varies from run to run."""
    return pyc[:_HEADER_BYTES] + marshal.dumps(marshal.loads(pyc[_HEADER_BYTES:]), 2)


def main() -> None:
    if sys.flags.hash_randomization:  # the seed orders the sets that are written
        os.execve(sys.executable, [sys.executable, "-B", __file__], {**os.environ, "PYTHONHASHSEED": "0"})
    if OUT in Path(sys.executable).parents:
        compile_itself_again()
    for file in list(OUT.rglob(f"__pycache__/*.{sys.implementation.cache_tag}.pyc")):
        pyc = file.read_bytes()
        if depends_on_addresses(marshal.loads(pyc[_HEADER_BYTES:])):
            file.unlink()  # Python compiles these few as it imports them
        else:
            file.write_bytes(without_references(pyc))
    finishing.normalise()


if __name__ == "__main__":
    main()
