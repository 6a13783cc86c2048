"""Does what is installed work? All of it runs with no GPU and no network."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import importing
from outcome import Failed, Skipped, fail_on

LOWEST_TRITON_CAPABILITY = 80
LOWEST_DIGITS_ACCURACY = 0.97


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def pip_check(expected: dict[str, Any]) -> str:
    if not importlib.util.find_spec("pip"):
        raise Skipped("the image has no pip")
    done = subprocess.run([sys.executable, "-m", "pip", "check"], capture_output=True, text=True, check=False)
    provided = [f"requires {name}, which is not installed" for name in expected["provided"]]
    faults = [line for line in done.stdout.splitlines() if not any(text in line for text in provided)]
    if done.returncode and (faults or not done.stdout):
        raise Failed("\n".join(faults) + done.stderr)
    return "No broken requirements found."


def imports(expected: dict[str, Any]) -> str:
    modules = importing.modules(expected["asked_for"])
    failures = list(filter(None, map(importing.failure, sorted(modules))))
    fail_on([text for text, needs_gpu in failures if not needs_gpu])
    return f"{len(modules) - len(failures)} packages import" + f", and {len(failures)} need a GPU to" * bool(failures)


def nvcc(expected: dict[str, Any]) -> str:
    if not expected["nvcc"]:
        raise Skipped("the image has no nvcc")
    from torch.utils.cpp_extension import load

    architectures = expected["manifest"]["architectures"]
    os.environ["TORCH_CUDA_ARCH_LIST"] = architectures[-1]
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(__file__).with_name("extension.cu"))
        load("extension", [source], extra_ldflags=["-lcublas"], build_directory=folder, is_python_module=False)
    version = re.findall(r"release ([\d.]+)", _run("nvcc", "--version"))[0]
    if version != expected["manifest"]["cuda"]:
        raise Failed(f"nvcc is {version}, and torch's CUDA {expected['manifest']['cuda']}")
    return f"nvcc {version} builds an extension for {architectures[-1]}, and torch loads it"


def architectures(expected: dict[str, Any]) -> str:
    """The start check and `pick` go by the matrix, so it has to agree with the wheel."""
    import torch

    built = {f"{code[:-1]}.{code[-1]}" for code in re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or "")}
    in_wheel = (torch.version.cuda, sorted(built, key=float))
    in_matrix = (expected["manifest"]["cuda"], sorted(expected["manifest"]["architectures"], key=float))
    if in_wheel != in_matrix:
        raise Failed(f"the wheel has CUDA and architectures {in_wheel}, and the matrix says {in_matrix}")
    return f"CUDA {in_wheel[0]} for {', '.join(in_wheel[1])}"


def transformers_model(expected: dict[str, Any]) -> str:
    if "transformers" not in expected["wheels"]:
        raise Skipped("the image has no transformers")
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("bert", vocab_size=100, **sizes)
    kind = transformers.AutoModelForSequenceClassification
    saved, tokens = kind.from_config(config).eval(), torch.arange(16).reshape(2, 8)
    with tempfile.TemporaryDirectory() as folder:
        saved.save_pretrained(folder)
        result = kind.from_pretrained(folder)(tokens, labels=torch.tensor([0, 1]))
    result.loss.backward()
    if not torch.allclose(result.logits, saved(tokens).logits, atol=1e-5):
        raise Failed("a BERT gives other logits once it is saved and loaded")
    return f"transformers {transformers.__version__} saves, loads and trains a small BERT"


def triton_kernel(expected: dict[str, Any]) -> str:
    if "triton" not in expected["wheels"]:
        raise Skipped("this torch comes without Triton")
    from kernel import compile_for

    capabilities = [int(text.replace(".", "")) for text in expected["manifest"]["architectures"]]
    supported = [capability for capability in capabilities if capability >= LOWEST_TRITON_CAPABILITY]
    for capability in supported:
        if not compile_for(capability).startswith(b"\x7fELF"):
            raise Failed(f"Triton gave no cubin for sm_{capability}")
    return "a cubin for " + ", ".join(f"sm_{capability}" for capability in supported)


def train(expected: dict[str, Any]) -> str:
    if _release(expected["manifest"]["python"]) < (3, 10):
        raise Skipped("the image has no runtime on this Python")
    if _release(expected["manifest"]["torch"]) < (2, 4):
        _run("train", str(Path(__file__).with_name("own_script.py")))
        return "train runs a script, and the script's loss falls"
    accuracy = json.loads(_run("train", "--json"))["val_accuracy"]
    if accuracy < LOWEST_DIGITS_ACCURACY:
        raise Failed(f"train reached only {accuracy:.1%} on the digits")
    return f"{accuracy:.1%} on the held-out digits"
