"""Checks the inputs and the machine, and only then imports torch and predicts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout
from kiln.data.tables.layout import PROMPTS
from kiln.errors import InputError, KilnError
from kiln.inference.predict.inputs import Inputs, open_images, open_texts
from kiln.inference.predict.results import Prediction
from kiln.inference.trained_run import OWN, TrainedRun
from kiln.settings.objectives import CAUSAL_LM, CHAT
from kiln.system.checks import require_usable_machine
from kiln.utils.imports import importing
from kiln.utils.phases import phase

_NEW_TOKENS, _BATCH_SIZE, _MAX_WORKERS = 50, 32, 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    device: str
    batch_size: int | None
    max_new_tokens: int | None


def open_inputs(run: TrainedRun, arguments: list[str], layout: Layout, images: Path | None) -> Inputs:
    if run.task == OWN:
        raise InputError(
            f"{run.name} was trained with a custom task, which predict does not support.",
            f"build your model, and call model.load_state_dict(safetensors.torch.load_file({str(run.weights)!r})).",
        )
    if images and not run.takes_images:
        raise InputError("--images has no effect on a model for text.", "drop it.")
    may_take_pairs = run.takes_pairs or (not run.knows_its_data and run.task.startswith("text-"))
    if layout.pair_column and not may_take_pairs:
        raise InputError("--pair-column has no effect on a model that was not trained on pairs.", "drop it.")
    layout = replace(layout, pairs=None if may_take_pairs else False)
    layout = replace(run.like_its_data(layout), chat=PROMPTS if run.task in CHAT else None)
    return open_images(arguments, layout, images) if run.takes_images else open_texts(arguments, layout)


@contextmanager
def on_device(asked: str, to_use_less: str) -> Iterator[tuple[str, int]]:
    """Checks the machine, and then imports torch. Gives the device and the number of CPUs."""
    machine = require_usable_machine(device=asked, out=None)
    device = f"cuda:{machine.index_of(asked)}" if machine.gpus and asked != "cpu" else "cpu"
    cpus = max(1, int(machine.cpus))

    with importing(), phase("importing PyTorch"):
        import torch

    # torch counts the host's cores, not the quota.
    torch.set_num_threads(machine.omp_threads or min(torch.get_num_threads(), cpus))
    try:
        yield device, cpus
    except torch.cuda.OutOfMemoryError:
        raise KilnError(f"{device} ran out of memory.", to_use_less) from None


def predictions(run: TrainedRun, inputs: Inputs, options: Options) -> Iterator[Prediction | Unreadable]:
    rows, size, most = inputs.rows, options.batch_size or _BATCH_SIZE, options.max_new_tokens
    with on_device(options.device, f"use a smaller --batch-size than {size}, or --device cpu.") as (device, cpus):
        from kiln.inference.predict.images import predict_images
        from kiln.inference.predict.text import Batching, answer_prompts, generate_texts, predict_texts

        batching = Batching(size, may_grow=device != "cpu" and not options.batch_size, looks_ahead=not inputs.is_piped)
        if run.takes_images:
            yield from predict_images(run, rows, device=device, batch_size=size, workers=min(cpus, _MAX_WORKERS))
        elif run.task in CHAT:
            yield from answer_prompts(run, rows, batching, device=device, max_new_tokens=most)
        elif run.task == CAUSAL_LM:
            yield from generate_texts(run, rows, batching, device=device, max_new_tokens=most or _NEW_TOKENS)
        else:
            yield from predict_texts(run, rows, batching, device=device)
