"""Fits the axes that an op tells apart into the shapes that a target allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

from onnxlower.backend import Cause, Layout
from onnxlower.ir import Declined, Dim, Shape, Trait, Value, product

from ...engine import Builder
from .views import refine

Made = TypeVar("Made", Value, list[Value])


class Placement(NamedTuple):
    """A shape in which each segment, a run of the op's axes, is a run of axes again."""

    shape: Shape
    axes: tuple[tuple[int, ...], ...]  # for each segment

    def axis(self, segment: int) -> int:
        return self.axes[segment][0]

    def resized(self, sizes: dict[int, Dim]) -> Shape:
        """The shape with other sizes for some segments. One of several axes can only become 1."""
        shape = list(self.shape)
        for segment, size in sizes.items():
            for axis in self.axes[segment]:
                shape[axis] = size
        return tuple(shape)


def layout_of(b: Builder) -> Layout:
    """The target's layout, with the ranks that it has just asked of the op's first operand."""
    layout = b.handler.layout if b.handler else Layout()
    if (op := b.root) is None or not b.is_legalising:
        return layout
    first = {op.kind.operand(0).role, op.kind.result(0).role}
    if op.has(Trait.CONTRACTS):
        first.add(op.kind.operand(1).role)
    for each in b.refusals:
        if (
            each.cause is Cause.LAYOUT
            and each.role in first
            and each.axis is None
            and isinstance(each.limit, tuple)
        ):
            low, high = max(each.limit[0], layout.min_rank), min(each.limit[1], layout.ranks[1])
            if (low, high) != layout.ranks:
                layout = replace(layout, min_rank=int(low), max_rank=None if math.isinf(high) else int(high))
        elif each.cause is Cause.LAYOUT and each.role in first and (each.axis, each.limit) == (0, (0, 1)):
            layout = replace(layout, leading="one")
    return layout


def free_axes(layout: Layout) -> int:
    return (layout.max_rank or 64) - (layout.leading != "free")


def _fitted(segments: Sequence[Dim], whole: Collection[int], shape: Shape) -> Placement | None:
    digits = refine(segments, shape)
    if digits is None or len(digits) != sum(size != 1 for size in shape):
        return None
    axes = [tuple(axis for _, mine, axis in digits if mine == segment) for segment in range(len(segments))]
    for segment in sorted(whole):
        if segments[segment] == 1:  # it needs an axis of its own between its neighbours
            before = max((axis for each in axes[:segment] for axis in each), default=-1)
            after = min((axis for each in axes[segment + 1 :] for axis in each), default=len(shape))
            rest = sum(
                segments[later] == 1 and not any(axes[segment + 1 : later])
                for later in whole
                if later > segment
            )
            axes[segment] = tuple(range(before + 1, after - rest))[-1:]
        if len(axes[segment]) != 1:
            return None
    return Placement(shape, tuple(axes))


def _factors(size: Dim, limit: int | None) -> list[Dim]:
    if limit is None or not isinstance(size, int) or size <= limit:
        return [size]
    inner = next(each for each in range(limit, 0, -1) if size % each == 0)
    return [size] if inner == 1 else [*_factors(size // inner, limit), inner]


def placements(
    layout: Layout, segments: Sequence[Dim], whole: Collection[int] = (), like: Sequence[Shape] = ()
) -> Iterator[Placement]:
    """Allowed shapes, best first. Segments in `whole` stay one axis; `like` are shapes to reuse."""
    if 0 in segments:
        raise Declined("the tensor is empty")
    lead = int(layout.leading != "free")

    def framed(dims: Sequence[Dim], lead: int, at_front: bool) -> Shape:
        ones: Shape = (1,) * max(0, layout.min_rank - len(dims) - lead)
        return (1,) * lead + (ones + tuple(dims) if at_front else tuple(dims) + ones)

    merged = [
        factor
        for segment, size in enumerate(segments)
        if size != 1 or segment in whole
        for factor in ([size] if segment in whole else _factors(size, layout.max_dim))
    ]
    shapes = [*like, *(framed([size for size in each if size != 1], lead, True) for each in like[-1:])]
    shapes += [framed(merged, lead, True), framed(merged, lead, False)]
    if layout.leading == "batch":
        shapes.append(framed(merged, 0, False))
    for shape in dict.fromkeys(shapes):
        if layout.refusal("", shape) is None and (found := _fitted(segments, whole, shape)):
            if not (layout.leading == "one" and any(found.axis(segment) == 0 for segment in whole)):
                yield found


@lru_cache(maxsize=4096)
def _remembered(
    layout: Layout, segments: Shape, whole: tuple[int, ...], like: tuple[Shape, ...]
) -> list[Placement]:
    return list(placements(layout, segments, whole, like))


def placed(
    b: Builder,
    value: Value,
    segments: Sequence[Dim],
    whole: Collection[int],
    build: Callable[[Placement], Made],
) -> Made | None:
    """Build an op in the first placement that the target accepts. The layout of `value` is preferred."""
    like = [shape for each in (b.unreshaped(value), value) if (shape := each.known_shape) is not None]
    for placement in _remembered(layout_of(b), tuple(segments), tuple(whole), tuple(like)):
        made = build(placement)
        if b.accepts(made if isinstance(made, Value) else made[0], Cause.LAYOUT):
            return made
    return None


def around(shape: Shape, first: int, last: int | None = None) -> list[Dim]:
    """The segments before, from `first` to `last`, and after."""
    last = first if last is None else last
    return [product(shape[:first]), product(shape[first : last + 1]), product(shape[last + 1 :])]


def no_room() -> Declined:
    return Declined("its axes do not fit the ranks and dimensions that the target allows")


def estimated(shape: Sequence[Dim]) -> int:
    """An element count for comparing costs."""
    return math.prod(dim if isinstance(dim, int) else 8 * dim.coefficient for dim in shape)


def with_trailing(place: Placement, count: int) -> Shape:
    """The placed shape with its last `count` segments on the very last axes."""
    axes = [each[0] for each in place.axes[-count:]]
    others = [size for axis, size in enumerate(place.shape) if axis not in axes]
    return (*others, *(place.shape[axis] for axis in axes))
