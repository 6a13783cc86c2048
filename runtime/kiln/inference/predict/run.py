"""Checks the inputs and the machine, and only then imports torch and predicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout
from kiln.errors import InputError, KilnError
from kiln.inference.predict.inputs import Inputs, open_images, open_texts
from kiln.inference.predict.results import Prediction
from kiln.inference.trained_run import OWN, TrainedRun
from kiln.settings.declaration import CAUSAL_LM
from kiln.system.checks import require_usable_machine


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    device: str
    batch_size: int
    max_new_tokens: int


def open_inputs(run: TrainedRun, arguments: list[str], layout: Layout, images: Path | None) -> Inputs:
    if run.task == OWN:
        raise InputError(
            f"{run.folder} was trained with a custom task, which predict does not support.",
            f"build your model, and call model.load_state_dict(safetensors.torch.load_file({str(run.weights)!r})).",
        )
    if images and not run.takes_images:
        raise InputError("--images has no effect on a model for text.", "drop it.")
    if layout.pair_column and not run.takes_pairs:
        raise InputError("--pair-column has no effect on a model that was not trained on pairs.", "drop it.")
    layout = run.like_its_data(layout)
    return open_images(arguments, layout, images) if run.takes_images else open_texts(arguments, layout)


def predictions(run: TrainedRun, inputs: Inputs, options: Options) -> Iterator[Prediction | Unreadable]:
    machine = require_usable_machine(device=options.device, out=None)
    device = f"cuda:{machine.index_of(options.device)}" if machine.gpus and options.device != "cpu" else "cpu"
    cpus, batch_size = max(1, int(machine.cpus)), options.batch_size

    import torch

    from kiln.inference.predict.images import predict_images
    from kiln.inference.predict.text import generate_texts, predict_texts

    torch.set_num_threads(min(torch.get_num_threads(), cpus))  # torch counts the host's cores, not the quota
    try:
        if run.takes_images:
            yield from predict_images(run, inputs.rows, device=device, batch_size=batch_size, workers=min(cpus, 8))
        elif run.task == CAUSAL_LM:
            most = options.max_new_tokens
            yield from generate_texts(run, inputs.rows, device=device, batch_size=batch_size, max_new_tokens=most)
        else:
            yield from predict_texts(run, inputs.rows, device=device, batch_size=batch_size)
    except torch.cuda.OutOfMemoryError:
        cause = f"{device} ran out of memory at batch size {batch_size}."
        raise KilnError(cause, "use a smaller --batch-size, or --device cpu.") from None
