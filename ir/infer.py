"""Types the results of one op from its operands."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import onnx

from . import control_flow
from .dims import Dim, Symbolic, Unknowns, plus, quotient, unknown
from .dtypes import FLOAT, DType
from .errors import Declined, InputError
from .graph import Attributes, Content, Op, Value
from .parameters import axis_of, integers
from .protos import read_dtype, read_type, write_attribute, write_tensor, write_type
from .schemas import NEWEST_OPSET, Dialect, OpKind, type_string
from .shape_rules import SHAPE_RULES
from .shape_values import content_of
from .types import ContainerType, TensorType, Type, without_shape


class Inferred(NamedTuple):
    type: Type | None
    content: Content | None = None


_UNKNOWN = Inferred(None)
_MEMO: dict[Hashable, tuple[Inferred, ...]] = {}
_MEMO_LIMIT = 1 << 15
# Ops whose result shapes depend on constants that `Value.content` does not follow.
_READS_FLOATS = frozenset({"Resize", "Upsample", "Range", "OneHot", "foreign.Upsample"})


def infer(
    kind: OpKind, inputs: tuple[Value | None, ...], attrs: Attributes, count: int, dialect: Dialect
) -> tuple[Inferred, ...]:
    """The types of `count` results. Raises InputError if the operands break the schema."""
    key: list[Any] = [kind, attrs.key, count]
    for value in inputs:
        key += (value.type, value.content) if value is not None else (None,)
    if kind.code in _READS_FLOATS or kind.function:
        key += [v.tensor.to_bytes() if v and v.tensor and v.tensor.size <= 16 else 0 for v in inputs]
    frozen = tuple(key)
    found = _MEMO.get(frozen)
    if found is None:
        made = Unknowns.made
        results = _infer(Op(kind, inputs, (None,) * count, attrs), dialect)
        found = (*results[:count], *[_UNKNOWN] * (count - len(results)))
        if made == Unknowns.made and not attrs.graphs:  # a new unknown belongs to this op alone
            if len(_MEMO) >= _MEMO_LIMIT:
                _MEMO.clear()
            _MEMO[frozen] = found
    return found


def _infer(op: Op, dialect: Dialect) -> Sequence[Inferred]:
    if op.kind.function is not None:
        return _through_body(op, dialect)
    if op.kind.schema is None:
        return ()
    bound = check_operands(op)
    if op.code == "Identity":
        return [Inferred(op.input.type, op.input.content)]
    if op.attrs.graphs:
        return [Inferred(each) for each in control_flow.result_types(op) or ()]
    dtypes = [_dtype(op, slot, bound) for slot in range(len(op.outputs))]
    if op.code in SHAPE_RULES and dtypes[0] is not None:
        try:
            result = TensorType(dtypes[0], tuple(SHAPE_RULES[op.code](op)))
        except Declined:
            return [Inferred(TensorType(dtypes[0], None))]
        return [Inferred(result, content_of(op, result))]
    if op.code == "Split" and dtypes[0] is not None:
        return _split(op, dtypes[0])
    types = _ask_onnx(op, dialect)
    if not any(types) and not op.kind.schema.has_type_and_shape_inference_function:
        return _through_body(op, dialect)
    types = [
        t or (TensorType(dtype, None) if dtype else None) for t, dtype in zip(types, dtypes, strict=True)
    ]
    if op.code == "Size" and isinstance(types[0], TensorType):
        return [Inferred(types[0], content_of(op, types[0]))]
    return [Inferred(_made_safe(op, each)) for each in types]


def _through_body(op: Op, dialect: Dialect) -> Sequence[Inferred]:
    from .reader import expand  # the reader types each op as it goes, so the two need each other

    try:
        _, results = expand(op, dialect)
    except Declined:
        return ()
    return [Inferred(value.type, value.content) if value else _UNKNOWN for value in results]


def check_operands(op: Op) -> dict[str, Type]:
    """Hold an op to its schema, and return the type that each type variable stands for."""
    kind, schema = op.kind, op.kind.schema
    assert schema is not None
    if not schema.min_input <= len(op.inputs) <= schema.max_input:
        raise InputError(f"it has {len(op.inputs)} operands, which its schema does not allow")
    if not schema.min_output <= len(op.outputs) <= schema.max_output:
        raise InputError(f"it has {len(op.outputs)} results, which its schema does not allow")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in op.attrs:
            raise InputError(f"its attribute {name!r} is missing")
    bound: dict[str, Type] = {}
    for slot, value in enumerate(op.inputs):
        formal = kind.operand(slot)
        if value is None and formal.required:
            raise InputError(f"its operand {formal.role} is missing")
        if value is None or value.type is None or not (spelt := type_string(value.type)):
            continue
        if spelt not in formal.allowed:
            raise InputError(f"its operand {formal.role} cannot be {value.type}")
        other = bound.setdefault(formal.variable, value.type) if formal.uniform else value.type
        if type_string(other) != spelt:
            raise InputError(f"its operands must have one type, but are {other} and {value.type}")
    return bound


def _dtype(op: Op, slot: int, bound: dict[str, Type]) -> DType | None:
    formal = op.kind.result(slot)
    if op.code == "Cast":
        return read_dtype(op.attr("to"))
    if op.code == "ConstantOfShape":
        return op.attrs["value"].dtype if "value" in op.attrs else FLOAT
    if op.attr("output_dtype"):
        return read_dtype(op.attr("output_dtype"))
    if op.code == "DequantizeLinear":
        scale = op.operands[1].type
        return scale.dtype if isinstance(scale, TensorType) else None
    if isinstance(found := bound.get(formal.variable), TensorType):
        return found.dtype
    if len(formal.allowed) == 1 and (only := next(iter(formal.allowed))).startswith("tensor("):
        return DType.parse(only)
    return None


def _split(op: Op, dtype: DType) -> list[Inferred]:
    count = len(op.outputs)
    try:
        shape, axis = op.input.shape, axis_of(op)
    except Declined:
        return [Inferred(TensorType(dtype, None))] * count
    whole = shape[axis]
    sizes: Sequence[Dim | None]
    if (given := op.optional(1)) is not None and given.known_shape != (0,):
        sizes = given.content or [None] * count
    elif "split" in op.attrs:
        sizes = integers(op, "split")
    elif isinstance(whole, int):
        part = -(-whole // count)
        sizes = [min(part, whole - i * part) for i in range(count)]
        uneven = whole % count and "num_outputs" not in op.attrs
        sizes = [None] * count if uneven or (count - 1) * part >= whole > 0 else sizes  # it cannot run
    else:
        sizes = [quotient(whole, count)] * count
    known = [size for size in sizes if size is not None]
    total = reduce(plus, known) if known else 0
    if len(known) == count and isinstance(total, int) and isinstance(whole, int) and total != whole:
        sizes = [None] * count
    dims = [unknown() if size is None else size for size in sizes]
    return [Inferred(TensorType(dtype, (*shape[:axis], d, *shape[axis + 1 :]))) for d in dims]


def as_node(op: Op) -> onnx.NodeProto:
    """The op alone, with operands and results named by position."""
    node = onnx.NodeProto(op_type=op.kind.type, domain=op.kind.domain)
    node.input.extend(f"in{slot}" if value else "" for slot, value in enumerate(op.inputs))
    typed = any(op.outputs)  # an op that is being typed has no results yet
    node.output.extend(f"out{i}" if v or not typed else "" for i, v in enumerate(op.outputs))
    for name, item in op.attrs.items():
        write_attribute(name, item, node.attribute.add())
    return node


def _ask_onnx(op: Op, dialect: Dialect) -> list[Type | None]:
    node, schema = as_node(op), op.kind.schema
    assert schema is not None
    names: dict[Symbolic, str] = {}
    types, data = {}, {}
    for name, value in zip(node.input, op.inputs, strict=True):
        if value is None:
            continue
        if value.type is None:
            return [None] * len(op.outputs)
        if isinstance(value.type, ContainerType):  # each element may have sizes of its own
            types[name] = write_type(value.type, lambda _: None)
        else:
            types[name] = write_type(value.type, lambda dim: names.setdefault(dim, f"d{len(names)}"))
        if value.content is not None and all(isinstance(item, int) for item in value.content):
            dims = [dim for dim in value.shape if isinstance(dim, int)]
            data[name] = onnx.helper.make_tensor(name, value.dtype, dims, value.content)  # type: ignore[arg-type]
        elif value.tensor and op.code in _READS_FLOATS and value.tensor.size <= 16:
            write_tensor(value.tensor, data.setdefault(name, onnx.TensorProto()))
    opsets = [onnx.helper.make_opsetid(d, v) for d, v in ({"": NEWEST_OPSET} | dialect.opsets).items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        found = {}  # runtimes are more lenient than onnx's inference, so this is no refusal
    dims_by_name: dict[str, Dim] = {name: dim for dim, name in names.items()}
    return [
        read_type(found[name], lambda n: dims_by_name.get(n) or unknown()) if name in found else None
        for name in node.output
    ]


def _made_safe(op: Op, type_: Type | None) -> Type | None:
    """Forget what onnx infers but runtimes do not keep to."""
    if isinstance(type_, ContainerType) and type_.kind == "sequence":
        return without_shape(type_)  # one unknown would stand for the sizes of all the elements
    source = op.inputs[0].known_shape if op.inputs and op.inputs[0] else None
    if not (isinstance(type_, TensorType) and type_.shape and source and op.attr("ceil_mode")):
        return type_
    # Before opset 22 onnx counts a last window that starts in the padding; onnxruntime does not.
    spatial = len(source) - 2
    strides, pads = op.attr("strides") or (1,) * spatial, op.attr("pads") or (0,) * spatial
    dims = list(type_.shape)
    for axis, (size, count) in enumerate(zip(source[2:], dims[2:], strict=True)):
        if isinstance(size, int) and isinstance(count, int):
            if (count - 1) * strides[axis] >= size + pads[axis]:
                dims[axis + 2] = unknown()
    return TensorType(type_.dtype, tuple(dims))


def refined(old: Value, new: tuple[Type | None, Content | None], operands: Sequence[Value]) -> Value:
    """`old`, or a value like it with what a second inference has added."""
    (type_, content), before = new, old.type
    if type_ == before and content in (None, old.content):
        return old
    if isinstance(type_, TensorType) and isinstance(before, TensorType):
        if type_.shape is None:
            type_ = before
        elif before.shape is not None and len(before.shape) == len(type_.shape):
            seen = {d for v in operands for d in (*(v.known_shape or ()), *(v.content or ()))}
            pairs = zip(before.shape, type_.shape, strict=True)
            type_ = TensorType(type_.dtype, tuple(_better(a, b, seen) for a, b in pairs))
    elif before is not None:
        type_ = before
    content = old.content if content is None else content
    if type_ == before and content == old.content:
        return old
    return Value(old.name, type_, None, content, old.notes)


def _better(old: Dim, new: Dim, seen: set[Dim | None]) -> Dim:
    if isinstance(new, int) or isinstance(old, int):
        return new if isinstance(new, int) else old
    return new if not new.anonymous or (old.anonymous and new in seen) else old
