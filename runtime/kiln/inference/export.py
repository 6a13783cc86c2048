"""Exports a model to ONNX, and compares the file's outputs with PyTorch's."""

import base64
import errno
import inspect
import json
import logging
import os
import random
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kiln.console import discarding
from kiln.data.batch import as_source, collate
from kiln.data.loader import read_sample
from kiln.data.sampler import Sample, SampleIndex, Source
from kiln.errors import InputError, KilnError
from kiln.inference.loading import (
    load_image_model,
    load_own_model,
    load_text_model,
    normalized,
    quantization_of,
    task_of,
)
from kiln.inference.trained_run import OWN, TrainedRun
from kiln.tasks.models.layers import first_line
from kiln.tasks.models.text_model import takes_token_types
from kiln.tasks.task import overrides

Inputs = dict[str, Tensor]

_PREPROCESSING = ("image_size", "centre_crop", "interpolation", "mean", "std", "bit_depth")

_LONGEST_TRIAL = 48
_INPUTS = ("input_ids", "attention_mask")

_BATCH_SIZES = (2, 3, 1)
"""For the example input, then for each verification trial."""

_OPSET = 18
"""The lowest opset that the torch.export exporter writes natively. torch 2.4 supports it too."""

_OPERATORS = (
    r"No ONNX function found for .*?op='([\w.]+)'",
    r"Error when translating node .*?target=torch\.ops\.(\w+\.\w+)",
    r"Exporting the operator '?([\w:]+)",
    r"ONNX export failed on an operator with unrecognized namespace '?([\w:]+)",
    r"Unsupported: ONNX export of (?:operator )?([\w:]+)",
    r"Could not find an implementation for (\w+)",
)

_LARGEST_FILE = 2_000_000_000
"""Protocol buffers are limited to 2 GiB."""

TOLERANCE = 1e-3
_FIX = "remove randomness and value- or shape-dependent control flow from the model, or serve it with torch."


@dataclass(frozen=True, kw_only=True)
class ExportTarget:
    model: nn.Module
    call: Callable[[nn.Module, Inputs], Any]
    """Returns a tensor, or tensors in a tuple or under their names."""
    example: Inputs
    trials: list[Inputs]
    """Inputs for verification. They differ in size from the example on every dynamic axis."""
    axes: dict[str, dict[int, str]]
    """The names of each input's dynamic axes."""
    metadata: dict[str, str]

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        returned = self.call(self.model, inputs)
        parts = returned.items() if isinstance(returned, Mapping) else [("output", returned)]
        named: dict[str, Tensor] = {}
        for key, part in parts:
            name = f"{key}_output" if key in inputs else str(key)
            tensors = [leaf for leaf in tree_leaves(part) if isinstance(leaf, Tensor)]
            named |= {name if len(tensors) == 1 else f"{name}_{at}": tensor for at, tensor in enumerate(tensors)}
        return named

    @torch.no_grad()
    def expected(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.outputs(inputs)


class Positional(nn.Module):
    """Wraps the target in a module with positional inputs, as both exporters require."""

    def __init__(self, target: ExportTarget) -> None:
        super().__init__()
        self.model = target.model
        self._target = target

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._target.outputs(dict(zip(self._target.example, tensors, strict=True))).values())


def image_target(run: TrainedRun) -> ExportTarget:
    described = run.description
    preprocessing = {key: described[key] for key in _PREPROCESSING if key in described}
    return ExportTarget(
        model=load_image_model(run),
        call=lambda model, inputs: {"logits": model(inputs["pixels"])},
        example=_random_images(run, 2),
        trials=[_random_images(run, 3), _random_images(run, 1)],
        axes={"pixels": {0: "batch"}},
        metadata={
            "labels": json.dumps(described["classes"]),
            "preprocessing": json.dumps(preprocessing | {"channels": "RGB", "layout": "NCHW", "divide_by": 255}),
        },
    )


def _random_images(run: TrainedRun, count: int) -> Inputs:
    size, generator = run.description["image_size"], torch.Generator().manual_seed(count)
    return {"pixels": normalized(torch.randint(256, (count, size, size, 3), generator=generator), run).contiguous()}


