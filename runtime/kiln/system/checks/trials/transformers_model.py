"""A small Transformers model through loading, `train()` and `eval()`, with any use of the network refused."""

import sys
import tempfile
from importlib.util import find_spec
from typing import Any

import torch


def run(device: str) -> dict[str, Any] | None:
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
