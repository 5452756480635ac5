"""The gathers and OneHot, from one another, from slices, and from comparisons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxlower.backend import FLAT_GATHER, Cause, flat_gather_function
from onnxlower.ir import (
    INT16,
    INT32,
    INT64,
    NO_SIGNED_ZEROS,
    Array,
    Declined,
    DType,
    Op,
    TensorType,
    Trait,
    Value,
    axis_of,
    normal_axis,
    product,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import BUT_LAYOUT, counted, flag, refuses_operand
from .layout.placement import around
from .tables import MAX_TABLE, along, gathered, moved, require_room, require_table, with_axis

# Above this, the offsets of several axes are added one by one rather than stored as a table.
MAX_MERGED_OFFSETS = 1 << 14
MAX_PARTS = 256


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _index_dtype(b: Builder, data: Value, largest: int) -> DType:
    """The narrowest type that the target takes for this data, and that holds `largest`."""
    if b.handler is not None and largest <= INT16.bounds[1]:
        trial = b.fork()
        operands = Value("", TensorType(data.dtype, (1,))), trial.constant([0], INT16)
        if trial.accepts(trial.call(flat_gather_function(b.opset), *operands)):
            return INT16
    return INT32 if largest <= INT32.bounds[1] else INT64


def _arithmetic_dtype(b: Builder, index: DType, largest: int) -> DType:
    """The index type itself, unless the target computes only in floats."""
    if b.handler is None or b.handler.is_dtype_supported("Add", "A", index):
        return index
    if largest > (real := b.precision(b.real)).exact_bounds[1]:
        raise Declined(f"its positions reach {largest}, beyond the whole numbers of {real}")
    return b.real


def _scaled(b: Builder, index: Value, size: int, stride: int) -> Value:
    """A valid index, counted from the front, times its stride."""
    found = b.range(index)
    if index.dtype.is_float and found.low < 0:
        index = b.add(index, b.mul(b.op("Clip", b.op("Neg", index), min=0, max=1), size))
    elif not index.dtype.is_float and not found.within(0, size - 1):
        index = b.op("Mod", index, size)  # this also lets the ranges bound the position
    return b.mul(index, stride) if stride != 1 and size != 1 else index


def _with_offsets(b: Builder, positions: Value, shape: Sequence[int], strides: dict[int, int]) -> Value:
    """Add each element's own coordinates along some axes of `shape`, times their strides."""
    terms = [
        along(bounded.arange(shape[axis]) * stride, axis, len(shape))[(None,) * axis]
        for axis, stride in strides.items()
        if shape[axis] > 1
    ]
    if terms and math.prod(term.size for term in terms) <= MAX_MERGED_OFFSETS:
        terms = [sum(terms[1:], terms[0])]
    return reduce(b.add, terms, positions)


def _nd_positions(b: Builder, op: Op, dtype: DType, strides: Sequence[int]) -> Value:
    """For each index tuple of a GatherND, where its slice starts."""
    data, indices = op.operands[:2]
    shape, batch, (*outer, length) = static(data.shape), op.attr("batch_dims", 0), static(indices.shape)
    whole = b.cast(indices, dtype)
    parts = [
        _scaled(b, b.reshape(b.slice(whole, -1, i, i + 1), outer), shape[batch + i], strides[batch + i])
        for i in range(length)
    ]
    if not parts or shape[:batch] != tuple(outer[:batch]):
        raise Declined("its indices are empty, or broadcast along the batch")
    return _with_offsets(b, reduce(b.add, parts), outer, {axis: strides[axis] for axis in range(batch)})


