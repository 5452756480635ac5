"""The algebra of Reshape and Transpose chains.

However long, such a chain splits the flat order of its source into digits and permutes them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, TypeVar

from onnxlower.ir import Declined, Dim, Op, Shape, Trait, Value, padded, permutation, product, quotient

from ...engine import Builder

Tag = TypeVar("Tag", bound=Hashable)


def refine(first: Sequence[Dim], second: Sequence[Dim]) -> Sequence[tuple[Dim, int, int]] | None:
    """The digits that both shapes are made of, each with the axis that it is part of in either."""
    return _refined(tuple(first), tuple(second))


@lru_cache(maxsize=4096)
def _refined(first: Shape, second: Shape) -> tuple[tuple[Dim, int, int], ...] | None:
    if 0 in first or 0 in second:
        return None
    left = [(size, axis) for axis, size in enumerate(first) if size != 1][::-1]
    right = [(size, axis) for axis, size in enumerate(second) if size != 1][::-1]
    digits = []
    while left and right:
        (a, i), (b, j) = left.pop(), right.pop()
        if a != b:
            if (rest := quotient(a, b)) is not None:
                left.append((rest, i))
                a = b
            elif (rest := quotient(b, a)) is not None:
                right.append((rest, j))
            else:
                return None
        digits.append((a, i, j))
    return None if left or right else tuple(digits)


def runs(shape: Iterable[Dim], tags: Iterable[Tag]) -> tuple[list[Dim], list[Tag]]:
    """Merge neighbouring axes that have the same tag. Axes of size 1 drop out."""
    pairs = [(size, tag) for size, tag in zip(shape, tags, strict=True) if size != 1]
    merged = [(product(size for size, _ in run), tag) for tag, run in groupby(pairs, lambda pair: pair[1])]
    return [size for size, _ in merged], [tag for _, tag in merged]


@lru_cache(maxsize=4096)
def regrouped(operand: Shape, full: Shape, wanted: Shape) -> Shape | None:
    """The shape of an operand that broadcasts to `full`, once `full` is reshaped to `wanted`."""
    operand = padded(operand, len(full))
    if any(size not in (1, whole) for size, whole in zip(operand, full, strict=True)):
        return None
    sizes, present = runs(full, (size != 1 for size in operand))
    if (digits := refine(sizes, wanted)) is None:
        return None
    found: dict[int, bool] = {}
    for _, run, axis in digits:
        if found.setdefault(axis, present[run]) != present[run]:
            return None
    return tuple(size if found.get(axis) else 1 for axis, size in enumerate(wanted))


class View(NamedTuple):
    """Read a source with the shape `digits`, in the order of `perm`. No two digits could merge."""

    digits: Shape
    perm: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[Dim], perm: Sequence[int]) -> View:
        return View._of(tuple(shape), tuple(perm))

    @staticmethod
    @lru_cache(maxsize=4096)  # the layers of a model repeat the same few views
    def _of(shape: Shape, perm: tuple[int, ...]) -> View:
        rank = {axis: i for i, axis in enumerate(a for a, size in enumerate(shape) if size != 1)}
        blocks: list[list[int]] = []
        for axis in (axis for axis in perm if axis in rank):
            if blocks and rank[blocks[-1][-1]] + 1 == rank[axis]:
                blocks[-1].append(axis)
            else:
                blocks.append([axis])
        order = sorted(blocks)
        return View(
            tuple(product(shape[a] for a in block) for block in order), tuple(map(order.index, blocks))
        )

    @property
    def moves(self) -> bool:
        return len(self.digits) > 1

    @property
    def shape(self) -> Shape:
        return tuple(self.digits[axis] for axis in self.perm)

    @property
    def inverse(self) -> View:
        return View(self.shape, inverted(self.perm))

    def split_by(self, shape: Sequence[Dim]) -> tuple[Shape, tuple[int, ...]] | None:
        """The same view on finer digits, such that each lies within one axis of the source's `shape`."""
        if (digits := refine(self.digits, shape)) is None:
            return None
        perm = tuple(i for axis in self.perm for i, (_, mine, _) in enumerate(digits) if mine == axis)
        return tuple(size for size, _, _ in digits), perm

    def then(self, later: View) -> View | None:
        """Both views as one, if their digits allow it."""
        if not self.moves or not later.moves:
            return self if self.moves else later
        return self._composed(later)

    @lru_cache(maxsize=4096)  # noqa: B019  (a view is a small value)
    def _composed(self, later: View) -> View | None:
        if (digits := refine(self.shape, later.digits)) is None:
            return None
        source = sorted(range(len(digits)), key=lambda i: self.perm[digits[i][1]])
        result = sorted(range(len(digits)), key=lambda i: later.perm.index(digits[i][2]))
        return View.of([digits[i][0] for i in source], [source.index(i) for i in result])

    def perm_on(self, shape: Sequence[Dim]) -> list[int] | None:
        """The permutation of a source of this shape that gives the view, if there is one."""
        digits = refine(self.digits, shape)
        if digits is None or len(digits) != sum(size != 1 for size in shape):
            return None
        moved = iter([axis for digit in self.perm for _, mine, axis in digits if mine == digit])
        return [axis if size == 1 else next(moved) for axis, size in enumerate(shape)]


IN_ORDER = View((), ())


def inverted(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def traced(b: Builder, value: Value, private: bool = False) -> tuple[Value, View, int]:
    """The source of a chain of Reshapes and Transposes, its view, and the Transposes passed.

    With `private`, the trace stops at a value that something else reads.
    """
    view, count = IN_ORDER, 0
    while (op := b.producer(value)) and not (private and b.is_shared(value)):
        if op.code == "Transpose" and op.input.known_shape is not None and 0 not in op.input.shape:
            if (longer := View.of(op.input.shape, permutation(op)).then(view)) is None:
                break
            view, count = longer, count + 1
        elif not op.has(Trait.RESHAPES):
            break
        value = op.input
    return value, view, count


def broadcast_in(b: Builder, operand: Value, full: Shape, digits: Shape, perm: Sequence[int]) -> Value | None:
    """An operand that broadcasts to `full`, for when `full` is split into `digits` and permuted."""
    shape = regrouped(operand.shape, full, digits)
    return None if shape is None else b.transpose(b.reshape(operand, shape), perm)


def axis_in(before: Sequence[Dim], axis: int, after: Sequence[Dim]) -> int:
    """Where an axis is after a Reshape. Declines if it was split or merged."""
    found = [new for _, old, new in refine(before, after) or () if old == axis]
    if len(found) != 1 or after[found[0]] != before[axis]:
        raise Declined(f"axis {axis} does not stay one axis")
    return found[0]


def axis_after(op: Op, axis: int) -> int:
    """Where an axis of the operand is in the result of a Reshape or Transpose."""
    if op.code == "Transpose":
        return permutation(op).index(axis)
    if not op.has(Trait.RESHAPES):
        raise Declined(f"{op.code} does not keep every element")
    return axis_in(op.input.shape, axis, op.output.shape)
