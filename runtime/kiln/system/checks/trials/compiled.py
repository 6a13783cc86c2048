"""The same training step through torch.compile."""

import torch

from kiln.system.checks.trials.forward_backward import difference, step


def run(device: str) -> float | None:
    """The difference from eager mode; None on a torch that cannot compile."""
    if not hasattr(torch, "compile"):
        return None
    return difference(step(device, wrap=lambda network: torch.compile(network, fullgraph=True)), step(device))
