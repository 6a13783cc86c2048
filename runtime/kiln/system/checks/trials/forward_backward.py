"""One training step of a small network on a device, compared with the CPU's in float64."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Forward = Callable[[torch.Tensor], torch.Tensor]


def run(devices: list[str]) -> dict[str, Any]:
    # get_arch_list() is empty when CUDA cannot start, which is exactly when it is needed.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: "")() or ""
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "architectures": [divmod(int(number), 10) for number in re.findall(r"sm_([0-9]+)", flags)],
        "outcomes": [_outcome(device) for device in devices],
    }


def step(
    device: str, dtype: torch.dtype = torch.float32, wrap: Callable[[nn.Module], Forward] = lambda network: network
) -> list[torch.Tensor]:
    """The logits and every gradient, from the same weights and batch each time. Exercises cuDNN and cuBLAS."""
    torch.default_generator.manual_seed(0)
    # A smooth activation: at ReLU's corner, rounding alone would change a gradient.
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    images, labels = torch.randn(32, 3, 16, 16), torch.randint(10, (32,))
    network.to(device, dtype)
    logits = wrap(network)(images.to(device, dtype))
    loss = nn.functional.cross_entropy(logits, labels.to(device))
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    return [result.detach().cpu().double() for result in (logits, *gradients)]


def difference(results: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative error; infinite for a NaN, which max() would ignore."""
    errors = [float((result - right).norm() / right.norm()) for result, right in zip(results, expected, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _outcome(device: str) -> dict[str, Any]:
    try:
        return {"difference": difference(step(device), step("cpu", torch.float64))}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
