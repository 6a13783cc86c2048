"""Installs /context/packages apart from Python. Only the named packages' commands go on PATH."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

from finishing import OUT, normalise

CONTEXT, HOME = Path("/context"), Path("/opt/programs")
PREFIX = OUT / HOME.relative_to("/")


def main() -> None:
    (micromamba := CONTEXT / "micromamba").chmod(0o755)
    packages = sorted(file.as_uri() for file in CONTEXT.glob("packages/*"))
    (explicit := CONTEXT / "explicit.txt").write_text("\n".join(["@EXPLICIT", *packages]))
    options = ["--yes", "--quiet", "--offline", "--no-rc", "--always-copy", "--no-pyc", f"--file={explicit}"]
    places = [f"--root-prefix={CONTEXT}/mamba", f"--prefix={PREFIX}", f"--relocate-prefix={HOME}"]
    # A package's own scripts would write caches with the time in them.
    subprocess.run([micromamba, "create", *options, *places, "--skip-run-link-scripts"], check=True)
    named = (CONTEXT / "named.txt").read_text().split()
    (commands := OUT / "usr/local/bin").mkdir(parents=True)
    for record in (json.loads(file.read_text()) for file in sorted(PREFIX.glob("conda-meta/*.json"))):
        for file in map(Path, record["files"] if record["name"] in named else ()):
            if file.parent == Path("bin") and not (commands / file.name).is_symlink():
                (commands / file.name).symlink_to(HOME / file)
    shutil.rmtree(PREFIX / "conda-meta")  # the records hold times
    normalise()


if __name__ == "__main__":
    main()
