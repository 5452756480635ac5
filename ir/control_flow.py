"""Types across the boundary of If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Sequence

from .dims import Dim, Symbolic, unknown
from .dtypes import BOOL, INT64, DType
from .graph import Graph, Op, Value
from .types import ContainerType, TensorType, Type, either, map_dims, without_shape

Types = list[Type | None]


def body_input_types(op: Op, declared: Sequence[Type | None]) -> Types:
    """The types of a body's inputs in its first iteration. `op` need not have its body yet."""
    given = [value.type if value else None for value in op.inputs]
    if op.code == "Loop":
        counter, condition = [*declared, None, None][:2]
        types = [_scalar(counter, INT64), _scalar(condition, BOOL), *given[2:]]
    elif op.code == "Scan" and op.kind.version >= 9:
        scanned = op.attr("num_scan_inputs", 0)
        axes = op.attr("scan_input_axes") or (0,) * scanned
        types = given[: len(given) - scanned]
        types += map(_without_axis, given[len(types) :], axes)
    elif op.code == "SequenceMap":
        types = [without_shape(t.element) if isinstance(t, ContainerType) else t for t in given]
    else:
        return list(declared)
    if len(types) != len(declared):
        return list(declared)
    return [found or hint for found, hint in zip(types, declared, strict=True)]


def _scalar(declared: Type | None, dtype: DType) -> Type:
    one_long = isinstance(declared, TensorType) and declared.shape and len(declared.shape) == 1
    return TensorType(dtype, (1,) if one_long else ())


def _without_axis(type_: Type | None, axis: int) -> Type | None:
    if not isinstance(type_, TensorType) or not type_.shape:
        return without_shape(type_)
    axis %= len(type_.shape)
    return TensorType(type_.dtype, type_.shape[:axis] + type_.shape[axis + 1 :])


def widened_inputs(op: Op, body: Graph) -> Types | None:
    """Input types that also cover what a Loop's body feeds back, or None if they already do."""
    if op.code != "Loop":
        return None
    types = [value.type for value in body.inputs]
    changed = False
    for slot, result in zip(range(2, len(types)), body.outputs[1:], strict=False):
        if not _covers(body.inputs[slot], result, op.optional(slot)):
            types[slot], changed = either(types[slot], result.type), True
    return types if changed else None


def _covers(carried: Value, result: Value, initial: Value | None) -> bool:
    if carried.type in (result.type, without_shape(carried.type)):
        return True
    now, after, first = carried.known_shape, result.known_shape, initial.known_shape if initial else None
    if now is None or after is None or first is None or not len(now) == len(after) == len(first):
        return False
    # A dimension that no longer equals the initial one has been widened already.
    return all(a == b or a != c for a, b, c in zip(now, after, first, strict=True))


def result_types(op: Op) -> Types | None:
    """The result types of a control flow op whose bodies are typed."""
    if op.code == "If":
        branches = (op.attrs["then_branch"].outputs, op.attrs["else_branch"].outputs)
        return [either(a.type, b.type) for a, b in zip(*branches, strict=False)]
    if op.code not in ("Loop", "Scan", "SequenceMap") or (op.code, op.kind.version) == ("Scan", 8):
        return None
    body: Graph = op.attrs["body"]
    outside = {dim for value in op.reads for dim in value.known_shape or ()}

    def escaped(type_: Type | None) -> Type | None:
        """An unknown made inside the body stands for one iteration only."""
        return map_dims(type_, lambda d: unknown() if _is_local(d, outside) else d)

    results = [escaped(value.type) for value in body.outputs]
    if op.code == "SequenceMap":
        return [ContainerType("sequence", without_shape(each)) for each in results]
    if op.code == "Loop":
        carried = [escaped(value.type) for value in body.inputs[2:]]
        # An optional that the body unwraps comes out unwrapped.
        carried = [
            first if _kind(first) == _kind(last) else without_shape(last)
            for first, last in zip(carried, results[1:], strict=False)
        ]
        return carried + [_stacked(each, 0, unknown()) for each in results[1 + len(carried) :]]
    states = len(op.inputs) - op.attr("num_scan_inputs")
    scanned = op.operands[states].known_shape
    length = scanned[(op.attr("scan_input_axes") or (0,))[0]] if scanned else unknown()
    axes = op.attr("scan_output_axes") or (0,) * (len(results) - states)
    stacked = [_stacked(each, a, length) for each, a in zip(results[states:], axes, strict=False)]
    return [value.type for value in op.operands[:states]] + stacked


def _kind(type_: Type | None) -> str:
    return type_.kind if isinstance(type_, ContainerType) else ""


def _is_local(dim: Dim, outside: set[Dim]) -> bool:
    return isinstance(dim, Symbolic) and dim.anonymous and dim not in outside


def _stacked(type_: Type | None, axis: int, length: Dim) -> Type | None:
    if not isinstance(type_, TensorType) or type_.shape is None:
        return type_
    axis %= len(type_.shape) + 1
    return TensorType(type_.dtype, (*type_.shape[:axis], length, *type_.shape[axis:]))