def _flat_positions(b: Builder, op: Op, dtype: DType) -> Value:
    data, indices = op.operands
    shape, result = static(data.shape), static(op.output.shape)
    strides = _strides(shape)
    if op.code == "GatherND":
        starts = _nd_positions(b, op, dtype, strides)
        tail = len(result) - starts.rank
        starts = b.reshape(starts, (*starts.shape, *(1,) * tail))
        return _with_offsets(b, starts, result, {-i: strides[-i] for i in range(1, tail + 1)})
    axis = axis_of(op)
    along = _scaled(b, b.cast(indices, dtype), shape[axis], strides[axis])
    after = len(shape) - axis - 1
    if op.code == "Gather":
        along = b.reshape(along, (*(1,) * axis, *indices.shape, *(1,) * after))
    others = {a: strides[a] for a in range(axis)} | {-i: strides[-i] for i in range(1, after + 1)}
    return _with_offsets(b, along, result, others)


@rule(Trait.GATHERS, mends=(Cause.FORM, Cause.OP))
def flat_gather(op: Op, b: Builder) -> Value | None:
    """Digits come from the result's shape and strides from the data's; their sum is the position."""
    data, indices = op.operands
    count = math.prod(static(data.shape))
    flat_already = op.code == "Gather" and data.rank == 1 and b.range(indices).low >= 0
    if flat_already and (indices.dtype is INT32 or count > INT32.bounds[1]):
        return None
    if not count or 0 in op.output.shape:
        raise Declined("the tensor is empty")
    largest = max(count - 1, *static(data.shape), 1)
    index = _index_dtype(b, data, largest)
    positions = b.cast(_flat_positions(b, op, _arithmetic_dtype(b, index, largest)), index)
    flat = b.reshape(data, (count,))
    return (
        b.call(flat_gather_function(b.opset), flat, positions)
        if index is INT16
        else b.op("Gather", flat, positions)
    )


@rule("GatherND", mends=(Cause.OP, Cause.LAYOUT, Cause.DTYPE, Cause.OPSET))
def gather_nd_as_rows(op: Op, b: Builder) -> Value:
    """The indexed axes merge into one, whose rows are gathered."""
    (positions, rows), data = row_positions(b, op), op.input
    table = b.reshape(data, (rows, *op.output.shape[positions.rank :]))
    return b.reshape(b.op("Gather", table, positions), op.output.shape)


@rule("Gather", "GatherElements", mends=Cause.FORM)
def indices_from_the_front(op: Op, b: Builder) -> Value | None:
    """Add the axis's length to negative indices. The Max changes no valid one, but proves the result."""
    data, indices = op.operands
    if b.range(indices).low >= 0:
        return None
    (size,) = static([data.shape[axis_of(op)]])
    narrow = b.cast(indices, INT32) if size <= INT32.bounds[1] else indices
    wrapped = b.op("Where", b.op("Less", narrow, 0), b.add(narrow, size), narrow)
    return b.like(op, data, b.op("Max", wrapped, 0))[0]


@rule("Gather(data, indices)", mends=Cause.FORM, ignores="axis")
def indices_as_they_came(op: Op, data: Value, indices: Value, b: Builder) -> Value | None:
    """For a backend that looks up only what it is fed: skip the Reshapes and Casts of the indices."""
    source = b.unreshaped(indices)
    while (cast := b.producer(source, "Cast")) and cast.input.dtype in (INT32, INT64):
        b.require_fit(source.dtype, cast.input)
        source = b.unreshaped(cast.input)
    if source is indices or not refuses_operand(b, "indices"):
        return None
    return b.reshape(b.like(op, data, source)[0], op.output.shape)


@rule(FLAT_GATHER, mends=Cause)
def widen_flat_gather(op: Op, b: Builder) -> Value:
    """An ordinary Gather, for a target that has no narrow indices."""
    return b.op("Gather", op.input, b.cast(op.operands[1], INT32))


def _runs(positions: list[int]) -> list[range]:
    """Stretches with one positive step each."""
    found = [range(positions[0], positions[0] + 1)]
    for position in positions[1:]:
        last = found[-1]
        step = position - last[-1]
        if step > 0 and (len(last) == 1 or step == last.step):
            found[-1] = range(last.start, position + 1, step)
        else:
            found.append(range(position, position + 1))
        require(len(found) <= MAX_PARTS, f"it would take more than {MAX_PARTS} Slices")
    return found


