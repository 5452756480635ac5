"""Any permutation as a few low-rank Transposes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import combinations, permutations
from operator import itemgetter

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Dim, Op, Value, permutation, quotient

from ...engine import Builder, rule
from .placement import Placement, free_axes, layout_of, no_room, placed
from .views import View

Order = tuple[int, ...]
_SEARCHED_RANK = 6


@rule("Transpose", mends=Cause.LAYOUT)
def factor_transpose(op: Op, b: Builder) -> Value:
    """Merge the axes that move together, and factor what is left."""
    if 0 in op.input.shape:
        return b.reshape(op.input, op.output.shape)
    return b.reshape(permuted(b, op.input, View.of(op.input.shape, permutation(op))), op.output.shape)


def permuted(b: Builder, value: Value, view: View) -> Value:
    """The elements of `value` in the order of `view`, in whatever shape that leaves them."""
    layout = layout_of(b)
    free, source = free_axes(layout), b.unreshaped(value).known_shape
    batch = source[0] if source and layout.leading == "batch" else 1
    while view.moves:
        step = View.of(view.digits, first_step(view.perm, free))
        value = _one_transpose(b, value, step, batch)
        rest = step.inverse.then(view)
        assert rest is not None  # a step only moves whole digits
        view = rest
    return value


def _one_transpose(b: Builder, value: Value, view: View, batch: Dim) -> Value:
    def build(place: Placement) -> Value:
        perm = view.perm_on(place.shape)
        assert perm is not None
        return b.op("Transpose", b.reshape(value, place.shape), perm=perm)

    # A batch that does not move stays an axis: a target that tells it apart is slow to merge it, or cannot.
    if batch != 1 and view.perm[0] == 0 and (rest := quotient(view.digits[0], batch)) is not None:
        if (made := placed(b, value, (batch, rest, *view.digits[1:]), (0,), build)) is not None:
            return made
    if (made := placed(b, value, view.digits, (), build)) is None:
        raise no_room()
    return made


def _steps(count: int, free: int) -> Iterator[Order]:
    """The orders that one Transpose of at most `free` axes can give, cheapest first."""
    found = []
    for blocks in range(2, free + 1):
        for cuts in combinations(range(1, count), blocks - 1):
            ends = (0, *cuts, count)
            for order in permutations(range(blocks)):
                found.append(tuple(i for block in order for i in range(ends[block], ends[block + 1])))
    # A step that leaves the last digit in place copies rows rather than elements.
    return iter(sorted(dict.fromkeys(found), key=lambda step: step[-1] != count - 1))


@cache
def _first_steps(count: int, free: int) -> dict[Order, Order]:
    """For every order that can be reached, the first step of a shortest way to it."""
    steps = list(_steps(count, free))
    first = {step: step for step in steps}
    frontier, taken = steps, [itemgetter(*step) for step in steps]
    while frontier:
        reached = {}
        for order in frontier:
            for step in taken:
                if (after := step(order)) not in first:
                    first[after] = reached[after] = first[order]
        frontier = list(reached)
    return first


def first_step(perm: Order, free: int) -> Order:
    if len(perm) <= free:
        return perm
    if free < 3:
        raise Declined("a general permutation needs three free axes")
    if len(perm) <= _SEARCHED_RANK:
        return _first_steps(len(perm), free)[perm]
    # Too many to search. Bring two digits together that belong together, so that they merge.
    last = len(perm) - 1
    if perm[last] != last:
        moved = perm[perm.index(last) + 1]
        return (*range(moved), *range(moved + 1, len(perm)), moved)
    if perm[0] != 0:
        moved = perm[perm.index(0) - 1]
        return (moved, *range(moved), *range(moved + 1, len(perm)))
    cut = perm[1]  # both ends are in place: move the tail that should follow the first digit
    return (0, *range(cut, len(perm)), *range(1, cut))
