"""What `train SCRIPT`, `train -m MODULE` and `train -- PROGRAM` start."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from kiln.data.tables import SUFFIXES
from kiln.errors import InputError

_SHELL_SUFFIXES = (".sh", ".bash")


@dataclass(frozen=True)
class CommandLine:
    words: list[str]
    """As they were typed after train's own flags, with the `-m` or `--`."""
    argv: list[str]
    name: str
    script: Path | None = None

    @property
    def shell_text(self) -> str:
        """The start of a shell script, which `set -x` would print."""
        if not self.script or self.argv[0] == sys.executable:
            return ""
        with self.script.open(errors="replace") as file:
            return file.read(2**16)


def command_line_of(words: list[str]) -> CommandLine:
    marker = words[0] if words[0] in ("-m", "--") else None
    if not (given := words[1:] if marker else words):
        what, example = (
            ("module", "-m my_package.train") if marker == "-m" else ("command", "-- accelerate launch a.py")
        )
        raise InputError(f"no {what} follows {marker}.", f"give one, such as: train {example}")
    path = Path(given[0])
    if marker == "-m":
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", given[0]) or (path.suffix == ".py" and path.is_file()):
            raise InputError(f"{given[0]} is not a module's name.", "give a name such as my_package.train, or drop -m.")
        return CommandLine(words, [sys.executable, "-m", *given], given[0])
    if marker and not path.is_file() and shutil.which(given[0]):
        return CommandLine(words, given, path.name)
    _require_script(path, may_be_program=bool(marker))
    if (interpreter := _interpreter_of(path)) is None:
        return CommandLine(words, [sys.executable, "--", *given], path.name, path)
    return CommandLine(words, [*interpreter, os.path.join(".", given[0]), *given[1:]], path.name, path)  # noqa: PTH118


def _require_script(script: Path, *, may_be_program: bool) -> None:
    if script.is_dir():
        raise InputError(f"{script} is a folder, not a script.", f"to train on it, use: train --data {script}")
    if not script.is_file():
        fix = "check the path; in a container, mount its folder."
        if may_be_program and re.search(r"[=\s]", str(script)):
            fix = (
                "give the program and each argument apart; put `env` before NAME=VALUE, or `sh -c` before a whole line."
            )
            raise InputError("the word after -- is not a program.", fix)
        if may_be_program:
            raise InputError(f"there is no program or script {script}.", f"install the program, or {fix}")
        if shutil.which(script):
            fix = f"to run the program, put -- before it: train -- {script} …"
        elif not script.suffix:
            fix += " If this was meant as a flag's value: flags such as --lora and --fsdp take none."
        raise InputError(f"there is no script {script}.", fix)
    if script.suffix.lower() in SUFFIXES:
        raise InputError(f"{script} is data, not a script.", f"to train on it, use: train --data {script}")
    if script.suffix.lower() == ".ipynb":
        raise InputError(
            f"{script} is a notebook, not a script.", f"convert it: jupyter nbconvert --to script {script}"
        )


def _interpreter_of(script: Path) -> list[str] | None:
    """None for Python, which is always this one. A compiled program needs no interpreter."""
    if script.suffix.lower() == ".py":
        return None
    try:
        with script.open("rb") as file:
            line = file.readline(256)
    except OSError as error:
        raise InputError(f"cannot read {script}: {error.strerror}.", "check its permissions.") from None
    if line.startswith(b"\x7fELF"):
        return []
    text = line.decode("utf-8-sig", errors="replace")
    named = text[2:].strip().split(None, 1) if text.startswith("#!") else []
    if "python" in " ".join(named) or not (named or script.suffix.lower() in _SHELL_SUFFIXES):
        return None
    if b"\r" in line or line.startswith(b"\xef\xbb\xbf"):
        cause = f"{script} has Windows line endings or a byte-order mark, which a shell takes for part of a command."
        raise InputError(cause, rf"remove them: sed -i '1s/^\xef\xbb\xbf//; s/\r$//' {script}")
    interpreter = named or ["bash"]
    if not shutil.which(interpreter[0]):
        raise InputError(f"{script} needs {interpreter[0]}, which was not found.", "install it, or change the #! line.")
    return interpreter
