"""The last work on every layer in /out: bytecode, and the same modes and times on any machine."""

from __future__ import annotations

import os
import py_compile
import stat
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUT = Path("/out")
# Bytecode can depend on what its compiler saw before, so the split must not depend on the number of cores.
FILES_PER_COMPILER = 800


def compile_bytecode(sources: Iterable[Path], *, checked: bool) -> None:
    """`checked` bytecode notices edits to its source, for the price of reading it at each import."""
    names = sorted(str(source) for source in sources if not source.is_symlink() and source.is_file())
    command = [sys.executable, "-s", "-B", "-W", "ignore", __file__, "CHECKED_HASH" if checked else "UNCHECKED_HASH"]
    # The hash seed orders the sets in the bytecode of older Pythons.
    env = {"PYTHONHASHSEED": "0", "LANG": "C.UTF-8"}

    def compile_from(start: int) -> None:
        chunk = "\0".join(names[start : start + FILES_PER_COMPILER])
        subprocess.run(command, input=os.fsencode(chunk), env=env, check=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_from, range(0, len(names), FILES_PER_COMPILER)))


def normalise() -> None:
    epoch = int(Path("/context/epoch").read_text())
    for folder, subfolders, files in os.walk(OUT):
        for path in (Path(folder, name) for name in (*subfolders, *files)):
            mode = path.lstat().st_mode
            wanted = 0o755 if stat.S_ISDIR(mode) or mode & stat.S_IXUSR else 0o644
            if not stat.S_ISLNK(mode) and stat.S_IMODE(mode) != wanted:
                path.chmod(wanted)
            os.utime(path, (epoch, epoch), follow_symlinks=False)
    os.utime(OUT, (epoch, epoch))


if __name__ == "__main__":
    for name in os.fsdecode(sys.stdin.buffer.read()).split("\0"):
        # Packages ship templates and Python 2 files as .py; nothing imports those.
        invalidation = py_compile.PycInvalidationMode[sys.argv[1]]
        py_compile.compile(name, dfile=name[len(str(OUT)) :], invalidation_mode=invalidation, quiet=2)
