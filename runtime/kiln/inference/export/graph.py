"""Post-processes an exported graph: its inputs, the names of its axes, and its metadata."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kiln.inference.export.target import ExportTarget

_LARGEST_FILE = 2_000_000_000
"""Protocol buffers are limited to 2 GiB."""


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
