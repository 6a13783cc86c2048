"""What the checks run with torch, each in a child process, since a faulty driver can hang or crash it."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from torch import distributed, nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import DataLoader, TensorDataset

Forward = Callable[[torch.Tensor], torch.Tensor]

WORKERS = 2


def forward_backward(devices: list[str]) -> dict[str, Any]:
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


def compiled_step(device: str) -> float | None:
    """The difference from eager mode; None on a torch that cannot compile."""
    if not hasattr(torch, "compile"):
        return None
    return difference(step(device, wrap=lambda network: torch.compile(network, fullgraph=True)), step(device))


def all_reduce(devices: list[str]) -> str:
    backend = "gloo" if devices[0] == "cpu" else "nccl"
    # All ranks are on this machine, whose host name may not resolve.
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, args=(devices, backend, f"{folder}/store"), nprocs=len(devices))
    return backend


def _rank(rank: int, devices: list[str], backend: str, store: str) -> None:
    if backend == "nccl":
        torch.cuda.set_device(devices[rank])
    size = len(devices)
    distributed.init_process_group(
        backend, store=distributed.FileStore(store, size), rank=rank, world_size=size, timeout=timedelta(seconds=90)
    )
    values = torch.full((2**18,), rank + 1.0, device=devices[rank])
    distributed.all_reduce(values)
    if not bool((values == size * (size + 1) / 2).all()):
        raise RuntimeError(f"rank {rank} got a wrong sum")
    distributed.destroy_process_group()


def load_batches(device: str) -> int:
    images = torch.randint(256, (128, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(images), batch_size=16, num_workers=WORKERS, pin_memory=device != "cpu")
    delivered = torch.cat([batch.to(device, non_blocking=True) for (batch,) in loader])
    if not torch.equal(delivered.cpu(), images):
        raise RuntimeError("the batches differ from the dataset")
    return WORKERS


def transformers_model(device: str) -> dict[str, Any] | None:
    """The hosts that the libraries tried to reach, or the loss. None without Transformers."""
    if not find_spec("transformers"):
        return None
    hosts: list[str] = []

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo":
            hosts.append(str(arguments[0]))
            raise OSError("this check uses no network")

    sys.addaudithook(refuse)
    try:
        loss = _train_and_evaluate(device)
    except Exception:
        if not hosts:
            raise
    return {"hosts": hosts} if hosts else {"loss": loss, "version": sys.modules["transformers"].__version__}


def _train_and_evaluate(device: str) -> float:
    import transformers

    if find_spec("bitsandbytes"):  # PEFT imports it, and on some CPUs that loads a Hub kernel
        import bitsandbytes  # noqa: F401

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind: Any = transformers.AutoModelForSequenceClassification
    with tempfile.TemporaryDirectory() as folder:
        kind.from_config(transformers.AutoConfig.for_model("bert", vocab_size=16, **sizes)).save_pretrained(folder)
        model = kind.from_pretrained(folder).to(device)
    batch = {"input_ids": torch.arange(16, device=device).view(2, 8), "labels": torch.arange(2, device=device)}
    model.train()(**batch).loss.backward()
    with torch.no_grad():
        return float(model.eval()(**batch).loss)
