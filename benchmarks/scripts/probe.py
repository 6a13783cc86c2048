"""Runs a script for some steps, and writes what each took: `python probe.py REPORT STEPS SEED SCRIPT ARGS…`.

It also gives the script what it has no flag for: a seed, stand-in CIFAR-10 files, and on a CPU small batches of those.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

_CIFAR_BATCH_SIZE = 4


class Probe:
    def __init__(self, report: Path, steps: int) -> None:
        self._report, self._steps = report, steps
        self._optimizer: object = None
        self._readings: list[dict[str, float]] = []
        self._losses: list[Tensor] = []

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        self._losses.append(loss.detach().clone())
        torch.autograd.backward(loss, *arguments, **options)

    def step_ends(self, optimizer: object, *_: object) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is not self._optimizer:
            return
        reading = {"seconds": time.monotonic(), "cpu_seconds": time.process_time()}
        if emulator := sys.modules.get("cuda_emulator"):
            reading |= emulator.counts()._asdict()
        self._readings.append(reading)
        if len(self._readings) == self._steps:
            self._report.write_text(json.dumps({"readings": self._readings, "losses": list(map(float, self._losses))}))
            sys.exit(0)


def by_hand(model: nn.Module) -> nn.Module:
    """What its author would add: channels-last, and bf16 around the forward pass if the hardware has it."""
    model.to(memory_format=torch.channels_last)
    if os.environ["HAS_BF16"]:
        model.forward = _Autocast(model.forward)
    return model


class _Autocast:
    def __init__(self, forward: Any) -> None:
        self._forward = forward

    def __call__(self, *arguments: Any) -> Any:
        with torch.autocast(arguments[0].device.type, torch.bfloat16):
            outputs = self._forward(*arguments)
        return tree_map_only(Tensor, lambda tensor: tensor.float(), outputs)


def _use_stand_in_cifar() -> None:
    import torchvision

    torchvision.datasets.cifar.check_integrity = lambda *_: True
    if torch.cuda.is_available():
        return
    build = torch.utils.data.DataLoader.__init__
    torch.utils.data.DataLoader.__init__ = lambda *arguments, **options: build(
        *arguments, **options | {"batch_size": _CIFAR_BATCH_SIZE}
    )


def main() -> None:
    _, report, steps, seed, *sys.argv[:] = sys.argv
    probe, seed_torch = Probe(Path(report), int(steps)), torch.manual_seed
    register_optimizer_step_post_hook(probe.step_ends)
    Tensor.backward = lambda *arguments, **options: probe.backward(*arguments, **options)
    torch.manual_seed = lambda _: seed_torch(int(seed))
    torch.manual_seed(0)
    if Path("data/cifar-10-batches-py").exists():
        _use_stand_in_cifar()
    sys.path[0] = os.fspath(Path(sys.argv[0]).absolute().parent)
    runpy.run_path(sys.argv[0], {"by_hand": by_hand}, "__main__")


if __name__ == "__main__":
    main()
