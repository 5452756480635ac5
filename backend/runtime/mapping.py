"""A model whose weights are inputs, so that the runtime reads them where they lie. It would copy initializers twice."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxlower.frontend import open_model, wire
from onnxlower.ir import FLOAT, InputError, Module, Tensor, protos

from ..export.exporter import Exporter

# What is smaller is as quickly copied, and may have to be a constant.
LEAST_MAPPED_BYTES = 1 << 16
# A model that still holds more than this is better opened by its path.
_MAX_COPIED_BYTES = 1 << 24
_POINTERS = [
    onnx.StringStringEntryProto(key=key).SerializeToString() for key in ("location", wire.REGION_KEY)
]

_Stored = list[tuple[onnx.TensorProto, Tensor]]


@dataclass(frozen=True)
class Mapped:
    model: bytes
    weights: dict[str, Tensor]


def mapped(source: Path | Module) -> Mapped | None:
    """None if that cannot be had."""
    try:
        model, initializers, attributes = _read(source) if isinstance(source, Path) else _exported(source)
    except InputError:
        return None
    graph = model.graph
    free = _feedable(graph)
    weights = {
        header.name: tensor
        for header, tensor in initializers
        if tensor.dtype is FLOAT and tensor.nbytes >= LEAST_MAPPED_BYTES and header.name in free
    }
    copied = [(header, tensor) for header, tensor in initializers if header.name not in weights]
    if sum(tensor.nbytes for _, tensor in copied + attributes) > _MAX_COPIED_BYTES:
        return None
    for header, tensor in attributes:
        embed(header, tensor)
    for header, tensor in copied:
        embed(graph.initializer.add(name=header.name), tensor)
    graph.input.extend(onnx.helper.make_tensor_value_info(n, FLOAT, t.shape) for n, t in weights.items())
    serialised = model.SerializeToString()
    return None if any(each in serialised for each in _POINTERS) else Mapped(serialised, weights)


def _exported(module: Module) -> tuple[onnx.ModelProto, _Stored, _Stored]:
    exporter = Exporter(module, None, defer=True)
    return exporter.model(), exporter.deferred, []


def _read(path: Path) -> tuple[onnx.ModelProto, _Stored, _Stored]:
    """The model, the large initializers that were taken out of it, and its nodes' large tensors."""
    model, weights = open_model(path, mapped=True)
    graph = model.graph
    initializers = [(each, weights(each)) for each in graph.initializer if each.external_data]
    small = [each for each in graph.initializer if not each.external_data]
    graph.ClearField("initializer")
    graph.initializer.extend(small)
    tensors = [each.t for node in graph.node if node.op_type == "Constant" for each in node.attribute]
    return model, initializers, [(each, weights(each)) for each in tensors if each.external_data]


def embed(header: onnx.TensorProto, tensor: Tensor) -> None:
    for field in ("external_data", "data_location", "dims"):
        header.ClearField(field)
    protos.write_tensor(tensor, header, with_data=True)


def _feedable(graph: onnx.GraphProto) -> set[str]:
    """The runtime's own operators pack their constants, and compute otherwise without."""
    packed = {name for node in graph.node if node.domain for name in node.input}
    return {name for node in graph.node for name in node.input} - packed - {each.name for each in graph.input}
