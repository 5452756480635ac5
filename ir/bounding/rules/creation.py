"""Ops that make a tensor from sizes."""

from __future__ import annotations

from ...dtypes import INT64
from ...graph import Op
from ...ops.creation import fill_of
from ...parameters import normal_axis
from ...shapes.sizes import Size
from ..padder import Padder
from ..values import Padded, pads


@pads("ConstantOfShape")
def constant_of_shape(op: Op, p: Padder, shape: Padded) -> Padded:
    sizes, fill = tuple(p.solver.greatest(each, 0) for each in p.listed(shape)), fill_of(op)
    value = p.full(list(map(p.capacity, sizes)), fill.array(), fill.dtype)
    return Padded(value, sizes, dict.fromkeys(range(len(sizes)), fill.array().item()))


def _steps(p: Padder, start: Padded, limit: Padded, step: Padded) -> Size:
    if not start.dtype.is_float:
        (first,), (last,), (stride,), s = p.listed(start), p.listed(limit), p.listed(step), p.solver
        backward = s.less(stride, 0)
        return s.quotient_up(
            s.select(backward, first - last, last - first), s.select(backward, -stride, stride)
        )
    span = limit if start.value.scalar == 0 else p.apply("Sub", limit, start)
    steps = span if step.value.scalar == 1 else p.apply("Div", span, step)
    return p.listed(p.apply("Cast", p.apply("Ceil", steps), to=INT64))[0]


@pads("Range")
def range_(op: Op, p: Padder, start: Padded, limit: Padded, step: Padded) -> Padded:
    count = p.solver.greatest(_steps(p, start, limit, step), 0)
    value = p.cast(p.iota(p.capacity(count)), start.dtype)
    value = value if step.value.scalar == 1 else p.mul(value, step.value)
    return Padded(value if start.value.scalar == 0 else p.add(value, start.value), (count,))


@pads("OneHot", padded=1)
def one_hot(op: Op, p: Padder, indices: Padded, depth: Padded, values: Padded) -> Padded:
    (size,), axis = p.listed(p.apply("Cast", depth, to=INT64)), normal_axis(op.attr("axis"), indices.rank + 1)
    size, places = p.solver.greatest(size, 0), p.cast(indices.value, INT64)
    capacity = p.capacity(size)
    if not isinstance(size, int) and p.ranges[places].low < 0:
        places = p.clip(places, -capacity - 1, capacity)
        wrapped = p.add(places, p.reshape(p.tensor(size), []))
        wrapped = p.where(p.op("Less", -1, wrapped), wrapped, capacity)
        places = p.op("Where", p.op("Less", places, 0), wrapped, places)
    operands = (
        (indices.value, depth.value)
        if isinstance(size, int) and depth.value.tensor
        else (places, p.constant(capacity, INT64))
    )
    return Padded(
        p.like(op, *operands, values.value)[0], (*indices.sizes[:axis], size, *indices.sizes[axis:])
    )
