"""Types the results of one op from its operands, by its definition."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import onnx

from .attribute_values import check_attributes
from .definition import Trait
from .dims import Dim, Symbolic, Unknowns, unknown
from .dtypes import DType
from .errors import Declined, IllTyped, InputError
from .graph import Attributes, Content, Op, Value
from .protos import as_node, read_type, write_tensor, write_type
from .schemas import NEWEST_OPSET, Dialect, OpKind, type_string
from .shapes.contents import content_of
from .types import ContainerType, OpaqueType, TensorType, Type, contradict, require_possible, without_shape


class Inferred(NamedTuple):
    type: Type | None
    content: Content | None = None


class Typing(NamedTuple):
    results: tuple[Inferred, ...]
    # Why the op cannot run. A file may hold such an op in a branch that is never taken.
    fault: str = ""


_UNKNOWN = Inferred(None)
_MEMO: dict[Hashable, Typing] = {}
_MEMO_LIMIT = 1 << 15
# A larger constant is data. No rule of inference reads it.
_READ_ELEMENTS = 1 << 12


def infer(
    kind: OpKind, inputs: tuple[Value | None, ...], attrs: Attributes, count: int, dialect: Dialect
) -> Typing:
    """The types of `count` results. Raises InputError if the op breaks its schema."""
    key: list[Any] = [kind, attrs.key, count]
    for value in inputs:
        key += (value.type, value.content) if value is not None else (None,)
    for slot in range(len(inputs)) if kind.function else kind.shaping_slots:
        if slot < len(inputs) and (value := inputs[slot]) and value.content is None:
            key.append(value.tensor.to_bytes() if value.tensor and _is_read(value) else None)
    frozen = tuple(key)
    found = _MEMO.get(frozen)
    if found is None:
        made = Unknowns.made
        results, fault = _infer(Op(kind, inputs, (None,) * count, attrs), dialect)
        found = Typing((*results[:count], *[_UNKNOWN] * (count - len(results))), fault)
        # A new unknown belongs to this op alone, and a user's type rule may read anything.
        if (
            made == Unknowns.made
            and not attrs.graphs
            and (kind.standard or kind.function or kind.definition.signature)
        ):
            if len(_MEMO) >= _MEMO_LIMIT:
                _MEMO.clear()
            _MEMO[frozen] = found
    return found


def _is_read(value: Value) -> bool:
    return value.tensor is not None and value.tensor.size <= _READ_ELEMENTS


def _infer(op: Op, dialect: Dialect) -> Typing:
    if op.kind.function is not None:
        try:
            _, results = op.kind.function.expanded(op, dialect)
        except Declined:
            return Typing(())
        if len(results) < len(op.outputs):
            raise InputError(f"it has {len(op.outputs)} results, but its function has {len(results)}")
        return Typing(tuple(Inferred(value.type, value.content) if value else _UNKNOWN for value in results))
    dtypes = _result_dtypes(op, _bound_types(op))
    rule, fault = op.definition.infer, ""
    try:
        found = rule(op) if rule else _ask_onnx(op, dialect) if op.kind.standard else []
    except Declined as declined:
        found, fault = [], declined.reason if isinstance(declined, IllTyped) else ""
    except (IndexError, ValueError, ZeroDivisionError, TypeError) as error:
        if not op.kind.standard and not op.definition.signature:
            raise InputError(f"the type rule of {op.code} failed: {error}") from error
        found, fault = [], "its ranks and attributes do not fit each other"
    each_result = found if isinstance(found, list) else [found] * len(dtypes)
    each_result = [*each_result, *[None] * len(dtypes)]
    types = [_completed(op, *pair) for pair in zip(each_result, dtypes, strict=False)]
    if len(types) == 1 and isinstance(types[0], TensorType):
        return Typing((Inferred(types[0], content_of(op, types[0])),), fault)
    return Typing(tuple(map(Inferred, types)), fault)


def _completed(op: Op, found: Any, dtype: DType | None) -> Type | None:
    """A type from what a definition gave: a type, a shape or nothing."""
    require_possible(
        (found.shape if isinstance(found, TensorType) else found if isinstance(found, tuple) else None) or ()
    )
    if isinstance(found, TensorType):
        return TensorType(found.dtype, None if found.shape is None else tuple(found.shape))
    if isinstance(found, ContainerType | OpaqueType):
        return found
    if found is not None and not op.kind.standard and not op.definition.signature:
        raise InputError(f"the type rule of {op.code} gave {found!r}, not a TensorType or a list of them")
    return None if dtype is None else TensorType(dtype, found)


def _bound_types(op: Op) -> dict[str, Type]:
    """Hold an op to its schema, and return the type that each type variable stands for."""
    kind = op.kind
    if kind.standard or op.definition.signature:
        check_attributes(op)
    if not kind.standard:  # a runtime's later release may take more than is declared here
        pairs = zip(kind.operands if op.definition.signature else (), op.inputs, strict=False)
        return {formal.variable: value.type for formal, value in pairs if value and value.type}
    if len(op.inputs) not in kind.operand_counts:
        raise InputError(f"it has {len(op.inputs)} operands, which its schema does not allow")
    if len(op.outputs) not in kind.result_counts:
        raise InputError(f"it has {len(op.outputs)} results, which its schema does not allow")
    if op.attrs.graphs:
        _check_bodies(op)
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


def _check_bodies(op: Op) -> None:
    """A Loop's body has its condition as one more result. A Scan's first operand was once its lengths."""
    count = len(op.inputs)
    given = {"If": 0, "Loop": max(2, count), "Scan": count - (op.kind.version < 9), "SequenceMap": count}.get(
        op.code
    )
    if given is not None:
        for graph in op.attrs.graphs:
            if len(graph.inputs) != given or len(graph.outputs) - (op.code == "Loop") != len(op.outputs):
                raise InputError(
                    f"its graph {graph.name!r} has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, which do not fit it"
                )


def _result_dtypes(op: Op, bound: dict[str, Type]) -> list[DType | None]:
    dtypes = {variable: each.dtype for variable, each in bound.items() if isinstance(each, TensorType)}
    try:
        if op.definition.dtype and (named := op.definition.dtype(op)):
            dtypes[op.kind.result(0).variable] = named
    except Declined:
        pass  # it follows an operand whose type is unknown
    formals = map(op.kind.result, range(len(op.outputs)))
    return [dtypes.get(formal.variable) or formal.only_dtype for formal in formals]


def _ask_onnx(op: Op, dialect: Dialect) -> list[Type | None]:
    node, schema = as_node(op), op.kind.schema
    assert schema is not None
    if op.attrs.graphs or any(value.type is None for value in op.operands):
        return []
    names: dict[Symbolic, str] = {}
    types, data = _operands_for_onnx(op, node, names)
    opsets = [onnx.helper.make_opsetid(d, v) for d, v in ({"": NEWEST_OPSET} | dialect.opsets).items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        found = {}  # runtimes are more lenient than onnx's inference, so this is no refusal
    dims_by_name: dict[str, Dim] = {name: dim for dim, name in names.items()}
    results = (
        read_type(found[name], lambda n: dims_by_name.get(n) or unknown()) if name in found else None
        for name in node.output
    )
    # In a sequence, one unknown would stand for the sizes of all the elements.
    return [without_shape(t) if isinstance(t, ContainerType) and t.kind == "sequence" else t for t in results]


def _operands_for_onnx(
    op: Op, node: onnx.NodeProto, names: dict[Symbolic, str]
) -> tuple[dict[str, onnx.TypeProto], dict[str, onnx.TensorProto]]:
    """Their types, and the contents that may decide a shape. It adds a name for each open size to `names`."""
    types, data = {}, {}
    for slot, (name, value) in enumerate(zip(node.input, op.inputs, strict=True)):
        if value is None:
            continue
        if isinstance(value.type, ContainerType):  # each element may have sizes of its own
            types[name] = write_type(value.type, lambda _: None)
        else:
            types[name] = write_type(value.type, lambda dim: names.setdefault(dim, f"d{len(names)}"))
        if value.content is not None and all(isinstance(item, int) for item in value.content):
            dims = [dim for dim in value.shape if isinstance(dim, int)]
            data[name] = onnx.helper.make_tensor(name, value.dtype, dims, value.content)  # type: ignore[arg-type]
        elif value.tensor and slot in op.kind.shaping_slots and _is_read(value):
            write_tensor(value.tensor, data.setdefault(name, onnx.TensorProto()))
    return types, data


def is_disputed(op: Op, dialect: Dialect) -> bool:
    """Whether onnx's inference, and so its checker, contradicts the shape that the op runs with."""
    if not op.has(Trait.MISINFERRED):
        return False
    pairs = zip(op.outputs, _ask_onnx(op, dialect), strict=False)
    return any(value and contradict(value.type, theirs) for value, theirs in pairs)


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
    return Value(old.name, type_, None, content, old.notes, old.derived)


def _better(old: Dim, new: Dim, seen: set[Dim | None]) -> Dim:
    if isinstance(new, int) or isinstance(old, int):
        return new if isinstance(new, int) else old
    return new if not new.anonymous or (old.anonymous and new in seen) else old