def _joined_slices(b: Builder, data: Value, axis: int, positions: Array) -> Value:
    return b.concat(
        [b.slice(data, axis, run.start, run.stop, run.step) for run in _runs(positions.tolist())], axis
    )


@rule("Gather", mends=BUT_LAYOUT)
def constant_gather_as_slices(op: Op, b: Builder) -> Value | None:
    """Each run of evenly spaced indices is a Slice. Windows that slide have such runs across them."""
    (data, indices), axis = op.operands, axis_of(op)
    if indices.tensor is None or not indices.tensor.size or data.shape[axis] == 0:
        return None
    positions = indices.tensor.array().astype(np.int64) % static([data.shape[axis]])[0]
    if (
        positions.ndim == 2
        and 1 < positions.shape[1] < positions.shape[0]
        and len(set(np.diff(positions, axis=0).flat)) == 1
    ):
        across = _joined_slices(b, data, axis, positions.T.reshape(-1))
        across = b.reshape(across, (*data.shape[:axis], *positions.T.shape, *data.shape[axis + 1 :]))
        return moved(b, across, axis, axis + 1)
    return b.reshape(_joined_slices(b, data, axis, positions.reshape(-1)), op.output.shape)


@rule("OneHot", mends=Cause)
def one_hot_as_comparison(op: Op, b: Builder) -> Value:
    """Compare each index with every position. A negative one counts from the end."""
    indices, depth, values = op.operands
    if depth.scalar is None or int(depth.scalar) > MAX_TABLE:
        raise Declined("its depth is not a constant of moderate size")
    require(b.range(indices).integral, "runtimes disagree on an index that has a fraction")
    count, axis = int(depth.scalar), normal_axis(op.attr("axis"), indices.rank + 1)
    whole = b.cast(b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), INT64)
    positions = bounded.arange(count).reshape(-1, *[1] * (indices.rank - axis))
    hit = b.op("Equal", whole, positions)
    if b.range(indices).low < 0:  # runtimes count from the end in opset 9 too
        hit = b.op("Or", hit, b.op("Equal", whole, positions - count))
    if values.tensor is not None and values.tensor.array().tolist() == [0, 1]:
        return b.cast(hit, values.dtype)
    return b.op("Where", hit, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))


def valid_positions(b: Builder, indices: Value, size: int) -> Value:
    """Indices along an axis, counted from its front. The model is undefined for any beyond it."""
    require(0 < size <= INT32.bounds[1], "the axis is empty, or too long")
    narrow = b.cast(indices, INT32)
    if b.range(indices).low < 0:
        narrow = b.add(narrow, b.mul(flag(b, "Less", narrow, 0, INT32), size))
    return counted(b, narrow, 0, size - 1)


def row_positions(b: Builder, op: Op) -> tuple[Value, int]:
    """For each index tuple, the row that it means once the indexed axes are merged, and the number of rows."""
    data, indices = op.operands[:2]
    leading = static(data.shape[: op.attr("batch_dims", 0) + static(indices.shape[-1:])[0]])
    rows = math.prod(leading)
    require(rows, "the tensor is empty")
    index = INT32 if rows <= INT32.bounds[1] else INT64
    positions = _nd_positions(b, op, _arithmetic_dtype(b, index, rows), _strides(leading))
    return b.cast(counted(b, positions, 0, rows - 1), index), rows


@rule("Gather(data, indices)", mends=(Cause.OP, Cause.FORM))
def gather_as_elements(op: Op, data: Value, indices: Value, b: Builder) -> Value:
    """The indices are repeated along the other axes."""
    before, size, after = around(data.shape, axis_of(op))
    count = product(indices.shape)
    places = b.expand(b.reshape(indices, (1, count, 1)), (before, count, after))
    return b.reshape(
        b.op("GatherElements", b.reshape(data, (before, size, after)), places, axis=1), op.output.shape
    )


