"""Installs /context into /out: its wheels, its plain files, and the manifest if it has one."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from finishing import OUT, compile_bytecode, normalise
from slimming import slim

CONTEXT = Path("/context")
PREFIX = OUT / sys.prefix[1:]
SITE = OUT / sysconfig.get_path("purelib")[1:]
SLIMMED = Path("etc/torchkiln/slimmed")


def install_wheels(wheels: list[Path]) -> None:
    uv = CONTEXT / "uv"
    uv.chmod(0o755)
    options = ["--quiet", "--no-config", "--offline", "--no-index", "--no-deps", "--link-mode=hardlink"]
    # Beside its target, so that files are linked and not copied.
    cache = OUT / ".uv"
    subprocess.run(
        [uv, "pip", "install", *options, "--cache-dir", cache, "--python", sys.executable, "--prefix", PREFIX, *wheels],
        # Two wheels may hold one path: which is written last must not be a race.
        env={**os.environ, "UV_NO_INSTALLER_METADATA": "1", "UV_CONCURRENT_INSTALLS": "1"},
        check=True,
    )
    shutil.rmtree(cache)
    for litter in PREFIX.glob(".lock"):
        litter.unlink()


def copy_files(top: Path) -> None:
    """Modes come from the contents, since a checkout's own depend on its umask and file system."""
    for source in top.rglob("*"):
        if source.is_file():
            data = source.read_bytes()
            target = OUT / source.relative_to(top)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
            target.chmod(0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644)


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def main() -> None:
    layer = json.loads((CONTEXT / "layer.json").read_text())
    OUT.mkdir(exist_ok=True)
    wheels = sorted(CONTEXT.glob("wheels/*.whl"))
    if wheels:
        install_wheels(wheels)
    copy_files(CONTEXT / "files")
    slimmed = slim(SITE, layer["slim"])
    if slimmed:
        write_json(OUT / SLIMMED / f"{layer['name']}.json", slimmed)
    if "manifest" in layer:
        below = [item for file in sorted((Path("/") / SLIMMED).glob("*.json")) for item in json.loads(file.read_text())]
        write_json(OUT / "etc/torchkiln/image.json", {**layer["manifest"], "slimmed": below + slimmed})
    sources = (source for source in OUT.rglob("*.py") if "tests" not in source.parts and source.parent.name != "bin")
    compile_bytecode(sources, checked=layer["editable"])
    normalise()


if __name__ == "__main__":
    main()
