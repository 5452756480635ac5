"""Types, tensors and attributes to and from their protobuf messages."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, TypeProto

from .dims import Dim, Symbolic, unknown
from .dtypes import DOUBLE, FLOAT, INT64, STRING, DType
from .errors import InputError
from .graph import Graph, Op, Verbatim
from .payloads import InMemory, Raw, Sparse
from .tensor import Tensor
from .types import ContainerType, OpaqueType, TensorType, Type, require_possible

_DTYPES = {int(each): each for each in DType}
_LIST_FIELDS = {FLOAT: "float_data", INT64: "int64_data", DOUBLE: "double_data"}


def read_dtype(number: int) -> DType:
    if number not in _DTYPES:
        raise InputError(f"element type {number} is not one that ONNX defines")
    return _DTYPES[number]


def read_type(proto: TypeProto, named: Callable[[str], Dim]) -> Type | None:
    """`named` gives the dimension that a name stands for."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        if not tensor.elem_type:
            return None
        shape = None
        if tensor.HasField("shape"):
            shape = tuple(_read_dim(dim, named) for dim in tensor.shape.dim)
            require_possible(shape)
        dense = TensorType(read_dtype(tensor.elem_type), shape)
        return dense if kind == "tensor_type" else ContainerType("sparse", dense)
    if kind in ("sequence_type", "optional_type"):
        element = read_type(getattr(proto, kind).elem_type, named)
        return ContainerType(kind.removesuffix("_type"), element)
    if kind == "map_type":
        key = read_dtype(proto.map_type.key_type)
        return ContainerType("map", read_type(proto.map_type.value_type, named), key)
    return OpaqueType(proto.opaque_type.domain, proto.opaque_type.name) if kind else None


def _read_dim(dim: Any, named: Callable[[str], Dim]) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return named(dim.dim_param) if dim.dim_param else unknown()


def public_name(dim: Symbolic) -> str | None:
    return None if dim.anonymous else str(dim)


def write_type(type_: Type | None, name: Callable[[Symbolic], str | None] = public_name) -> TypeProto:
    if isinstance(type_, TensorType):
        shape = type_.shape
        dims = None if shape is None else [dim if isinstance(dim, int) else name(dim) for dim in shape]
        return onnx.helper.make_tensor_type_proto(type_.dtype, dims)
    proto = TypeProto()
    if isinstance(type_, OpaqueType):
        proto.opaque_type.domain, proto.opaque_type.name = type_.domain, type_.name
    elif type_ is not None:
        element = write_type(type_.element, name)
        if type_.kind == "sparse":
            proto.sparse_tensor_type.ParseFromString(element.tensor_type.SerializeToString())
        elif type_.key is not None:
            return onnx.helper.make_map_type_proto(type_.key, element)
        else:
            getattr(proto, f"{type_.kind}_type").elem_type.CopyFrom(element)
    return proto


def tensor_header(proto: TensorProto) -> tuple[DType, tuple[int, ...], int]:
    """Element type, shape and element count."""
    shape = tuple(proto.dims[:])
    if shape and min(shape) < 0:
        raise InputError(f"tensor {proto.name!r} has a negative dimension: {list(shape)}")
    require_possible(shape)
    return read_dtype(proto.data_type), shape, math.prod(shape)


def check_length(proto: TensorProto, dtype: DType, count: int, length: int) -> None:
    needed = (count * dtype.bits + 7) // 8
    if length != needed or dtype is STRING:
        raise InputError(
            f"tensor {proto.name!r} holds {length} bytes, but {dtype}{list(proto.dims)} needs {needed}"
        )


def read_tensor(proto: TensorProto) -> Tensor:
    """A tensor whose data is in the message itself."""
    dtype, shape, count = tensor_header(proto)
    if data := proto.raw_data:
        check_length(proto, dtype, count, len(data))
        return Tensor(dtype, shape, Raw(dtype, count, data))
    try:
        if dtype in _LIST_FIELDS:
            elements = np.array(getattr(proto, _LIST_FIELDS[dtype])[:], dtype.numpy)
        elif dtype is STRING:
            elements = np.array([_text(item) for item in proto.string_data], object)
        else:
            # An old onnx gives stand-ins for the narrow types, hence the view.
            elements = onnx.numpy_helper.to_array(proto).reshape(-1).view(dtype.numpy)
        elements = elements.reshape(count)
    except ValueError as error:
        message = f"the data of tensor {proto.name!r} does not fit {dtype}{list(shape)}: {error}"
        raise InputError(message) from None
    elements.flags.writeable = False
    return Tensor(dtype, shape, InMemory(elements))


def write_tensor(tensor: Tensor, into: TensorProto, with_data: bool = True) -> None:
    into.data_type = tensor.dtype
    into.dims.extend(tensor.shape)
    if tensor.dtype is STRING:
        into.string_data.extend(_bytes(item) for item in tensor.payload.flat())
    elif with_data:
        into.raw_data = tensor.to_bytes()


def read_sparse(proto: onnx.SparseTensorProto) -> Tensor:
    dtype = read_dtype(proto.values.data_type)
    return Tensor(dtype, tuple(proto.dims), Sparse(proto.SerializeToString()))


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def read_attribute(proto: AttributeProto, tensor: Callable[[TensorProto], Tensor]) -> Any:
    """The value of an attribute that holds no graph."""
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS if proto.ints:
            return tuple(proto.ints)
        case AttributeProto.FLOAT:
            return proto.f
        case AttributeProto.FLOATS if proto.floats:
            return tuple(proto.floats)
        case AttributeProto.STRING:
            return _text(proto.s)
        case AttributeProto.STRINGS if proto.strings:
            return tuple(map(_text, proto.strings))
        case AttributeProto.TENSOR:
            return tensor(proto.t)
        case AttributeProto.TENSORS if proto.tensors:
            return tuple(map(tensor, proto.tensors))
    return Verbatim(proto.SerializeToString())


def write_attribute(
    name: str,
    item: Any,
    into: AttributeProto,
    graph: Callable[[Graph, onnx.GraphProto], None] | None = None,
) -> None:
    """Fill `into`. `graph` writes nested graphs; without it they are left empty."""
    if isinstance(item, Verbatim):
        into.MergeFromString(item.proto)
    else:
        many = isinstance(item, tuple)
        items = item if many else (item,)
        if isinstance(items[0], Tensor):
            into.type = AttributeProto.TENSORS if many else AttributeProto.TENSOR
            for each in items:
                write_tensor(each, into.tensors.add() if many else into.t)
        elif isinstance(items[0], Graph):
            into.type = AttributeProto.GRAPHS if many else AttributeProto.GRAPH
            if graph:
                for each in items:
                    graph(each, into.graphs.add() if many else into.g)
        else:
            items = [_bytes(each) if isinstance(each, str) else each for each in items]
            into.CopyFrom(onnx.helper.make_attribute(name, items if many else items[0]))
    into.name = name


def as_node(op: Op) -> onnx.NodeProto:
    """The op alone, with operands and results named by position."""
    node = onnx.NodeProto(op_type=op.kind.type, domain=op.kind.domain)
    node.input.extend(f"in{slot}" if value else "" for slot, value in enumerate(op.inputs))
    typed = any(op.outputs)  # an op that is being typed has no results yet
    node.output.extend(f"out{i}" if v or not typed else "" for i, v in enumerate(op.outputs))
    for name, item in op.attrs.items():
        write_attribute(name, item, node.attribute.add())
    return node
