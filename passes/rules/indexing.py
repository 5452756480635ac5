"""Gathers, scatters and OneHot, from one another and from slices."""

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
    Declined,
    DType,
    Op,
    TensorType,
    Trait,
    Value,
    axis_of,
    normal_axis,
    ops,
    product,
    require,
    static,
)

from ..engine import Builder, rule
from .tables import MAX_TABLE, index_table

# Above this, the offsets of several axes are added one by one rather than stored as a table.
MAX_MERGED_OFFSETS = 1 << 14
MAX_PARTS = 256


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _index_dtype(b: Builder, data: Value, largest: int) -> DType:
    """The narrowest type that the target takes for this data, and that holds `largest`."""
    if b.handler is not None and largest <= INT16.bounds[1]:
        trial = Builder(b.dialect, b.run)
        operands = Value("", TensorType(data.dtype, (1,))), trial.constant([0], INT16)
        if trial.accepts(trial.call(flat_gather_function(b.opset), *operands)):
            return INT16
    return INT32 if largest <= INT32.bounds[1] else INT64


def _arithmetic_dtype(b: Builder, index: DType, largest: int) -> DType:
    """The index type itself, unless the target computes only in floats."""
    if b.handler is None or b.handler.is_dtype_supported("Add", "A", index):
        return index
    if largest > b.real.exact_bounds[1]:
        raise Declined(f"its positions reach {largest}, beyond the whole numbers of {b.real}")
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
    digits = np.indices(shape, sparse=True)
    terms = [digits[axis] * stride for axis, stride in strides.items() if shape[axis] > 1]
    if terms and math.prod(term.size for term in terms) <= MAX_MERGED_OFFSETS:
        terms = [sum(terms[1:], terms[0])]
    return reduce(b.add, terms, positions)


def _nd_positions(b: Builder, op: Op, dtype: DType, strides: Sequence[int]) -> Value:
    """For each index tuple of a GatherND, where its slice starts."""
    data, indices = op.operands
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
    data, indices = op.operands
    indexed = op.attr("batch_dims", 0) + static(indices.shape[-1:])[0]
    leading = static(data.shape[:indexed])
    rows = math.prod(leading)
    index = INT32 if rows <= INT32.bounds[1] else INT64
    if not rows:
        raise Declined("the tensor is empty")
    positions = _nd_positions(b, op, _arithmetic_dtype(b, index, rows), _strides(leading))
    table = b.reshape(data, (rows, *data.shape[indexed:]))
    return b.reshape(b.op("Gather", table, b.cast(positions, index)), op.output.shape)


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


@rule(FLAT_GATHER, mends=Cause)
def widen_flat_gather(op: Op, b: Builder) -> Value:
    """An ordinary Gather, for a target that has no narrow indices."""
    return b.op("Gather", op.input, b.cast(op.operands[1], INT32))


@rule("Gather", mends=(Cause.OP, Cause.DTYPE))
def constant_gather_as_slices(op: Op, b: Builder) -> Value | None:
    """Each run of consecutive indices is a Slice."""
    (data, indices), axis = op.operands, axis_of(op)
    if indices.tensor is None or not indices.tensor.size:
        return None
    positions = indices.tensor.array().reshape(-1) % static([data.shape[axis]])[0]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > MAX_PARTS:
        raise Declined(f"it would take more than {MAX_PARTS} Slices")
    parts = [b.slice(data, axis, int(run[0]), int(run[-1]) + 1) for run in runs]
    return b.reshape(b.concat(parts, axis), op.output.shape)


@rule(Trait.SCATTERS, mends=Cause)
def constant_scatter_as_gather(op: Op, b: Builder) -> Value | None:
    """With constant indices, each element of the result has a known source in data or updates."""
    data, indices, updates = op.operands
    if indices.tensor is None or op.attr("reduction", "none") != "none":
        return None
    where, shape = indices.tensor.array(), static(data.shape)
    if op.code == "ScatterND":
        index, shape = list(np.moveaxis(where, -1, 0)), shape[: where.shape[-1]]
    else:
        index = list(ops.indexing.element_index(op, where))
    count, written, row = (
        math.prod(shape),
        np.broadcast(*index).shape if index else (),
        product(data.shape[len(shape) :]),
    )
    if count > MAX_TABLE or not index:
        raise Declined(f"it needs a table of more than {MAX_TABLE:,} positions")
    sources = np.arange(count).reshape(shape)
    try:
        sources[tuple(index)] = count + np.arange(math.prod(written)).reshape(written)
    except IndexError:
        raise Declined("an index is out of range") from None
    both = b.concat([b.reshape(data, (count, row)), b.reshape(updates, (math.prod(written), row))], 0)
    return b.reshape(b.op("Gather", both, index_table(b, sources.reshape(-1))), data.shape)


@rule("OneHot", mends=Cause)
def one_hot_as_comparison(op: Op, b: Builder) -> Value:
    """Compare each index with every position. A negative one counts from the end."""
    indices, depth, values = op.operands
    if depth.scalar is None or int(depth.scalar) > MAX_TABLE:
        raise Declined("its depth is not a constant of moderate size")
    require(b.range(indices).integral, "runtimes disagree on an index that has a fraction")
    count, axis = int(depth.scalar), normal_axis(op.attr("axis"), indices.rank + 1)
    whole = b.cast(b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), INT64)
    positions = np.arange(count).reshape(-1, *[1] * (indices.rank - axis))
    hit = b.op("Equal", whole, positions)
    if b.range(indices).low < 0:  # runtimes count from the end in opset 9 too
        hit = b.op("Or", hit, b.op("Equal", whole, positions - count))
    if values.tensor is not None and values.tensor.array().tolist() == [0, 1]:
        return b.cast(hit, values.dtype)
    return b.op("Where", hit, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))
