"""Installs /context/packages as a CUDA toolkit. cuBLAS, cuDNN and the like are links to torch's own copies."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from finishing import OUT, normalise

CONTEXT, HOME = Path("/context"), Path("/opt/cuda")
PREFIX = OUT / HOME.relative_to("/")


def install() -> None:
    micromamba, explicit = CONTEXT / "micromamba", CONTEXT / "explicit.txt"
    micromamba.chmod(0o755)
    explicit.write_text("\n".join(["@EXPLICIT", *(file.as_uri() for file in sorted(CONTEXT.glob("packages/*")))]))
    options = ["--yes", "--quiet", "--offline", "--no-rc", "--always-copy", "--no-pyc", f"--file={explicit}"]
    places = [f"--root-prefix={CONTEXT}/mamba", f"--prefix={PREFIX}", f"--relocate-prefix={HOME}"]
    subprocess.run([micromamba, "create", *options, *places], check=True)
    # It is no conda environment, and the records hold times.
    for folder in ("conda-meta", "etc", "share"):
        shutil.rmtree(PREFIX / folder, ignore_errors=True)


def link(path: Path, target: Path | str) -> None:
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def lay_out_as_a_toolkit() -> None:
    (target,) = PREFIX.glob("targets/*")
    for folder in sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/include")):
        for header in sorted(folder.iterdir()):
            if not header.name.startswith("__") or header.suffix == ".h":
                link(target / "include" / header.name, header)
    for library in sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/lib*.so*")):
        link(target / "lib" / library.name, library)
        # The name that -l looks for.
        link(target / "lib" / re.sub(r"\.so\..*", ".so", library.name), library)
    shutil.rmtree(PREFIX / "include", ignore_errors=True)
    link(PREFIX / "include", target.relative_to(PREFIX) / "include")
    link(PREFIX / "lib64", target.relative_to(PREFIX) / "lib")
    if not os.path.lexists("/usr/local/cuda"):
        link(OUT / "usr/local/cuda", HOME)


if __name__ == "__main__":
    install()
    lay_out_as_a_toolkit()
    normalise()
