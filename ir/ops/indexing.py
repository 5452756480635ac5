"""Gathers, scatters, and the operators that find positions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Shape, is_static, product, resized, static, unknown
from ..drawing import Draw, Instance
from ..dtypes import INT64
from ..errors import NeedsOpset, expect, require
from ..graph import Op
from ..intervals import ANYTHING, Lookup, Range, add, positions, summed, union
from ..parameters import axis_of, integers, normal_axis, own_axis
from ..payloads import Array
from ..shapes import contents
from .elementwise import same_range, same_shape

_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _indices_from_the_front(s: Statement) -> None:
    if s.range(s.op.operands[1]).low < 0:
        raise NeedsOpset(f"before opset 11, the indices of {s.code} cannot be negative")


def _gathered_shape(op: Op) -> Shape:
    shape, axis = op.input.shape, axis_of(op)
    return shape[:axis] + op.operands[1].shape + shape[axis + 1 :]


def _gathered_entries(op: Op, _: tuple[int, ...]) -> Any:
    indices = contents.as_array(op.operands[1])
    known = is_static(indices.flat)
    return np.take(contents.as_array(op.input), indices.astype(INT64.numpy), axis_of(op)) if known else None


def _gathers(d: Draw) -> Instance:
    shape = d.shape(1, 4, least=1)
    axis = d.axis(len(shape))
    return d.instance(d.data(shape), d.indices(d.shape(0, 2), shape[axis]), axis=axis)


define(
    "Gather",
    Trait.GATHERS,
    Trait.CAN_FAIL,
    steps=[VersionStep(11, down=_indices_from_the_front)],
    infer=_gathered_shape,
    contents=_gathered_entries,
    fold=lambda op, x, indices: np.take(x, indices, axis_of(op)),
    ranges=same_range,
    coupled_axes=own_axis,
    lookups=lambda op: {1: op.input.shape[axis_of(op)]},
    draw=_gathers,
)


def element_index(op: Op, indices: Array) -> tuple[Array, ...]:
    """The numpy index that GatherElements reads and ScatterElements writes."""
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[axis_of(op)] = indices
    return tuple(index)


def _elements_shape(op: Op) -> Shape:
    shape = op.operands[1].shape
    expect(op.input.known_shape is None or op.input.rank == len(shape), "the ranks differ")
    return shape


def _gathered_elements(d: Draw) -> Instance:
    shape = d.shape(1, least=1)
    axis = d.axis(len(shape))
    used = resized([d.one_of(size, size, d.between(1, size)) for size in shape], axis, d.size(1))
    return d.instance(d.data(shape), d.indices(static(used), shape[axis]), axis=axis)


define(
    "GatherElements",
    Trait.GATHERS,
    Trait.CAN_FAIL,
    infer=_elements_shape,
    fold=lambda op, x, indices: x[element_index(op, indices)],
    ranges=same_range,
    coupled_axes=own_axis,
    draw=_gathered_elements,
)


def _tuples_shape(op: Op) -> Shape:
    shape, indices = op.input.shape, op.operands[1].shape
    indexed = op.attr("batch_dims", 0) + static(indices[-1:])[0]
    expect(indexed <= len(shape), "its index tuples are longer than the rank")
    return indices[:-1] + shape[indexed:]


def _gathered_tuples(op: Op, x: Array, indices: Array) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[: op.attr("batch_dims", 0)]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


def _gathers_of_tuples(d: Draw) -> Instance:
    shape = d.shape(1, 4, least=1)
    batch = d.between(0, len(shape) - 1) if d.has("batch_dims") and d.chance(0.4) else 0
    outer = (*shape[:batch], *d.shape(0, 2, least=1))
    columns = [d.indices(outer, size).array for size in shape[batch : d.between(batch + 1, len(shape))]]
    return d.instance(d.data(shape), d.fixed(np.stack(columns, -1), 1), batch_dims=batch or None)


define(
    "GatherND",
    Trait.GATHERS,
    Trait.CAN_FAIL,
    infer=_tuples_shape,
    fold=_gathered_tuples,
    ranges=same_range,
    draw=_gathers_of_tuples,
)


def _scattered(op: Op, x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    result, reduction = x.copy(), op.attr("reduction", "none")
    if reduction == "none":
        result[index] = updates
    else:
        require(reduction in _COMBINE and not np.isnan(updates).any() and not np.isnan(x).any(), "it is open")
        _COMBINE[reduction].at(result, index, updates)
    return result


def scatter_selects(op: Op) -> bool:
    """Whether the op is a scatter that only picks from its data and its updates."""
    return op.has(Trait.SCATTERS) and op.attr("reduction", "none") in ("none", "min", "max")


def _scattered_range(op: Op, of: Lookup) -> Range:
    updates, dtype = op.operands[2], op.output.dtype
    if op.attr("reduction", "none") == "add" and dtype.is_integer:
        return add(of(op.input), summed(of(updates), product(updates.shape), dtype, partial=True))
    return union([of(op.input), of(updates)]) if scatter_selects(op) else ANYTHING


def _reduction(d: Draw) -> str | None:
    return d.option("reduction", "none", "add", "mul", "min", "max") if d.dtype().bits > 8 else None


def _scatters_of_elements(d: Draw) -> Instance:
    shape, reduction = d.shape(1, 4, least=1), _reduction(d)
    axis = d.axis(len(shape))
    used = [d.one_of(size, size, d.between(1, size)) for size in shape]
    if reduction in (None, "none"):  # of two updates to one place, either may win
        order = d.numpy.random(static(resized(used, axis, shape[axis]))).argsort(axis)
        places = order.take(range(used[axis]), axis) - shape[axis] * (d.kind.version >= 11 and d.chance(0.3))
    else:
        places = d.indices(used, shape[axis]).array
    return d.instance(d.data(shape), d.fixed(places, 1), d.data(used), axis=axis, reduction=reduction)


def _scatters_of_tuples(d: Draw) -> Instance:
    shape, reduction = d.shape(1, 4, least=1), _reduction(d)
    indexed = shape[: d.between(1, len(shape))]
    count = d.between(1, min(4, math.prod(indexed)))
    flat = d.numpy.choice(math.prod(indexed), count, replace=reduction not in (None, "none"))
    outer = d.one_of((count,), (1, count))
    places = np.stack(np.unravel_index(flat, indexed), -1) - np.array(indexed) * d.chance(0.3)
    updates = d.data((*outer, *shape[len(indexed) :]))
    return d.instance(d.data(shape), d.fixed(places.reshape(*outer, -1), 1), updates, reduction=reduction)


def _as_successor(s: Statement) -> None:
    s.code = "ScatterElements"


def _as_predecessor(s: Statement) -> None:
    _indices_from_the_front(s)
    s.code = "Scatter"


_SCATTERS = (Trait.SCATTERS, Trait.CAN_FAIL)
_REDUCTIONS = [
    VersionStep(18, adds={"reduction": ["min", "max"]}),
    VersionStep(29, adds={"reduction": ["mean"]}),
]
_BY_ELEMENTS: dict[str, Any] = {
    "infer": same_shape,
    "fold": lambda op, x, indices, updates: _scattered(op, x, element_index(op, indices), updates),
    "ranges": _scattered_range,
    "coupled_axes": own_axis,
    "draw": _scatters_of_elements,
}
define("Scatter", *_SCATTERS, steps=[VersionStep(11, _as_successor)], **_BY_ELEMENTS)
define(
    "ScatterElements", *_SCATTERS, steps=[VersionStep(11, down=_as_predecessor), *_REDUCTIONS], **_BY_ELEMENTS
)
define(
    "ScatterND",
    *_SCATTERS,
    steps=_REDUCTIONS,
    infer=same_shape,
    fold=lambda op, x, indices, updates: _scattered(op, x, tuple(np.moveaxis(indices, -1, 0)), updates),
    ranges=_scattered_range,
    draw=_scatters_of_tuples,
)


def _cache_updates(d: Draw) -> Instance:
    shape, mode = d.shape(2, 4, least=1), d.option("mode", "linear", "circular")
    axis = d.between(1, len(shape) - 1)
    length = d.between(1, shape[axis])
    starts = d.within(shape[:1], 0, shape[axis] - length * (mode != "circular"), 2)
    update = d.data(static(resized(shape, axis, length)))
    return d.instance(d.data(shape), update, d.maybe(starts), axis=d.spelt(axis, len(shape)), mode=mode)


define(
    "TensorScatter",
    Trait.MOVES_DATA,
    infer=same_shape,
    ranges=lambda op, of: union(map(of, op.operands[:2])),
    coupled_axes=own_axis,
    draw=_cache_updates,
)


def _one_hot_shape(op: Op) -> Shape:
    shape, depth = op.input.shape, op.operands[1]
    axis = normal_axis(op.attr("axis"), len(shape) + 1)
    known = depth.content[0] if depth.content else None if depth.scalar is None else int(depth.scalar)
    return (*shape[:axis], contents.as_size(known), *shape[axis:])


def _one_hots(d: Draw) -> Instance:
    shape, depth = d.shape(1, 3, least=1), d.between(1, 5)
    if d.chance(0.7):  # runtimes have kernels for few other combinations
        d.dtypes.setdefault("T1", INT64)
        d.dtypes.setdefault("T2", INT64)
    indices = d.fixed(d.numpy.integers(-depth - 1 if d.dtype().bounds[0] else 0, depth + 2, shape), 0)
    # They may be the next one's indices, which have no sign before opset 11.
    values = (
        d.fixed([0, 1], 2)
        if d.chance()
        else d.within([2], 0, 9, 2)
        if d.kind.version < 11
        else d.data([2], 2)
    )
    return d.instance(indices, d.fixed(depth, 1), values, axis=d.maybe(d.axis(len(shape) + 1)))


define(
    "OneHot",
    Trait.SELECTS,
    Trait.ADDS_AXES,
    parameters=[Param("depth", scalar=True)],
    infer=_one_hot_shape,
    ranges=lambda op, of: of(op.operands[2]),
    draw=_one_hots,
)


def _compressed_shape(op: Op) -> Shape:
    condition = op.operands[1].tensor
    count = unknown() if condition is None or condition.size > 64 else int(condition.array().sum())
    return (count,) if op.attr("axis") is None else resized(op.input.shape, axis_of(op), count)


def _compressions(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=1)
    axis = d.maybe(d.axis(len(shape)))
    length = math.prod(shape) if axis is None else shape[axis]
    return d.instance(d.data(shape), d.data([d.between(1, length)], 1), axis=axis)


define(
    "Compress",
    Trait.REARRANGES,
    infer=_compressed_shape,
    fold=lambda op, x, condition: np.compress(condition, x, op.attr("axis")),
    ranges=same_range,
    draw=_compressions,
    shaped_by=("condition",),
)
define(
    "NonZero",
    Trait.SELECTS,
    # Of a scalar, the standard gives no row and onnxruntime one.
    infer=lambda op: (op.input.rank or unknown(), unknown()),
    ranges=lambda op, of: union(map(positions, op.input.shape or (1,))),
    draw=lambda d: d.instance(d.data(d.shape(1))),
    shaped_by=("X",),
)


def _unique_shapes(op: Op) -> list[Shape]:
    count = unknown()
    if op.attr("axis") is None:
        return [(count,), (count,), (unknown(),), (count,)]
    shape, axis = op.input.shape, axis_of(op)
    return [resized(shape, axis, count), (count,), (shape[axis],), (count,)]


def _uniques(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=1)
    return d.instance(
        d.within(shape, 0, 3), results=d.between(1, 4), axis=d.maybe(d.axis(len(shape))), sorted=d.flag()
    )


define("Unique", Trait.SELECTS, infer=_unique_shapes, ranges=same_range, draw=_uniques, shaped_by=("X",))


def _top_shape(op: Op) -> Shape:
    shape, axis = op.input.shape, axis_of(op)
    count = contents.shape_entries(op.operands[1])[0] if "k" in op.kind.slots else op.attr("k")
    if isinstance(count, int) and isinstance(size := shape[axis], int):
        expect(count <= size, f"k is {count}, but the axis has {size} elements")
    return resized(shape, axis, contents.as_size(count))


def _top(op: Op, x: Array, *_: Any) -> list[Array]:
    require(op.attr("sorted", 1), "the order of its results is open")
    axis, last = axis_of(op), x.shape[axis_of(op)] - 1
    if op.attr("largest", 1):  # of equal elements the first comes first
        order = last - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    order = order.take(range(integers(op, "k")[0]), axis)
    return [np.take_along_axis(x, order, axis), order]


def _tops(d: Draw) -> Instance:
    shape = d.shape(1, least=1)
    axis = d.axis(len(shape))
    count = d.between(1, shape[axis])
    return d.instance(d.data(shape), results=2, k=count, axis=axis, largest=d.flag(), sorted=d.maybe(1))


define(
    "TopK",
    Trait.SELECTS,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    Trait.CAN_FAIL,
    parameters=[Param("k", "K")],
    infer=_top_shape,
    fold=_top,
    ranges=lambda op, of: [of(op.input), positions(op.input.shape[axis_of(op)])],
    coupled_axes=own_axis,
    draw=_tops,
    told_by_types=("k",),
)


def _suppressions(d: Draw) -> Instance:
    batch, classes, boxes = d.several(3, 1, 3)
    limits = (d.fixed([3], 2), d.fixed([0.5], 3), d.maybe(d.fixed([0.2], 4)))
    return d.instance(
        d.within((batch, boxes, 4), 0, 4),
        d.within((batch, classes, boxes), 0, 1, 1),
        *limits,
        center_point_box=d.flag(),
    )


define(
    "NonMaxSuppression",
    Trait.DECIDES,
    infer=lambda op: (unknown(), 3),
    draw=_suppressions,
    shaped_by=("boxes", "scores", "max_output_boxes_per_class", "iou_threshold", "score_threshold"),
)
