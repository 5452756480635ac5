"""Ops that give the same elements another shape or order, and those that tell a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ...errors import require
from ...graph import Op, Value
from ...ops.views import permutation
from ...parameters import integers, normal_axis
from ...shapes.sizes import Size, exact_quotient, volume
from ..emitter import zero_of
from ..padder import Padder
from ..values import Fill, Held, Padded, pads


@pads("Identity")
def identity(op: Op, p: Padder, x: Held) -> Held:
    return x


@pads("Shape")
def shape(op: Op, p: Padder, x: Padded) -> Padded:
    return p.of_entries(x.sizes[op.attr("start", 0) : op.attr("end")])


@pads("Size")
def size(op: Op, p: Padder, x: Padded) -> Padded:
    return p.of_entries(volume(x.sizes))


def _rearranged(x: Padded, value: Value, sources: Sequence[int | None]) -> Padded:
    """Each axis of the result is one of the operand, or a new one of size 1."""
    sizes = tuple(1 if each is None else x.sizes[each] for each in sources)
    return Padded(
        value,
        sizes,
        {axis: x.fills[each] for axis, each in enumerate(sources) if each is not None and each in x.fills},
    )


def transposed(p: Padder, x: Padded, perm: Sequence[int]) -> Padded:
    return x if list(perm) == sorted(perm) else _rearranged(x, p.op("Transpose", x.value, perm=perm), perm)


@pads("Transpose")
def transpose(op: Op, p: Padder, x: Padded) -> Padded:
    return transposed(p, x, permutation(op))


def unsqueezed(p: Padder, x: Padded, axes: Sequence[int]) -> Padded:
    rank, old = x.rank + len(axes), iter(range(x.rank))
    added = {normal_axis(axis, rank) for axis in axes}
    sources = [None if axis in added else next(old) for axis in range(rank)]
    return _rearranged(
        x, p.reshape(x.value, [1 if each is None else x.capacities[each] for each in sources]), sources
    )


@pads("Unsqueeze")
def unsqueeze(op: Op, p: Padder, x: Padded, *_: Padded) -> Padded:
    return unsqueezed(p, x, integers(op, "axes"))


def squeezed(p: Padder, x: Padded, axes: Sequence[int]) -> Padded:
    for axis in axes:
        x = p.with_capacity(x, axis, 1)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return _rearranged(x, p.reshape(x.value, [x.capacities[axis] for axis in kept]), kept)


@pads("Squeeze")
def squeeze(op: Op, p: Padder, x: Padded, *_: Padded | None) -> Padded:
    if not (axes := [normal_axis(axis, x.rank) for axis in integers(op, "axes")]):
        ones = [p.solver.equal(each, 1) for each in x.sizes]
        require(all(isinstance(each, int) for each in ones), "the rank of its result depends on a size")
        axes = [axis for axis, one in enumerate(ones) if one]
    for axis in axes:
        p.agreed(x.sizes[axis], 1)
    return squeezed(p, x, axes)


@pads("Flatten")
def flatten(op: Op, p: Padder, x: Padded) -> Padded:
    axis = op.attr("axis")
    return reshaped(p, x, [volume(x.sizes[:axis]), volume(x.sizes[axis:])])


@pads("Reshape")
def reshape(op: Op, p: Padder, x: Padded, shape: Padded) -> Padded:
    s, total, copies = p.solver, volume(x.sizes), not op.attr("allowzero")
    wanted = [x.sizes[axis] if each == 0 and copies else each for axis, each in enumerate(p.listed(shape))]
    for each in wanted:
        require(
            each == -1 or -1 in wanted or s.equal(each, -1) == 0 or s.low(each) < -1,
            "a size is -1 only at times",
        )
    wanted = [each if each == -1 else s.greatest(each, 0) for each in wanted]
    # An entry that turns out to be 0 copies a size too. The tensor is then empty, so only the sizes differ.
    exact = [
        s.select(s.equal(each, 0), x.sizes[axis], each) if copies and axis < x.rank else each
        for axis, each in enumerate(wanted)
    ]
    if -1 in wanted:
        axis, part, exact_part = wanted.index(-1), -volume(wanted), -volume(exact)
        wanted[axis] = s.quotient(total, part)
        exact[axis] = s.select(s.equal(part, exact_part), wanted[axis], 0)
    s.assume(volume(exact) - total, 0, 0)
    moved = reshaped(p, x, wanted)
    return moved if all(map(s.same, wanted, exact)) else Padded(moved.value, tuple(exact))


class _Group(NamedTuple):
    """Axes of the operand and of the result that hold the same elements."""

    source: list[int]
    target: list[int]


def _groups(p: Padder, source: Sequence[Size], target: Sequence[Size]) -> list[_Group]:
    mine, theirs = ([axis for axis, each in enumerate(side) if each != 1] for side in (source, target))
    groups, done = [], (0, 0)
    for i in range(1, len(mine)):
        so_far = volume(source[: mine[i - 1] + 1])
        ends = (
            j
            for j in range(done[1] + 1, len(theirs))
            if p.solver.same(so_far, volume(target[: theirs[j - 1] + 1]))
        )
        if (j := next(ends, None)) is not None:
            groups.append(_Group(mine[done[0] : i], theirs[done[1] : j]))
            done = (i, j)
    return [*groups, _Group(mine[done[0] :], theirs[done[1] :])]


def reshaped(p: Padder, x: Padded, sizes: Sequence[Size]) -> Padded:
    """It is free while each padded axis leads its group. Otherwise the group is gathered by true positions."""
    s = p.solver
    if 0 in x.capacities or 0 in (capacities := list(map(p.capacity, sizes))):
        return Padded(p.full(list(map(p.capacity, sizes)), zero_of(x.dtype), x.dtype), tuple(sizes))
    with s.scope():  # in an empty tensor nothing has to be in its place
        for each in (*x.sizes, *sizes):
            s.assume(each, 1)
        full, target = p.fitted(x), [s.simplest(each) for each in sizes]
        groups = _groups(p, full.sizes, target)
        value, moved = _regrouped(p, full, target, groups)
        result = Padded(p.reshape(value, list(map(p.capacity, target))), tuple(sizes))
    fills: dict[int, Fill] = {}
    for group in groups:
        if group not in moved and group.source and group.target and group.source[0] in x.fills:
            if s.same(
                volume(x.sizes[axis] for axis in group.source), volume(sizes[axis] for axis in group.target)
            ):
                fills[group.target[0]] = x.fills[group.source[0]]
    return p.fitted(
        Padded(result.value, result.sizes, fills if list(result.capacities) == capacities else {})
    )


def _static_tail(sizes: Sequence[Size]) -> list[int]:
    tail = takewhile(lambda each: isinstance(each, int), reversed(sizes))
    return [each for each in tail if isinstance(each, int)]


def _without(sizes: Sequence[Size], inner: int) -> list[Size]:
    """The axes outside a run of `inner` elements that stays together."""
    tail = _static_tail(sizes)
    rest = math.prod(tail) // inner
    return [*sizes[: len(sizes) - len(tail)], *([rest] if rest > 1 or len(tail) == len(sizes) else [])]


def _regrouped(
    p: Padder, x: Padded, target: Sequence[Size], groups: Sequence[_Group]
) -> tuple[Value, list[_Group]]:
    value, moved = x.value, []
    lengths = [math.prod(x.capacities[axis] for axis in group.source) for group in groups]
    for number, group in enumerate(groups):
        mine, theirs = [x.sizes[axis] for axis in group.source], [target[axis] for axis in group.target]
        length = math.prod(map(p.capacity, theirs))
        compact = all(isinstance(each, int) for each in (*mine[1:], *theirs[1:]))
        if compact and length == lengths[number]:
            continue
        inner = math.gcd(math.prod(_static_tail(mine)), math.prod(_static_tail(theirs)))
        shape = [
            math.prod(lengths[:number]),
            lengths[number] // inner,
            inner * math.prod(lengths[number + 1 :]),
        ]
        rows = Padded.whole(p.reshape(value, shape))
        if compact:
            value = p.with_capacity(rows, 1, length // inner).value
        else:
            value = p.taken(rows, 1, _places(p, _without(mine, inner), _without(theirs, inner)), 0).value
        lengths[number] = length
        moved.append(group)
    return value, moved


def _places(p: Padder, source: Sequence[Size], target: Sequence[Size]) -> Value:
    """For each element of the padded target, where it is in the padded source."""
    capacities = list(map(p.capacity, target))
    flat = p.iota(capacities[0], len(target) - 1)
    for axis in range(1, len(target)):
        flat = p.add(p.scaled(flat, target[axis]), p.iota(capacities[axis], len(target) - 1 - axis))
    places = flat = p.reshape(flat, [math.prod(capacities)])
    for axis in range(1, len(source)):
        gap = (p.capacity(source[axis]) - source[axis]) * math.prod(map(p.capacity, source[axis + 1 :]))
        if gap != 0:
            places = p.add(places, p.scaled(p.div(flat, p.divisor(volume(source[axis:]))), gap))
    return places


@pads("DepthToSpace")
def depth_to_space(op: Op, p: Padder, x: Padded) -> Padded:
    (batch, depth, *space), block = x.sizes, op.attr("blocksize")
    require(1 not in x.padded_axes, "its channels are padded")
    channels = exact_quotient(depth, block * block) or 0
    return Padded(p.like(op, x.value)[0], (batch, channels, *(each * block for each in space)))


@pads("SpaceToDepth")
def space_to_depth(op: Op, p: Padder, x: Padded) -> Padded:
    (batch, channels, *space), block = x.sizes, op.attr("blocksize")
    require(1 not in x.padded_axes, "its channels are padded")
    blocks = [p.solver.quotient(each, block) for each in space]
    x = p.fitted(
        x, [batch, channels, *(p.agreed(n * block, each) for n, each in zip(blocks, space, strict=True))]
    )
    return Padded(p.like(op, x.value)[0], (batch, channels * block * block, *blocks))
