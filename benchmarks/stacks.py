"""Locks, builds and tests the example stacks: `python -m benchmarks.stacks [NAME...]`. Needs Docker and a network."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from tests.support.commands import CHECKOUT, docker, torchkiln

# Each stack's flavor, and a script that tests more than the build's import check does.
STACKS = {
    "trl": (
        "dev",
        "import bitsandbytes, deepspeed, trl; from trl import GRPOTrainer, SFTTrainer; "
        "print('trl', trl.__version__, 'deepspeed', deepspeed.__version__, 'bitsandbytes', bitsandbytes.__version__)",
    ),
    "llama-factory": (
        "runtime",
        "import llamafactory, transformers; from llamafactory.train.tuner import run_exp; "
        "print('llamafactory', llamafactory.__version__, 'transformers', transformers.__version__)",
    ),
    "ultralytics": (
        "runtime",
        "import numpy, ultralytics; ultralytics.YOLO('yolov8n.yaml')(numpy.zeros((64, 64, 3), 'uint8')); "
        "print('ultralytics', ultralytics.__version__)",
    ),
    "vllm": ("runtime", "import vllm; from vllm import LLM, SamplingParams; print('vllm', vllm.__version__)"),
    "cuda-extension": (
        "runtime",
        "import shutil, torch, torchsort, torchsort.isotonic_cuda; assert not shutil.which('nvcc'); "
        "print('torchsort', torchsort.soft_sort(torch.tensor([[3.0, 1.0, 2.0]])))",
    ),
}


def try_out(name: str, cell: list[str]) -> None:
    flavor, script = STACKS[name]
    with tempfile.TemporaryDirectory() as folder:
        file, start = shutil.copy(CHECKOUT / f"examples/stacks/{name}.txt", Path(folder)), time.monotonic()
        if name == "vllm":  # it pins a torch of its own
            torchkiln("init", folder, "--name=torchkiln-vllm", "--requirements=vllm.txt").ok()
            cell = ["--matrix", folder]
        options = [*cell, "--flavor", flavor, "--requirements", file]
        (built,) = torchkiln("build", *options, "--json").json()
        seconds = time.monotonic() - start
        try:
            output = docker("run", "--rm", "--network=none", built["tag"], "python", "-c", script).ok().out
            torchkiln("verify", *options, "--check=pip", "--check=transformers", "--check=train").ok()
        finally:
            docker("rmi", built["tag"])
    print(f"{name}: locked and built in {seconds:.0f} s; {output.splitlines()[-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(STACKS)} (default: all)")
    parser.add_argument("--cell", help="the cell to build on (default: the default cell)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(STACKS):
        parser.error(f"unknown stack: {min(unknown)}")
    for name in arguments.names or STACKS:
        try_out(name, [arguments.cell] if arguments.cell else [])


if __name__ == "__main__":
    main()
