"""A length, height or width changes. Each op keeps its meaning, but a Reshape follows its operand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from onnxlower.ir import Declined, Dialect, Dim, Op, Shape, Trait, product, quotient, require, slices

from .retyping import Retyper


class Resizer(Retyper):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        # For some old sizes that a Reshape merged, and the new product: the new sizes.
        self._merged: dict[tuple[Shape, Dim], set[Shape]] = {}

    def changed(self, old: Op, op: Op) -> list[Op]:
        shapes = old.inputs and old.input.known_shape, op.inputs and op.input.known_shape
        if None not in shapes and shapes[0] != shapes[1]:
            if op.has(Trait.RESHAPES) and old.output.known_shape is not None:
                return [self._following(old, op)]
            if op.code == "Slice":
                _require_no_baked_end(old, op)
        made = self.typed(op)
        if op.has(Trait.BROADCASTS):
            _require_same_broadcast(old, made)
        return [made]

    def _following(self, old: Op, op: Op) -> Op:
        literal = None
        with suppress(Declined):
            literal = self.typed(op)
        said = literal.output.known_shape if literal else None
        shape: list[Dim] = [1] * old.output.rank
        for sources, axes in _groups(old.input.shape, old.output.shape):
            before, after = (tuple(each.input.shape[axis] for axis in sources) for each in (old, op))
            wanted, total = tuple(old.output.shape[axis] for axis in axes), product(after)
            self._merged.setdefault((before, total), set()).add(after)
            known = self._merged.get((wanted, total), set())
            if before == after or len(axes) == 1:
                sizes = wanted if before == after else (total,)
            elif said is not None and product(sizes := tuple(said[axis] for axis in axes)) == total:
                pass  # its own target says how, by a -1 or by reading a shape
            elif len(known) == 1:
                (sizes,) = known
            elif literal and not all(isinstance(dim, int) for dim in (*before, *wanted)):
                return literal
            else:
                raise Declined(
                    f"it turns {list(before)} into {list(wanted)}, and does not say what {list(after)} becomes"
                )
            for axis, size in zip(axes, sizes, strict=True):
                shape[axis] = size
        if literal and (said == tuple(shape) or product(shape) != product(op.input.shape)):
            return literal
        require(product(shape) == product(op.input.shape), "it drops an axis of size 1, which is now larger")
        return self.reshaped(op, tuple(shape))


def _groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements on both sides. Axes of size 1 are in none."""
    left, right = ([axis for axis, size in enumerate(each) if size != 1] for each in (source, target))
    while left and right:
        sources, axes = [left.pop(0)], [right.pop(0)]
        while (ours := product(source[a] for a in sources)) != (theirs := product(target[a] for a in axes)):
            smaller = (
                ours < theirs if isinstance(ours, int) and isinstance(theirs, int) else quotient(theirs, ours)
            )
            if not (left or right):
                break
            sources.append(left.pop(0)) if left and (smaller or not right) else axes.append(right.pop(0))
        yield sources, axes


def _require_no_baked_end(old: Op, op: Op) -> None:
    if all(value.tensor for value in op.operands[1:]):
        for axis, (_, end, _) in slices(op).items():
            before, after = old.input.shape[axis], op.input.shape[axis]
            shorter = isinstance(after, int) and after <= end
            require(
                end != before or shorter,
                f"it ends at {end}, which may or may not mean the whole of axis {axis}",
            )


def _require_same_broadcast(old: Op, op: Op) -> None:
    """An axis that shrinks to 1 would be stretched to fit a constant of the old size."""
    for before, after in zip(old.operands, op.operands, strict=True):
        shapes = (each.known_shape or () for each in (before, old.output, after, op.output))
        for was, whole, size, result in zip(*(shape[::-1] for shape in shapes), strict=False):
            require(
                was != whole or was == 1 or size != 1 or result == 1,
                f"another operand has the old size {was}",
            )
