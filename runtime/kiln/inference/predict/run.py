"""Checks the inputs and the machine, and only then imports torch and predicts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout
from kiln.errors import InputError, KilnError
from kiln.inference.predict.inputs import list_images, open_texts
from kiln.inference.predict.results import Classified, Generated
from kiln.inference.trained_run import IMAGES, LANGUAGE_MODEL, OWN, TrainedRun
from kiln.system.checks import require_usable_machine

Results = Iterator[Classified | Generated | Unreadable]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    device: str
    batch_size: int
    max_new_tokens: int
    layout: Layout


def predictions(run: TrainedRun, arguments: list[str], options: Options) -> Results:
    if run.task == OWN:
        raise InputError(
            f"{run.folder} was trained with a custom task, which predict does not support.",
            f"build your model, and call model.load_state_dict(safetensors.torch.load_file({str(run.weights)!r})).",
        )
    layout = replace(options.layout, usual_text=run.description.get("text_column"))
    inputs = list_images(arguments) if run.task == IMAGES else open_texts(arguments, layout)
    machine = require_usable_machine(device=options.device, out=None)
    device = f"cuda:{machine.index_of(options.device)}" if machine.gpus and options.device != "cpu" else "cpu"
    cpus, batch_size = max(1, int(machine.cpus)), options.batch_size

    import torch

    from kiln.inference.predict.images import classify_images
    from kiln.inference.predict.text import classify_texts, generate_texts

    torch.set_num_threads(min(torch.get_num_threads(), cpus))  # torch counts the host's cores, not the quota
    try:
        if run.task == IMAGES:
            yield from classify_images(run, inputs, device=device, batch_size=batch_size, workers=min(cpus, 8))
        elif run.task == LANGUAGE_MODEL:
            most = options.max_new_tokens
            yield from generate_texts(run, inputs, device=device, batch_size=batch_size, max_new_tokens=most)
        else:
            yield from classify_texts(run, inputs, device=device, batch_size=batch_size)
    except torch.cuda.OutOfMemoryError:
        cause = f"{device} ran out of memory at batch size {batch_size}."
        raise KilnError(cause, "use a smaller --batch-size, or --device cpu.") from None