@rule("Gather(data, indices)", mends=Cause.OP)
def gather_as_tuples(op: Op, data: Value, indices: Value, b: Builder) -> Value:
    """With the axis in front, each index is a tuple of one."""
    tuples = b.cast(b.reshape(indices, (product(indices.shape), 1)), INT64)
    picked_rows = b.op("GatherND", moved(b, data, axis_of(op), 0), tuples)
    return b.reshape(moved(b, picked_rows, 0, axis_of(op)), op.output.shape)


@rule("Gather(data, indices)", mends=BUT_LAYOUT, last_resort=True, within=1)
def gather_as_product(op: Op, data: Value, indices: Value, b: Builder) -> Value | None:
    """A product with a matrix that has one 1 for each index. The data have to be finite."""
    if not data.dtype.is_float:
        return None
    b.require_finite(data)
    if b.range(data).may_be_negative_zero and not b.assumes(NO_SIGNED_ZEROS):
        b.rounds()
    before, size, after = static(around(data.shape, axis_of(op)))
    (count,) = static([product(indices.shape)])
    require_table(size * (count if indices.tensor else 1))
    require_room(size, count)
    places = b.reshape(valid_positions(b, indices, size), (count,))
    if before == 1:
        hits = flag(b, "Equal", with_axis(b, places, 1), bounded.arange(size), data.dtype)
        return b.reshape(b.op("MatMul", hits, b.reshape(data, (size, after))), op.output.shape)
    rows = b.transpose(b.reshape(data, (before, size, after)), (0, 2, 1))
    made = b.op("MatMul", rows, flag(b, "Equal", places, bounded.arange(size)[:, None], data.dtype))
    return b.reshape(b.transpose(made, (0, 2, 1)), op.output.shape)


def _bisected(b: Builder, data: Value, axis: int, places: Value) -> Value:
    """Narrow an axis of `data` down to one element for each place, which broadcasts to the other axes."""
    while (size := static([data.shape[axis]])[0]) > 1:
        half = (size + 1) // 2  # of an odd length, both halves have the middle
        early = b.op("Less", places, half)
        data = b.op("Where", early, b.slice(data, axis, 0, half), b.slice(data, axis, size - half, size))
        places = counted(b, b.op("Where", early, places, b.sub(places, size - half)), 0, half - 1)
    return data


@rule("(Gather | GatherElements)(data, indices)", mends=BUT_LAYOUT, last_resort=True)
def gather_by_bisection(op: Op, data: Value, indices: Value, b: Builder) -> Value:
    """Choose the half that each index is in, again and again."""
    axis, shape = axis_of(op), op.output.shape
    (size,) = static([data.shape[axis]])
    require_room(product(shape), size // 2)
    places = valid_positions(b, indices, size)
    if op.code == "Gather":
        before, _, after = around(data.shape, axis)
        count = product(indices.shape)
        made = _bisected(b, b.reshape(data, (before, size, 1, after)), 1, b.reshape(places, (1, 1, count, 1)))
        return b.reshape(b.expand(made, (before, 1, count, after)), shape)
    for other, used in enumerate(static(shape)):
        data = data if other == axis else b.slice(data, other, 0, used)
    made = _bisected(b, with_axis(b, data, axis + 1), axis, with_axis(b, places, axis))
    return b.reshape(b.expand(made, (*shape[:axis], 1, *shape[axis:])), shape)


@rule("Compress(x, const(condition))", mends=Cause)
def constant_compress_as_gather(op: Op, x: Value, condition: Value, b: Builder) -> Value:
    """The positions that are kept are known."""
    assert condition.tensor is not None
    source, axis = (b.reshape(x, [product(x.shape)]), 0) if op.attr("axis") is None else (x, axis_of(op))
    kept = np.flatnonzero(condition.tensor.array())
    require(kept.max(initial=-1) < static([source.shape[axis]])[0], "its condition is longer than its axis")
    return gathered(b, source, kept, axis)
