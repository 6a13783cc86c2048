"""Installing on this machine with the bundle's script, or writing a bundle."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import progress
from torchkiln.errors import InputError, Reported
from torchkiln.fetch.space import require_space
from torchkiln.image.builder import Builder
from torchkiln.install.bundle import header, write_bundle
from torchkiln.install.environment import PYTHON_BYTES, Environment
from torchkiln.install.kernel import kernel_wheels

_START = b"#!/bin/sh\n# Installs torchkiln's "
_ELSEWHERE = "free some space, or name a larger disk: --prefix or --bundle, and TORCHKILN_CACHE for the downloads."


def install_into(builder: Builder, environment: Environment, prefix: Path, *, kernel: bool) -> None:
    store = builder.store
    with store.scratch() as scratch:
        (script := scratch / "install.sh").write_bytes(header(environment, store))
        _run(script, "--prefix", prefix, "--check")
        nearest = next(folder for folder in (prefix, *prefix.parents) if folder.exists())
        environment = _fetched(builder, environment, prefix, {nearest: environment.bytes_needed(prefix)}, kernel=kernel)
        write_bundle(environment, store, script, wheels=[])
        _run(script, "--prefix", prefix, f"--store={store.files}", *([] if kernel else ["--no-kernel"]))


def require_bundle_place(file: Path) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"cannot write the bundle {file}.", "give --bundle a file name in a folder that exists.")
    if file.exists():
        with file.open("rb") as old:
            if old.read(len(_START)) != _START:
                raise InputError(f"{file} exists, and is not a bundle.", "give --bundle another name.")


def bundle_into(
    builder: Builder, environment: Environment, file: Path, models: Mapping[str, Path], *, kernel: bool
) -> None:
    size = sum(entry.size for entry in environment.downloads()) + sum(model.stat().st_size for model in models.values())
    environment = _fetched(builder, environment, None, {file.parent: size + PYTHON_BYTES // 4}, kernel=kernel)
    with progress.task(f"write {file}"):
        write_bundle(environment, builder.store, file, wheels=environment.wheels(), models=models)


def _fetched(
    builder: Builder, environment: Environment, prefix: Path | None, needs: dict[Path, int], *, kernel: bool
) -> Environment:
    fetcher, store = builder.fetcher(environment.recipe), builder.store
    downloads = environment.downloads(prefix)
    needs[store.folder("scratch")] = sum(entry.size for entry in fetcher.missing(downloads)) + PYTHON_BYTES // 2
    require_space(needs, f"installing {environment.name}", _ELSEWHERE)
    fetcher.fetch(downloads)
    return replace(environment, kernel=kernel_wheels(builder, environment.recipe)) if kernel else environment


def _run(*arguments: str | Path) -> None:
    run_visibly(["sh", *arguments])


def run_visibly(command: Sequence[str | Path], environ: Mapping[str, str] | None = None) -> str:
    """Run a program that prints its own errors, and return its standard output."""
    with subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as child:
        try:
            output = child.communicate()[0]
        finally:
            child.terminate()
    if child.returncode:
        raise Reported(child.returncode if child.returncode > 0 else 128 - child.returncode)
    return output
