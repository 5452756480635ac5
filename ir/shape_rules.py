"""Result shapes of the common ops. onnx's own inference loses symbols and shape values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from .dims import Dim, Shape, Symbolic, broadcast, derived, plus, product, quotient, unknown
from .errors import Declined
from .families import BROADCASTING, QUANTIZERS, REDUCTIONS, SOFTMAXES, UNARY
from .graph import Op, Value
from .parameters import (
    axis_of,
    integers,
    normal_axis,
    padding,
    permutation,
    picked,
    reduced_axes,
    slices,
)

ShapeRule = Callable[[Op], Sequence[Dim]]
# The shape of every result, by op code. A rule declines when it cannot tell the rank.
SHAPE_RULES: dict[str, ShapeRule] = {}
_TO_THE_END = 2**31 - 1


def shape_rule(*codes: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(function: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(codes, function))
        return function

    return register


def _unknowns(rank: int) -> list[Dim]:
    return [unknown() for _ in range(rank)]


def _entries(value: Value) -> Sequence[Dim | None]:
    """The elements of a shape operand, as far as they are known."""
    if value.content is not None:
        return value.content
    length = product(value.shape)
    if not isinstance(length, int) or length > 64:
        raise Declined("the rank is unknown")
    return [None] * length


def _size(entry: Dim | None) -> Dim:
    if isinstance(entry, int) and entry < 0:
        raise Declined("a size is negative")
    return unknown() if entry is None else entry


@shape_rule(*UNARY, *SOFTMAXES, *QUANTIZERS, "CastLike", "CumSum", "Trilu", "PRelu", "LRN")
@shape_rule("ScatterND", "ScatterElements", "LpNormalization", "InstanceNormalization")
def _same(op: Op) -> Shape:
    return op.input.shape


@shape_rule(*(BROADCASTING - {"PRelu"}))
def _broadcast(op: Op) -> Shape:
    return broadcast(*(value.shape for value in op.operands))


@shape_rule("Reshape")
def _reshape(op: Op) -> list[Dim]:
    source, entries = op.input.known_shape, list(_entries(op.operands[1]))
    for axis, entry in enumerate(entries):
        if entry == 0 and not op.attr("allowzero"):
            entries[axis] = source[axis] if source and axis < len(source) else None
    open_axes = [axis for axis, entry in enumerate(entries) if entry is None or entry == -1]
    known = product(entry for entry in entries if entry is not None and entry != -1)
    if source is not None and not open_axes:
        if isinstance(known, int) and isinstance(total := product(source), int) and known != total:
            raise Declined("the element counts differ")
    elif source is not None and len(open_axes) == 1:
        entries[open_axes[0]] = quotient(product(source), known)
    return [_size(None if entry == -1 else entry) for entry in entries]


@shape_rule("Flatten")
def _flatten(op: Op) -> Shape:
    shape, axis = op.input.shape, op.attr("axis")
    return product(shape[:axis]), product(shape[axis:])


@shape_rule("Squeeze")
def _squeeze(op: Op) -> list[Dim]:
    shape = op.input.shape
    if axes := {normal_axis(axis, len(shape)) for axis in integers(op, "axes")}:
        if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in axes):
            raise Declined("a squeezed axis is not 1")
        return [dim for axis, dim in enumerate(shape) if axis not in axes]
    if op.optional(1) or any(isinstance(dim, Symbolic) for dim in shape):
        raise Declined("the rank depends on the sizes")
    return [dim for dim in shape if dim != 1]


@shape_rule("Unsqueeze")
def _unsqueeze(op: Op) -> list[Dim]:
    shape, axes = list(op.input.shape), integers(op, "axes")
    for axis in sorted([normal_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return shape


@shape_rule("Transpose")
def _transpose(op: Op) -> list[Dim]:
    shape, perm = op.input.shape, permutation(op)
    if sorted(perm) != list(range(len(shape))):
        raise Declined("perm is not a permutation of the axes")
    return [shape[axis] for axis in perm]


@shape_rule("Concat")
def _concat(op: Op) -> list[Dim]:
    axis, shapes = axis_of(op), [value.shape for value in op.operands]
    if len(set(map(len, shapes))) > 1:
        raise Declined("the ranks differ")
    # onnxruntime does not compare the other dimensions of an empty operand.
    filled = [shape for shape in shapes if 0 not in shape] or shapes
    result = [min(column, key=_vagueness) for column in zip(*filled, strict=True)]
    result[axis] = reduce(plus, (shape[axis] for shape in shapes))
    return result


def _vagueness(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else 1 + dim.anonymous


@shape_rule("Slice")
def _slice(op: Op) -> list[Dim]:
    shape = list(op.input.shape)
    try:
        for axis, (start, end, step) in slices(op).items():
            size = shape[axis]
            if isinstance(size, int):
                shape[axis] = len(picked(size, start, end, step))
            elif (start, step) != (0, 1) or end < _TO_THE_END:
                shape[axis] = derived("slice", size, start, end, step)
    except Declined:
        return _slice_at_run_time(op)
    return shape


def _slice_at_run_time(op: Op) -> list[Dim]:
    shape = list(op.input.shape)
    try:
        starts, ends = _entries(op.operands[1]), _entries(op.operands[2])
        axes = [normal_axis(a, len(shape)) for a in integers(op, "axes") or range(len(starts))]
        steps = integers(op, "steps") or (1,) * len(axes)
    except (Declined, IndexError):
        return _unknowns(len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        if start is None or end is None:
            shape[axis] = unknown()
        elif (start, end, step) != (0, shape[axis], 1):
            shape[axis] = derived("slice", shape[axis], start, end, step)
    return shape


@shape_rule("Pad")
def _pad(op: Op) -> list[Dim]:
    try:
        added = map(sum, padding(op))
    except Declined:
        return _unknowns(op.input.rank)
    return [_size(plus(dim, extra)) for dim, extra in zip(op.input.shape, added, strict=True)]


@shape_rule("Expand")
def _expand(op: Op) -> Shape:
    return broadcast(op.input.shape, [_size(entry) for entry in _entries(op.operands[1])])


@shape_rule("ConstantOfShape")
def _fill(op: Op) -> list[Dim]:
    return [_size(entry) for entry in _entries(op.input)]


@shape_rule("Tile")
def _tile(op: Op) -> list[Dim]:
    shape, repeats = op.input.shape, op.operands[1].content
    if repeats is None or len(repeats) != len(shape):
        return _unknowns(len(shape))
    return [dim * _size(count) for dim, count in zip(shape, repeats, strict=True)]


@shape_rule("Gather")
def _gather(op: Op) -> Shape:
    shape, axis = op.input.shape, axis_of(op)
    return shape[:axis] + op.operands[1].shape + shape[axis + 1 :]


@shape_rule("GatherElements")
def _gather_elements(op: Op) -> Shape:
    return op.operands[1].shape


@shape_rule("MatMul")
def _matmul(op: Op) -> Shape:
    left, right = (value.shape for value in op.operands)
    if not left or not right:
        raise Declined("an operand is a scalar")
    columns = right[-1:] if len(right) > 1 else ()
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns


@shape_rule(*REDUCTIONS)
def _reduce(op: Op) -> list[Dim]:
    shape, keep = op.input.shape, op.attr("keepdims")
    try:
        axes = reduced_axes(op)
    except Declined:
        if not keep:
            raise
        return _unknowns(len(shape))
    return [1 if a in axes else dim for a, dim in enumerate(shape) if keep or a not in axes]


@shape_rule("Shape")
def _shape(op: Op) -> Shape:
    shape = op.input.known_shape
    return (unknown() if shape is None else len(shape[op.attr("start", 0) : op.attr("end")]),)


@shape_rule("Range")
def _range(op: Op) -> Shape:
    start, limit, step = (v.content[0] if v.content else v.scalar for v in op.operands)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int) and step:
        return (max(0, -((start - limit) // step)),)
    if isinstance(limit, Symbolic) and (start, step) == (0, 1):
        return (limit,)
    if all(isinstance(each, float) and each.is_integer() for each in (start, limit, step)) and step:
        return (max(0, -int((start - limit) // step)),)  # type: ignore[operator]
    return (unknown(),)  # with fractions, the count depends on the precision of the division
