"""Ops that read an image between its pixels. They clamp and reflect at the true edge."""

from __future__ import annotations

import numpy as np

from ...dims import static
from ...dtypes import FLOAT, INT64
from ...errors import require
from ...graph import Op, Value
from ...ops.sampling import resized_axes
from ...shapes.sizes import Size, exact_quotient
from ..padder import Padder
from ..values import Padded, pads
from .movement import cut

_MODE = "coordinate_transformation_mode"
# With these, where an element of the result lies depends on the scale, and not on the sizes.
_BY_SCALE = ("half_pixel", "pytorch_half_pixel", "asymmetric")


def _real(p: Padder, size: Size) -> Value:
    return p.cast(p.tensor(size), FLOAT)


def _by_scales(p: Padder, x: Padded, axes: list[int], scales: Padded) -> dict[int, tuple[Size, Value]]:
    found = {}
    for i, axis in enumerate(axes):
        scale = p.apply("Slice", scales, starts=[i], ends=[i + 1])
        if (number := scale.value.scalar) is not None and float(number).is_integer():
            found[axis] = (x.sizes[axis] * int(number), scale.value)
        else:
            scaled = p.apply("Mul", p.apply("Cast", p.of_entries([x.sizes[axis]]), to=FLOAT), scale)
            found[axis] = (p.solver.greatest(p.listed(p.apply("Cast", scaled, to=INT64))[0], 0), scale.value)
    return found


def _by_sizes(p: Padder, x: Padded, axes: list[int], sizes: Padded) -> dict[int, tuple[Size, Value]]:
    found = {}
    for axis, given in zip(axes, p.listed(sizes), strict=True):
        size = p.solver.greatest(given, 0)
        factor = 1 if p.solver.same(size, x.sizes[axis]) else exact_quotient(size, x.sizes[axis])
        if isinstance(factor, int):
            found[axis] = (size, p.constant([factor], FLOAT))
        else:
            found[axis] = (size, p.div(*(p.cast(p.divisor(each), FLOAT) for each in (size, x.sizes[axis]))))
    return found


