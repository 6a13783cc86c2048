"""Builds /context/source.tar into a wheel in /out, or with `ask` only lists what else its backend requires."""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

CONTEXT, OUT = Path("/context"), Path("/out")
TASK = json.loads((CONTEXT / "task.json").read_text())


def call_backend() -> None:
    sys.path[:1] = map(os.path.abspath, TASK["backend_path"])
    module, _, attributes = TASK["backend"].partition(":")
    backend: Any = functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    values: dict[str, list[str]] = {}
    for key, _, value in (setting.partition("=") for setting in TASK["config_settings"]):
        values.setdefault(key, []).append(value)
    # As pip has it: a list only for a key that is given twice.
    settings = {key: each[0] if len(each) == 1 else each for key, each in values.items()} or None
    if TASK["ask"]:
        ask: Any = getattr(backend, "get_requires_for_build_wheel", lambda settings: [])
        (OUT / "requires.json").write_text(json.dumps(ask(settings)))
    else:
        (built := CONTEXT / "built").mkdir()
        shutil.move(str(built / backend.build_wheel(str(built), settings)), OUT)


def main() -> None:
    subprocess.run(["tar", "--extract", "--no-same-owner", "--file=source.tar"], cwd=CONTEXT, check=True)
    if wheels := sorted(CONTEXT.glob("wheels/*.whl")):
        (CONTEXT / "uv").chmod(0o755)
        options = ["--quiet", "--no-config", "--no-cache", "--no-index", "--no-deps", f"--python={sys.executable}"]
        subprocess.run([CONTEXT / "uv", "pip", "install", *options, *wheels], check=True)
    env = {**os.environ, "TMPDIR": str(CONTEXT), **TASK["env"]}
    done = subprocess.run(
        [sys.executable, __file__, "backend"],
        cwd=CONTEXT / TASK["folder"],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    if done.returncode:
        # A compiler's error comes long before the end.
        lines = done.stdout.splitlines()
        errors = dict.fromkeys(line for line in lines[:-6] if re.search(r"\berror\b ?:|^Killed|No space left", line))
        sys.exit("\n".join(line[:300] for line in [*list(errors)[:8], *lines[-6:]]))


if __name__ == "__main__":
    call_backend() if sys.argv[1:] else main()
