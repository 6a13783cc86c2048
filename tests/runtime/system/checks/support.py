"""Machines, manifests and child processes for the tests of the start check."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import kiln
from kiln.system import machine as host
from kiln.system.machine import Gpu, Machine
from tests.runtime.nvml_stub import GB, stub_environment

RUNTIME = Path(kiln.__file__).parents[1]
KILN_CHECK = ["-c", "import typer; from kiln.cli.system import check; typer.run(check)"]
STEERING_PREFIXES = ("KILN_", "CUDA_", "NVIDIA_", "SLURM_", "LOCAL_RANK", "LD_LIBRARY_PATH")

needs_no_gpu = pytest.mark.skipif(
    host.has_nvidia_driver() or bool(host.gpu_device_files()), reason="needs a machine with no NVIDIA driver"
)


def _cell(torch, cuda, min_driver, architectures):
    name = f"{torch}-cuda{cuda}"
    image = f"torchkiln:{name}-runtime"
    return {
        "name": name,
        "image": image,
        "torch": torch,
        "cuda": cuda,
        "min_driver": min_driver,
        "architectures": architectures.split(),
    }


CELLS = [
    _cell("2.14.1", "13.0", "580", "7.5 8.0 8.6 9.0 10.0 12.0"),
    _cell("2.10.0", "12.8", "525.60.13", "7.0 7.5 8.0 8.6 9.0 10.0 12.0"),
    _cell("2.4.1", "12.1", "525.60.13", "5.0 6.0 7.0 7.5 8.0 8.6 9.0"),
    _cell("1.13.1", "11.7", "450.80.02", "3.7 5.0 6.0 7.0 7.5 8.0 8.6"),
    _cell("1.12.1", "10.2", "440.33", "3.7 5.0 6.0 7.0"),
]


def write_manifest(folder, **changes):
    """The first cell's manifest, with the version of the torch that is installed here."""
    torch = metadata.version("torch").partition("+")[0]
    document = {**CELLS[0], "format": 1, "cell": CELLS[0]["name"], "torch": torch, "cells": CELLS, **changes}
    path = folder / "image.json"
    path.write_text(json.dumps(document))
    return str(path)


def gpu(name="RTX 3090", capability=(8, 6), **changes):
    return Gpu(
        **{"name": name, "uuid": "GPU-0", "capability": capability, "total_bytes": 24 * GB, "free_bytes": 24 * GB}
        | changes
    )


def machine(**changes):
    return Machine(**{"cpus": 8, "memory_bytes": 32 * GB, "shm_bytes": 8 * GB} | changes)


def plain_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(STEERING_PREFIXES)}


def use_stub(*gpus, **settings):
    """Only under the `environ` fixture."""
    os.environ.update(stub_environment(gpus, **settings))


def run_python(*arguments, cwd=None, **variables):
    environment = {**plain_environment(), "PYTHONPATH": str(RUNTIME), **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def environ():
    """The process's variables, without those that steer the check, and put back afterwards."""
    original = dict(os.environ)
    plain = plain_environment()
    os.environ.clear()
    os.environ.update(plain)
    yield os.environ
    os.environ.clear()
    os.environ.update(original)