@pads("Resize", padded=1)
def resize(
    op: Op,
    p: Padder,
    x: Padded,
    _: Padded | None = None,
    scales: Padded | None = None,
    sizes: Padded | None = None,
) -> Padded:
    require(op.attr(_MODE) != "tf_crop_and_resize", "it crops")
    if sizes is not None and sizes.sizes != (0,):
        require(op.attr("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
        plans = _by_sizes(p, x, resized_axes(op), sizes)
    else:
        assert scales is not None
        plans = _by_scales(p, x, resized_axes(op), scales)
    plans = {axis: (size, scale) for axis, (size, scale) in plans.items() if scale.scalar != 1}
    result = [plans[axis][0] if axis in plans else size for axis, size in enumerate(x.sizes)]
    if all(_is_fixed(op, p, x, axis, *plan) for axis, plan in plans.items()):
        return Padded(_resized_whole(op, p, x, plans), tuple(result))
    require(
        not op.attr("antialias") and not op.attr("exclude_outside"),
        "it leaves out what lies beyond a padded edge",
    )
    for axis, (size, scale) in plans.items():
        x = _interpolated(op, p, x, axis, size, _coordinates(op, p, x.sizes[axis], size, scale))
    return x


def _is_fixed(op: Op, p: Padder, x: Padded, axis: int, size: Size, scale: Value) -> bool:
    if scale.scalar is None or axis not in x.padded_axes:
        return scale.scalar is not None
    lone = op.attr(_MODE) == "pytorch_half_pixel" and p.solver.low(size) <= 1 and scale.scalar < 1
    return op.attr(_MODE) in _BY_SCALE and not (lone or op.attr("antialias") or op.attr("exclude_outside"))


def _resized_whole(op: Op, p: Padder, x: Padded, plans: dict[int, tuple[Size, Value]]) -> Value:
    factors = [plans[axis][1].scalar if axis in plans else 1 for axis in range(x.rank)]
    modes = (op.attr(_MODE), op.attr("nearest_mode"))
    inward = modes == ("asymmetric", "floor") or (modes[0] != "asymmetric" and modes[1].startswith("round"))
    for axis in set(plans).intersection(x.padded_axes):
        if not (op.attr("mode") == "nearest" and inward):
            x = p.repeating_the_edge(x, axis, x.sizes[axis])
    changes = dict.fromkeys(op.attrs.keys() & {"axes", "keep_aspect_ratio_policy"})
    if (given := op.optional(3)) and given.shape != (0,):
        shape = [
            p.capacity(plans[axis][0]) if axis in plans else each for axis, each in enumerate(x.capacities)
        ]
        return p.like(op, x.value, None, None, p.constant(shape, INT64), **changes)[0]
    return p.like(op, x.value, None, p.constant(factors, FLOAT), **changes)[0]


def _coordinates(op: Op, p: Padder, size: Size, length: Size, scale: Value) -> Value:
    """Of each element of the result, in float32 as runtimes have them."""
    mode, steps = op.attr(_MODE), p.cast(p.iota(p.capacity(length)), FLOAT)
    if mode == "align_corners":
        return p.div(p.mul(steps, _real(p, size - 1)), p.cast(p.divisor(length - 1), FLOAT))
    if mode == "asymmetric":
        return p.div(steps, scale)
    centres = p.div(p.add(steps, 0.5), scale)
    if mode == "half_pixel_symmetric":
        kept = p.div(_real(p, length), p.mul(scale, p.cast(p.divisor(size), FLOAT)))
        centres = p.add(p.mul(p.mul(_real(p, size), 0.5), p.sub(1, kept)), centres)
    found = p.sub(centres, 0.5)
    return p.mul(found, _real(p, p.solver.less(1, length))) if mode == "pytorch_half_pixel" else found


def _cubic_weights(p: Padder, t: Value, a: float) -> list[Value]:
    rows = [(a, -2 * a, a, 0), (a + 2, -a - 3, 0, 1), (-a - 2, 2 * a + 3, -a, 0), (-a, a, 0, 0)]
    return [p.add(p.mul(p.add(p.mul(p.add(p.mul(t, c3), c2), t), c1), t), c0) for c3, c2, c1, c0 in rows]


def _interpolated(op: Op, p: Padder, x: Padded, axis: int, length: Size, places: Value) -> Padded:
    last = p.tensor(x.sizes[axis] - 1)
    places = p.op("Clip", places, min=-2, max=x.capacities[axis] + 1)

    def at(whole: Value, offset: int = 0) -> Padded:
        return p.taken(x, axis, p.op("Min", p.shifted(p.cast(whole, INT64), offset), last), length)

    if op.attr("mode") == "nearest":
        code, shift = {
            "floor": ("Floor", 0),
            "ceil": ("Ceil", 0),
            "round_prefer_floor": ("Ceil", -0.5),
            "round_prefer_ceil": ("Floor", 0.5),
        }[op.attr("nearest_mode")]
        return at(p.op(code, p.add(places, shift)))
    require(x.dtype.is_float, "runtimes differ in how they round between integers")
    below = p.op("Floor", places)
    t = p.reshape(p.sub(places, below), [p.capacity(length), *[1] * (x.rank - 1 - axis)])
    cubic = op.attr("mode") == "cubic"
    weights = _cubic_weights(p, t, op.attr("cubic_coeff_a")) if cubic else [p.sub(1, t), t]
    first, *others = (
        p.mul(at(below, i - cubic).value, p.cast(each, x.dtype)) for i, each in enumerate(weights)
    )
    for each in others:
        first = p.add(first, each)
    return Padded(first, x.along(axis, length).sizes)


@pads("GridSample")
def grid_sample(op: Op, p: Padder, x: Padded, grid: Padded) -> Padded:
    """The grid is scaled from the true size to the capacity, and the image continued beyond its true edge."""
    batch, count = p.agreed(x.sizes[0], grid.sizes[0]), x.rank - 2
    x, grid = p.fitted_along(x, 0, batch), p.fitted(grid, [batch, *grid.sizes[1:-1], count])
    value = grid.value
    if any(axis >= 2 for axis in x.padded_axes):
        columns = []
        for axis in reversed(range(2, x.rank)):
            column = cut(p, grid, grid.rank - 1, x.rank - 1 - axis, 1).value
            if axis in x.padded_axes:
                x = _continued(op, p, x, axis)
                column = _rescaled(op, p, column, x.sizes[axis], x.capacities[axis])
            columns.append(column)
        value = p.op("Concat", *columns, axis=-1)
    return Padded(p.like(op, x.value, value)[0], (batch, x.sizes[1], *grid.sizes[1:-1]))


def _continued(op: Op, p: Padder, x: Padded, axis: int) -> Padded:
    size, mode, capacity = x.sizes[axis], op.attr("padding_mode"), max(x.capacities[axis], 2)
    if mode == "zeros":
        return p.masked(p.with_capacity(x, axis, capacity), [axis])
    if mode == "border":
        return p.repeating_the_edge(x, axis, size, capacity)
    require("cubic" not in op.attr("mode"), "its cubic taps are reflected at a padded edge")
    return p.repeating_the_edge(x, axis, size, capacity)


def _rescaled(op: Op, p: Padder, column: Value, size: Size, capacity: int) -> Value:
    aligned, dtype = int(bool(op.attr("align_corners"))), column.dtype
    if op.attr("padding_mode") == "reflection":
        turns = p.op("Floor", p.mul(p.add(column, 1), 0.25))
        column = p.sub(1, p.op("Abs", p.sub(p.sub(column, p.mul(turns, 4)), 1)))
    extent = p.cast(p.tensor(size - aligned), dtype)
    pixels = p.mul(p.sub(p.mul(p.add(column, 1), extent), 1 - aligned), 0.5)
    if op.attr("mode") == "nearest":
        pixels = p.op("Round", pixels)
    step = 2 / (capacity - aligned)
    return p.add(p.mul(pixels, step), np.float64(-1 if aligned else step / 2 - 1))


@pads("RoiAlign")
def roi_align(op: Op, p: Padder, x: Padded, boxes: Padded, items: Padded) -> Padded:
    require(not any(axis >= 2 for axis in x.padded_axes), "its image is padded")
    count = p.agreed(boxes.sizes[0], items.sizes[0])
    boxes, items = p.fitted(boxes, [count, 4]), p.fitted(items, [count])
    corners = boxes.value if op.attr("sampling_ratio") > 0 else p.harmless(boxes, 0)
    (value,) = p.like(op, x.value, corners, p.clip(items.value, 0, x.capacities[0] - 1))
    return Padded(value, (count, x.sizes[1], *static(value.shape)[2:]))