def text_target(run: TrainedRun) -> ExportTarget:
    if quantization_of(run):
        fix = "run its train command again without --no-merge, and with --fresh."
        raise InputError(f"{run.name} is an adapter on 4-bit weights, which ONNX cannot hold.", fix)
    model, tokenizer = load_text_model(run)
    model.config.use_cache = False
    _make_masks_traceable()
    max_length = run.description["max_length"]
    longest = min(max_length, _LONGEST_TRIAL)
    preprocessing = {
        "max_length": max_length,
        "padding_side": tokenizer.padding_side,
        "pad_token_id": tokenizer.pad_token_id,
    }
    labels = {"labels": json.dumps(run.description["classes"])} if "classes" in run.description else {}
    types = run.takes_pairs and takes_token_types(model.config, tokenizer)
    example, *trials = (
        _padded_texts(tokenizer, count, length, token_types=types)
        for count, length in ((2, longest * 3 // 4), (3, longest), (1, longest // 2))
    )
    return ExportTarget(
        model=model,
        call=lambda model, inputs: {"logits": model(**inputs).logits},
        example=example,
        trials=trials,
        axes={name: {0: "batch", 1: "sequence"} for name in example},
        metadata=labels | {"preprocessing": json.dumps(preprocessing)} | _stored(tokenizer, max_length),
    )


def _make_masks_traceable() -> None:
    """Transformers 4 builds a decoder's mask with vmap, which cannot be traced, but ships an alternative."""
    import transformers

    if transformers.__version__.startswith("4."):
        with suppress(ImportError, AttributeError):
            masks = import_module("transformers.integrations.executorch").sdpa_mask_without_vmap
            transformers.AttentionMaskInterface.register("sdpa", masks)
            # On torch 2.4 the alternative uses |= on booleans, which the exporter does not support.
            torch.onnx.register_custom_op_symbolic("aten::__ior_", lambda graph, *both: graph.op("Or", *both), 18)


def _padded_texts(tokenizer: Any, count: int, length: int, *, token_types: bool) -> Inputs:
    """Every text but the first is padded: with no padding at all, a model may skip its attention mask."""
    rng = random.Random(count)
    words = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    shortest = tokenizer.num_special_tokens_to_add() + 1
    rows = []
    for row in range(count):
        text = tokenizer.decode(rng.choices(words, k=2 * length + 2))
        rows.append(tokenizer(text, truncation=True, max_length=max(shortest, length // (row + 1)))["input_ids"])
    padded = tokenizer.pad({"input_ids": rows}, return_attention_mask=True, return_tensors="pt")
    in_second_half = padded["attention_mask"] * (torch.arange(padded["input_ids"].shape[1]) >= length // 2)
    return {name: padded[name] for name in _INPUTS} | ({"token_type_ids": in_second_half} if token_types else {})


def _stored(tokenizer: Any, max_length: int) -> dict[str, str]:
    if tokenizer.is_fast:
        whole = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
        whole.enable_truncation(max_length, direction=tokenizer.truncation_side)
        whole.enable_padding(
            direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
        )
        return {"tokenizer": whole.to_str()}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(folder).glob("*.*")}
    return {"tokenizer_files": json.dumps(files)}


def custom_target(run: TrainedRun) -> ExportTarget:
    task = task_of(run)
    if overrides(task, "collate"):
        raise InputError(
            f"the task of {run.folder} has its own collate, which export does not support.",
            "load its weights, and call torch.onnx.export.",
        )
    samples = cycle(_first_samples(cast(Source, as_source(task.train_set))))
    batches = [list(islice(samples, size)) for size in _BATCH_SIZES]
    example, *trials = (collate(batch).tensors for batch in batches)
    shapes = {name: {sample.fields[name].shape for batch in batches for sample in batch} for name in example}

    def call(model: nn.Module, inputs: Inputs) -> object:
        # Copies, since prepare may work in place.
        return task.forward(model, task.prepare({name: tensor.clone() for name, tensor in inputs.items()}))

    classes = run.description.get("classes")
    return ExportTarget(
        model=load_own_model(task, run),
        call=call,
        example=example,
        trials=trials,
        axes={name: {0: "batch"} | ({1: f"{name}_length"} if len(shapes[name]) > 1 else {}) for name in example},
        metadata={"description": json.dumps(run.description)} | ({"labels": json.dumps(classes)} if classes else {}),
    )


def _first_samples(source: Source) -> list[Sample]:
    def readable() -> Iterator[Sample]:
        for index in range(len(source)):
            if not (sample := read_sample(source, SampleIndex(index, 0, 0, index))).unreadable:
                yield sample

    if samples := list(islice(readable(), sum(_BATCH_SIZES))):
        return samples
    raise InputError("the task's train_set has no readable sample to export with.", "mount its data, as for training.")


Exporter = Callable[[ExportTarget, Path], None]


def available() -> dict[str, Exporter]:
    """The exporters, in order of preference."""
    newer = {"torch.export": _by_export} if torch.__version__ >= "2.6" else {}
    return newer | {"TorchScript": _by_tracing}


def _by_export(target: ExportTarget, file: Path) -> None:
    shapes = tuple(dict.fromkeys(target.axes[name], torch.export.Dim.AUTO) for name in target.example)
    _export(target, file, dynamo=True, dynamic_shapes=(shapes,))


def _by_tracing(target: ExportTarget, file: Path) -> None:
    choice = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    _export(target, file, dynamic_axes=target.axes, **choice)


def _export(target: ExportTarget, file: Path, **options: Any) -> None:
    torch.onnx.export(
        Positional(target).eval(),
        tuple(target.example.values()),
        str(file),
        input_names=list(target.example),
        output_names=list(target.expected(target.example)),
        opset_version=_OPSET,
        **options,
    )


@contextmanager
def silence() -> Iterator[None]:
    """The exporters print, warn, log, and write whole graphs from C++."""
    with discarding(1, 2) as nowhere, ExitStack() as stack:
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def explain(errors: list[Exception]) -> Exception:
    """Takes each exporter's failure, in order."""
    causes = [cause for error in errors for cause in _chain(error)]
    for cause in causes:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return cause
    if isinstance(errors[0], KilnError):
        return errors[0]
    for cause in causes:
        for pattern in _OPERATORS:
            if operator := re.search(pattern, str(cause)):
                fix = "replace it with operators that ONNX supports, or try a container image with a newer torch."
                return KilnError(f"the operator {operator[1].replace('.', '::')} cannot be exported to ONNX.", fix)
    if branches_on_values(errors[0]):
        fix = "use torch.where or torch.cond in place of `if` and .item()."
        return KilnError("the model cannot be exported: it has data-dependent control flow or shapes.", fix)
    *_, root = _chain(errors[0])
    return KilnError(f"the model cannot be exported: {first_line(root)}", "try a container image with a newer torch.")


def branches_on_values(error: Exception) -> bool:
    return any("DataDependent" in type(cause).__name__ for cause in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def finish(raw: Path, target: ExportTarget, file: Path) -> None:
    """`raw` is alone in its folder, with any weights that were written beside it."""
    model = onnx.load(raw)
    _drop_unread_inputs(model.graph)
    _name_axes(model.graph, target)
    onnx.helper.set_model_props(model, target.metadata)
    is_large = sum(path.stat().st_size for path in raw.parent.iterdir()) > _LARGEST_FILE
    onnx.save(model, file, format="protobuf", save_as_external_data=is_large, location=f"{file.name}.data")


def is_own(file: Path) -> bool:
    try:
        return any(each.key == "task" for each in onnx.load(file, "protobuf", load_external_data=False).metadata_props)
    except (FileNotFoundError, DecodeError):
        return False


def _drop_unread_inputs(graph: onnx.GraphProto) -> None:
    """Drops unused inputs, such as the labels. Reading only the batch size from an input is not a use."""
    nodes = list(_nodes(graph))
    read = {name for node in nodes if not _takes_batch_size(node) for name in node.input}
    read |= {output.name for output in graph.output}
    kept = [value.name for value in graph.input if value.name in read]
    if not kept:
        return
    for value in [value for value in graph.input if value.name not in read]:
        for node in nodes:
            if value.name in node.input:
                node.input[0] = kept[0]
        graph.input.remove(value)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _takes_batch_size(node: onnx.NodeProto) -> bool:
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    return node.op_type == "Shape" and (bounds.get("start", 0), bounds.get("end")) == (0, 1)


def _name_axes(graph: onnx.GraphProto, target: ExportTarget) -> None:
    names = {
        value.type.tensor_type.shape.dim[axis].dim_param: name
        for value in graph.input
        for axis, name in target.axes[value.name].items()
    }
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param and dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    inputs: dict[str, list[int | str]]
    outputs: list[str]
    max_difference: float
    compared_at: list[list[int]]
    """The first input's shape in each trial."""


def compare(file: Path, target: ExportTarget) -> Comparison:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # by default it pins a thread to each of the host's cores
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    inputs = {value.name: value.shape for value in session.get_inputs()}
    differences: list[float] = []
    for trial in target.trials:
        expected = target.expected(trial)
        found = session.run(list(expected), {name: trial[name].numpy() for name in inputs})
        differences += map(_difference, found, (tensor.double().numpy() for tensor in expected.values()))
    if (largest := max(differences)) > TOLERANCE:
        raise KilnError(f"the exported model differs from torch by {largest:.2g}, which is over {TOLERANCE}.", _FIX)
    return Comparison(
        inputs=inputs,
        outputs=[value.name for value in session.get_outputs()],
        max_difference=largest,
        compared_at=[list(trial[next(iter(inputs))].shape) for trial in target.trials],
    )


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        raise KilnError(f"the exported model gives the shape {found.shape}, where torch gives {expected.shape}.", _FIX)
    # Masked scores may be infinite on both sides. A NaN agrees with nothing.
    gaps = np.where(found == expected, 0, np.abs(found - expected))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


@dataclass(frozen=True, kw_only=True)
class Exported:
    files: list[Path]
    exporter: str
    comparison: Comparison


def export_onnx(run: TrainedRun, file: Path) -> Exported:
    with _staging_folder(file) as name:
        staged = Path(name, file.name)
        target = _target_of(run)
        with silence():
            exporter, comparison = _stage(target, staged)
        # External weights move first, so the graph is never there without them.
        parts = [path for path in (staged.with_name(f"{file.name}.data"), staged) if path.exists()]
        files = [part.replace(file.with_name(part.name)) for part in parts]
    return Exported(files=files[::-1], exporter=exporter, comparison=comparison)


def _staging_folder(file: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        # A mistake such as --onnx RUN/model.safetensors must not overwrite the weights.
        if file.is_dir() or (file.exists() and file.suffix != ".onnx"):
            raise InputError(f"{file} exists, and is not an ONNX file.", "set --onnx to a name such as model.onnx.")
        if any(path.exists() and path.stat().st_size for path in (file, Path(f"{file}.data"))) and not is_own(file):
            raise InputError(
                f"{file} or its .data exists, and was not exported by torchkiln.", "set --onnx to another name."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".kiln-export-", dir=file.parent)
    except OSError as error:
        fix = f"set --onnx to a file in a folder that user {os.getuid()} can write to."
        raise InputError(f"cannot write {file}: {error.strerror}.", fix) from None


def _target_of(run: TrainedRun) -> ExportTarget:
    target = (custom_target if run.task == OWN else image_target if run.takes_images else text_target)(run)
    named = {key: str(run.description[key]) for key in ("task", "model") if key in run.description}
    return replace(target, metadata=named | target.metadata)


def _stage(target: ExportTarget, staged: Path) -> tuple[str, Comparison]:
    errors: list[Exception] = []
    for name, exporter in available().items():
        try:
            with tempfile.TemporaryDirectory(dir=staged.parent) as scratch:
                exporter(target, raw := Path(scratch, "raw.onnx"))
                finish(raw, target, staged)
            return name, compare(staged, target)
        except Exception as error:  # the exporters and ONNX Runtime raise many exception types
            errors.append(error)
            staged.with_name(f"{staged.name}.data").unlink(missing_ok=True)  # onnx would append to it
            if branches_on_values(error):
                break  # tracing would keep the one branch that it saw, and the trials might not notice
    raise explain(errors) from None
