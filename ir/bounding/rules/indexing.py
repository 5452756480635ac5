"""Gathers and scatters. A padded index is clamped, and a padded update goes to a spare row."""

from __future__ import annotations

from collections.abc import Sequence

from ...dims import static
from ...errors import require
from ...graph import Op, Value
from ...parameters import axis_of
from ..padder import Padder
from ..values import Padded, pads


def _with_room(p: Padder, x: Padded, axes: Sequence[int]) -> Padded:
    for axis in axes:
        x = p.with_capacity(x, axis, max(x.capacities[axis], 1))
    return x


@pads("Gather")
def gather(op: Op, p: Padder, x: Padded, indices: Padded) -> Padded:
    axis = axis_of(op)
    if indices.value.tensor is not None and indices.value.tensor.size:
        found = p.ranges[indices.value]
        p.solver.assume(x.sizes[axis], max(found.high + 1, -found.low))
    x = _with_room(p, x, [axis])
    places = p.readable(indices.value, x, axis)
    fills = {
        each + (each > axis) * (indices.rank - 1): fill for each, fill in x.fills.items() if each != axis
    }
    return Padded(
        p.like(op, x.value, places)[0], (*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]), fills
    )


def _covering(p: Padder, x: Padded, indices: Padded, axis: int) -> Padded:
    for other in range(x.rank):
        x = p.with_capacity(
            x, other, max(x.capacities[other], 1 if other == axis else indices.capacities[other])
        )
    return x


@pads("GatherElements")
def gather_elements(op: Op, p: Padder, x: Padded, indices: Padded) -> Padded:
    x = _covering(p, x, indices, axis := axis_of(op))
    return indices.holding(p.like(op, x.value, p.readable(indices.value, x, axis))[0])


def _require_one_length(indices: Padded) -> None:
    require(indices.rank - 1 not in indices.padded_axes, "the length of its index tuples varies")


def _tuples(p: Padder, x: Padded, indices: Padded, first: int) -> tuple[Value, int]:
    """Each made valid, and their length."""
    axes, found = range(first, first + indices.capacities[-1]), p.ranges[indices.value]
    if len(axes) == 1:
        return p.from_the_front(indices.value, x.sizes[first], x.capacities[first]), 1
    value, lasts = indices.value, [x.capacities[axis] - 1 for axis in axes]
    if found.within(0, min(lasts)):
        return value, len(axes)
    value = p.clip(value, -max(lasts) - 1, max(lasts))
    if found.low < 0:
        sizes = p.of_entries([x.sizes[axis] for axis in axes]).value
        value = p.op("Max", p.op("Where", p.op("Less", value, 0), p.add(value, sizes), value), 0)
    return p.op("Min", value, lasts), len(axes)


@pads("GatherND")
def gather_tuples(op: Op, p: Padder, x: Padded, indices: Padded) -> Padded:
    batch = op.attr("batch_dims", 0)
    _require_one_length(indices)
    for axis in range(batch):
        size = p.agreed(x.sizes[axis], indices.sizes[axis])
        x, indices = p.fitted_along(x, axis, size), p.fitted_along(indices, axis, size)
    x = _with_room(p, x, range(batch, batch + indices.capacities[-1]))
    places, length = _tuples(p, x, indices, batch)
    return Padded(p.like(op, x.value, places)[0], (*indices.sizes[:-1], *x.sizes[batch + length :]))


def _scattered(
    op: Op, p: Padder, x: Padded, axis: int, places: Value, true: Value | None, updates: Padded
) -> Padded:
    if true is None:
        return x.holding(p.like(op, x.value, places, updates.value)[0])
    spare = x.capacities[axis]
    target = [spare, *[0] * (static(places.shape)[-1] - 1)] if op.code == "ScatterND" else spare
    roomy = p.with_capacity(x, axis, spare + 1)
    (value,) = p.like(op, roomy.value, p.where(true, places, target), updates.value)
    return x.holding(p.slice(value, axis, 0, spare))


@pads("ScatterElements")
def scatter_elements(op: Op, p: Padder, x: Padded, indices: Padded, updates: Padded) -> Padded:
    sizes = [p.agreed(*pair) for pair in zip(indices.sizes, updates.sizes, strict=True)]
    indices, updates = p.fitted(indices, sizes), p.fitted(updates, sizes)
    x = _covering(p, x, indices, axis := axis_of(op))
    places = p.from_the_front(indices.value, x.sizes[axis], x.capacities[axis])
    return _scattered(op, p, x, axis, places, p.inside(indices, range(x.rank)), updates)


@pads("ScatterND")
def scatter_tuples(op: Op, p: Padder, x: Padded, indices: Padded, updates: Padded) -> Padded:
    _require_one_length(indices)
    length, outer = indices.capacities[-1], indices.rank - 1
    sizes = [
        p.agreed(*pair) for pair in zip((*indices.sizes[:-1], *x.sizes[length:]), updates.sizes, strict=True)
    ]
    indices, updates = p.fitted(indices, [*sizes[:outer], length]), p.fitted(updates, sizes)
    x = _with_room(p, p.fitted(x, [*x.sizes[:length], *sizes[outer:]]), range(length))
    return _scattered(op, p, x, 0, _tuples(p, x, indices, 0)[0], p.inside(indices, range(outer)), updates)
