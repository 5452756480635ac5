"""Sequences and optionals, as lists of tensors with a length."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ...dtypes import BOOL
from ...errors import require
from ...graph import Op
from ...parameters import axis_of, normal_axis
from ...shapes.sizes import Size
from ..padder import Padder
from ..values import Held, Listed, Padded, pads
from .control import chosen, shortened, stacked
from .movement import cut, joined
from .views import squeezed


@pads("SequenceEmpty SequenceConstruct Optional")
def construct(op: Op, p: Padder, *items: Held | None) -> Listed:
    given = tuple(each for each in items if each)
    return Listed(given, len(given))


@pads("SequenceLength")
def length(op: Op, p: Padder, x: Listed) -> Padded:
    return p.of_entries(x.length)


@pads("OptionalHasElement")
def has_element(op: Op, p: Padder, x: Held | None = None) -> Padded:
    is_optional = isinstance(x, Listed) and getattr(op.input.type, "kind", "") == "optional"
    return p.of_entries(
        x.length if isinstance(x, Listed) and is_optional else int(x is not None), p.constant(True, BOOL)
    )


@pads("OptionalGetElement")
def element(op: Op, p: Padder, x: Held) -> Held:
    if isinstance(x, Padded) or getattr(op.input.type, "kind", "") != "optional":
        return x
    require(x.items, "its optional is always empty")
    return x.items[0]


def _position(p: Padder, x: Listed, given: Padded | None, default: Size) -> Size:
    if given is None:
        return default
    (place,) = p.listed(given)
    return p.solver.select(p.solver.less(place, 0), place + x.length, place)


@pads("SequenceAt")
def item_at(op: Op, p: Padder, x: Listed, position: Padded) -> Held:
    require(x.items, "its sequence is always empty")
    place, found = _position(p, x, position, 0), x.items[0]
    for number, item in enumerate(x.items[1:], 1):
        found = chosen(p, p.solver.less(place, number), found, item)
    return found


@pads("SequenceInsert")
def insert(op: Op, p: Padder, x: Listed, new: Held, position: Padded | None = None) -> Listed:
    place, s, items = _position(p, x, position, x.length), p.solver, []
    for number, (own, earlier) in enumerate(zip((*x.items, new), (new, *x.items), strict=True)):
        moved = chosen(p, s.less(place, number), earlier, new) if position else new
        items.append(chosen(p, s.less(number, place), own, moved))
    return Listed(tuple(items), x.length + 1)


@pads("SequenceErase")
def erase(op: Op, p: Padder, x: Listed, position: Padded | None = None) -> Listed:
    if position is None:
        return Listed(x.items[:-1], x.length - 1)
    place, pairs = _position(p, x, position, 0), enumerate(zip(x.items, x.items[1:], strict=False))
    return Listed(
        tuple(chosen(p, p.solver.less(number, place), *pair) for number, pair in pairs), x.length - 1
    )


@pads("ConcatFromSequence")
def concat(op: Op, p: Padder, x: Listed) -> Padded:
    s, items = p.solver, [each for each in x.items if isinstance(each, Padded)]
    require(items, "its sequence is always empty")
    s.assume(x.length, 1)
    if op.attr("new_axis"):
        return stacked(p, items, x.length, op.attr("axis"))
    axis, first = normal_axis(op.attr("axis"), items[0].rank), items[0].sizes
    items = [
        p.fitted(each.holding(each.value), [*first[:axis], each.sizes[axis], *first[axis + 1 :]])
        for each in items
    ]
    sizes = [
        shortened(p, s.select(s.less(number, x.length), each.sizes[axis], 0))
        for number, each in enumerate(items)
    ]
    if any(axis in each.padded_axes for each in items):
        items = [each.along(axis, size) for each, size in zip(items, sizes, strict=True)]
    return joined(p, items, axis).along(axis, shortened(p, sum(sizes)))


@pads("SplitToSequence")
def split(op: Op, p: Padder, x: Padded, given: Padded | None = None) -> Listed:
    s, axis = p.solver, axis_of(op)
    whole = x.sizes[axis]
    sizes: Sequence[Size]
    if given is not None and given.rank:
        sizes = [s.clamped(each, 0, whole) for each in p.listed(given)]
        return Listed(
            tuple(
                p.fitted(cut(p, x, axis, *pair))
                for pair in zip(accumulate(sizes, initial=0), sizes, strict=False)
            ),
            len(sizes),
        )
    (chunk,) = p.listed(given) if given else [1]
    count = s.quotient_up(whole, chunk)
    sizes = [
        s.clamped(whole - number * chunk, 0, chunk) if given else 1 for number in range(p.capacity(count))
    ]
    items = [p.fitted(cut(p, x, axis, number * chunk, size)) for number, size in enumerate(sizes)]
    return Listed(
        tuple(each if given or op.attr("keepdims") else squeezed(p, each, [axis]) for each in items), count
    )


@pads("SequenceMap")
def mapped(op: Op, p: Padder, x: Listed, *others: Held) -> list[Listed]:
    rows = []
    for number in range(min(len(each.items) for each in (x, *others) if isinstance(each, Listed))):
        with p.only_if(p.solver.less(number, x.length)):
            rows.append(
                p.body(
                    op.attr("body"),
                    [each.items[number] if isinstance(each, Listed) else each for each in (x, *others)],
                )
            )
    return [Listed(tuple(row[slot] for row in rows), x.length) for slot in range(len(op.outputs))]
