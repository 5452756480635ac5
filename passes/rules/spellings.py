"""The same op, written as a backend needs it: with its defaults, and with its axes counted from the front."""

from __future__ import annotations

import math
from itertools import permutations
from typing import Any

import numpy as np

from onnxlower.backend import CONDITIONS, PLANE_ALIGNMENT, Cause
from onnxlower.ir import (
    BOOL,
    Declined,
    Op,
    Trait,
    Value,
    axis_of,
    is_idle,
    padded,
    parameter,
    parameter_operand,
    reduced_axes,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import refuses_for, refuses_operand
from .precision import largest
from .tables import gathered, require_table

_MAX_SEARCHED_RANK = 4


def _default(op: Op, name: str) -> Any:
    """What leaving a setting out means, or None if there is no other way to say that."""
    if name in op.kind.defaults:
        return op.kind.defaults[name]
    rank = op.input.rank
    if name in op.definition.neutral and (name != "pads" or op.attr("auto_pad", "NOTSET") == "NOTSET"):
        return [op.definition.neutral[name]] * (rank - 2) * (1 + (name == "pads"))
    if name == "axes" and op.has(Trait.REDUCES):
        return reduced_axes(op) or None
    match op.code, name:
        case "Conv" | "ConvTranspose" | "ConvInteger", "kernel_shape":
            return static(op.operands[1].shape[2:])
        case "Transpose", "perm":
            return range(rank)[::-1]
        case "Squeeze", "axes":
            return [axis for axis, size in enumerate(static(op.input.shape)) if size == 1] or None
        case "Slice", "axes":
            return list(range(len(parameter(op, "starts"))))
        case "Slice", "steps":
            return [1] * len(parameter(op, "starts"))
        case "Split", "split":
            return static([each.shape[op.attr("axis")] for each in op.results])
        case ("Pad", "value") | ("Trilu", "k"):
            return 0
        case "Clip", "min" | "max":
            return op.input.dtype.bounds[name == "max"]
    return None


def _is_omitted(op: Op, name: str) -> bool:
    has = name in op.kind.attribute_types or name in op.kind.slots
    return has and name not in op.attrs and parameter_operand(op, name) is None


def _with_settings(b: Builder, op: Op, changes: dict[str, Any]) -> list[Value]:
    settings = dict(op.attrs) | changes | ({"num_outputs": None} if "split" in changes else {})
    return b.multi(op.code, len(op.outputs), *op.inputs, **settings)


@rule(mends=Cause.FORM)
def defaults_spelt_out(op: Op, b: Builder) -> list[Value] | None:
    """Write what the op leaves out, for a backend that does not know the defaults."""
    by_role = {each.role: each.name for each in op.definition.parameters}
    named = (each.attribute or by_role.get(each.role, each.role) for each in b.refusals)
    changes = {
        name: item for name in named if _is_omitted(op, name) and (item := _default(op, name)) is not None
    }
    return _with_settings(b, op, changes) if changes and not op.attrs.graphs else None


@rule(mends=Cause.FORM)
def defaults_left_out(op: Op, b: Builder) -> list[Value] | None:
    """For a backend that knows an op only as exporters write it."""
    idle = {
        each.attribute for each in b.refusals if each.attribute in op.attrs and is_idle(op, each.attribute)
    }
    return b.like(op, *op.inputs, **dict.fromkeys(idle)) if idle and not op.attrs.graphs else None


@rule("Gather(const(table), indices)", mends=Cause.FORM, ignores="axis")
def table_with_spare_rows(op: Op, table: Value, indices: Value, b: Builder) -> list[Value] | None:
    """For a converter that tries a lookup on indices of its own, which a short table does not have."""
    limits = [each.limit for each in b.refusals if (each.role, each.axis) == ("data", 0)]
    rows = max((int(each[0]) for each in limits if isinstance(each, tuple)), default=0)
    if axis_of(op) or table.tensor is None or rows <= table.tensor.shape[0]:
        return None
    if b.range(indices).low < 0:
        raise Declined("an index may count from the end", b.range_hint(indices))
    require_table(rows * math.prod(table.tensor.shape[1:]))
    spare = [(0, rows - table.tensor.shape[0]), *[(0, 0)] * (table.rank - 1)]
    return b.like(op, b.constant(np.pad(table.tensor.array(), spare), table.dtype), indices)


@rule(mends=Cause.FORM)
def axes_from_the_front(op: Op, b: Builder) -> list[Value] | None:
    """For a backend that takes no negative axis."""
    changes = {}
    for name in {each.attribute for each in b.refusals} & {"axis", "axes"}:
        if (axes := parameter(op, name)) is not None and np.min(axes, initial=0) < 0:
            rank = (op.output if op.has(Trait.ADDS_AXES) else op.input).rank
            changes[name] = np.where(np.less(axes, 0), np.add(axes, rank), axes).tolist()
    return _with_settings(b, op, changes) if changes else None


@rule("Conv", "ConvTranspose", "Gemm", "LayerNormalization", mends=Cause.FORM, rounds=True, within=1)
def bias_of_zeros(op: Op, b: Builder) -> list[Value] | None:
    """For a backend that needs the optional bias."""
    if op.optional(2) or not any(each.role == op.kind.operand(2).role for each in b.refusals):
        return None
    shape = op.operands[1].shape if op.code == "LayerNormalization" else op.output.shape[1:2]
    return b.like(op, *op.operands, b.constant(bounded.zeros(static(shape)), op.input.dtype))


@rule(Trait.REDUCES, mends=Cause.FORM)
def reduce_a_unit_axis_too(op: Op, b: Builder) -> Value | None:
    """For a backend that gets a list of one axis wrong: a second axis, of size 1, changes nothing."""
    axes = reduced_axes(op)
    if len(axes) != 1 or not any(each.attribute == "axes" for each in b.refusals):
        return None
    shape, (axis,) = op.input.shape, axes
    split = b.reshape(op.input, (*shape[:axis], 1, *shape[axis:]))
    return b.reshape(b.reduce(op.code, split, [axis, axis + 1]), op.output.shape)


@rule(Trait.BROADCASTS, "MatMul", mends=Cause.FORM)
def operands_in_one_rank(op: Op, b: Builder) -> list[Value] | None:
    """Put the leading axes of size 1 that broadcasting would."""
    rank, least = op.output.rank, 2 * (op.code == "MatMul")
    if (
        not refuses_for(b)
        or all(each.rank == rank for each in op.operands)
        or min(v.rank for v in op.operands) < least
    ):
        return None
    return b.like(op, *(b.reshape(each, padded(each.shape, rank)) for each in op.operands))


@rule("Transpose(x)", mends=Cause.FORM, ignores="perm")
def transpose_in_steps(op: Op, x: Value, b: Builder) -> Value | None:
    """The shortest chain of the orders that the target has."""
    if x.rank > _MAX_SEARCHED_RANK or not any(each.attribute == "perm" for each in b.refusals):
        return None
    wanted, start = tuple(op.attr("perm") or range(x.rank)[::-1]), tuple(range(x.rank))
    reached = {start: x}
    pending = [start]
    for order in pending:
        for step in permutations(start):
            if (after := tuple(order[axis] for axis in step)) not in reached:
                if b.accepts(made := b.transpose(reached[order], step)):
                    reached[after] = made
                    pending.append(after)
            if wanted in reached:
                return reached[wanted]
    return None


@rule(Trait.BROADCASTS, mends=Cause.FORM)
def constant_in_full(op: Op, b: Builder) -> list[Value] | None:
    """For a backend that broadcasts no constant."""
    small = [each for each in op.operands if each.tensor and each.shape != op.output.shape]
    if not small or not refuses_for(b):
        return None
    require_table(math.prod(shape := static(op.output.shape)))
    full = {
        each: b.constant(np.broadcast_to(each.tensor.array(), shape), each.dtype)
        for each in small
        if each.tensor
    }
    return b.like(op, *(full.get(each, each) for each in op.operands))


@rule("Div(const(x), y)", mends=Cause.FORM)
def numerator_as_variable(op: Op, x: Value, y: Value, b: Builder) -> Value | None:
    """A constant is multiplied by ones, which come from the divisor."""
    if not refuses_operand(b, "A") or not y.dtype.is_float:
        return None
    ones = b.op("Clip", y, min=1, max=1)
    return b.div(ones if x.scalar == 1 and y.shape == op.output.shape else b.mul(ones, x), y)


@rule(
    "(Equal | LessOrEqual | Greater)(top := ReduceMax(x, ...), const(bound))",
    "(Equal | GreaterOrEqual | Less)(const(bound), top := ReduceMax(x, ...))",
    mends=Cause.FORM,
)
def nothing_but_minus_infinity(op: Op, top: Op, x: Value, bound: Value, b: Builder) -> Value | None:
    """Some kernels start a maximum from the least finite number. No other is below 3/4 of that once it is halved."""
    if bound.scalar != -math.inf or not refuses_operand(b, "A"):
        return None
    require(
        not (b.handler and b.handler.half_precision), "a backend in float16 may have no infinity to halve"
    )
    (halved,) = b.like(top, b.mul(x, 0.5), *top.inputs[1:])
    least = b.constant(np.full(static(bound.shape), 0.75 * x.dtype.bounds[0]), x.dtype)
    return b.op("Less", least, halved) if op.code in ("Greater", "Less") else b.op("Less", halved, least)


def _hidden(b: Builder, x: Value) -> tuple[Value, float]:
    """Where a sum of masks is -inf, from their conditions, and how far from 0 its other values may be."""
    op = b.producer(x, "Where", "Add", "Cast", "Identity")
    if x.tensor is not None:
        hidden = np.isneginf(numbers := x.tensor.array())
        return b.constant(hidden), float(np.abs(numbers[~hidden]).max(initial=0))
    if op is None or b.range(x).finite:
        b.require_finite(x)
        return b.constant(False, BOOL), b.range(x).magnitude
    parts, reaches = zip(*(_hidden(b, each) for each in op.operands[op.code == "Where" :]), strict=True)
    reach = float(np.sum(reaches) if op.code == "Add" else np.max(reaches))
    require(reach <= largest(b, x), "the rest of the mask may be NaN or infinite too")
    if op.code == "Where":
        chosen, other = b.op("And", op.input, parts[0]), b.op("And", b.op("Not", op.input), parts[1])
        return b.op("Or", chosen, other), reach
    return b.op("Or", *parts) if op.code == "Add" else parts[0], reach


@rule("Equal(top := ReduceMax(x, ...), const(bound))", mends=Cause.FORM)
def masked_rows_from_conditions(op: Op, top: Op, x: Value, bound: Value, b: Builder) -> Value | None:
    """For a backend that sees no infinity: a row is wholly masked where its conditions say so."""
    if bound.scalar != -math.inf:
        return None
    visible = b.cast(b.op("Not", _hidden(b, x)[0]), x.dtype)
    (any_visible,) = b.like(top, b.expand(visible, x.shape), *top.inputs[1:])
    return b.expand(b.op("Less", any_visible, 0.5), op.output.shape)


@rule("Reshape(made := MatMul(_, const(_)), shape)", mends=Cause.FORM, ignores="allowzero")
def projection_with_a_bias(op: Op, made: Op, shape: Value, b: Builder) -> list[Value] | None:
    """For a converter that fuses attention only with biases. Adding -0.0 changes no number."""
    x = made.output
    if not refuses_operand(b, "data") or not x.dtype.is_float:
        return None
    return b.like(op, b.op("Add", x, np.full(static(x.shape[-1:]), -0.0)), shape)


@rule("Reshape(x, ...)", mends=Cause.FORM, ignores="allowzero")
def reshape_through_padded_rows(op: Op, x: Value, b: Builder) -> Value | None:
    """For a target that changes the width only of aligned planes: pad each row, gather the new rows, and cut them."""
    if x.rank != 4 or op.output.rank != 4 or CONDITIONS["aligned_planes"].holds(op, bool):
        return None
    source, target = static(x.shape), static(op.output.shape)
    count, (old, new) = (
        math.prod(source),
        (-(-each[3] // PLANE_ALIGNMENT) * PLANE_ALIGNMENT for each in (source, target)),
    )
    require_table(count // target[3] * new)

    def reshaped(value: Value, *shape: int) -> Value:  # the builder's own would look through the one before
        return value if value.shape == shape else b.op("Reshape", value, shape=shape)

    rows = reshaped(x, 1, 1, count // source[3], source[3])
    rows = b.op("Pad", rows, pads=[0] * 7 + [old - source[3]]) if old != source[3] else rows
    places = bounded.arange(count).reshape(-1, target[3])
    places = np.pad(places // source[3] * old + places % source[3], [(0, 0), (0, new - target[3])])
    picked = gathered(b, reshaped(rows, 1, 1, 1, count // source[3] * old), places.ravel(), 3)
    rows = reshaped(picked, 1, 1, len(places), new)
    rows = b.op("Slice", rows, starts=[0], ends=[target[3]], axes=[3]) if new != target[3] else rows
    return reshaped(rows, *target)
