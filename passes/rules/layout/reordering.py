"""How one op is done with the elements of its operands and results in another order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnxlower.ir import (
    FLOAT,
    Dim,
    Op,
    Trait,
    Value,
    axis_of,
    data_operands,
    has_static_shape,
    reduced_axes,
    slices,
    softmax_axes,
    static,
)

from ...engine import Builder
from .elementwise import POINTWISE, applied
from .views import View, regrouped, traced

# A port is the slot of an operand, or RESULT - i for result i.
RESULT = -1
# What a spelled-out LayerNormalization reads and writes beyond the op itself, in sizes of its operand.
_SPELLED_NORM_TRAFFIC = 10
# Each piece of a Split or Concat may need a Reshape, as the steps of an unrolled loop would.
_MAX_PIECES = 9
SPELLED_WITH = ("Conv", "Add", "Sub", "Mul", "Sqrt", "Reciprocal")


class Reordering(NamedTuple):
    views: dict[int, View]  # by port, for those that are not in order
    make: Callable[[Builder, list[Value]], Sequence[Value]]  # shapes do not matter, on either side
    traffic: int = 0  # what it adds, in sizes of its first operand
    spelled: bool = False  # whether it computes in another way


def _count(dims: Sequence[Dim]) -> int:
    return math.prod(static(dims))


def at_port(op: Op, port: int) -> Value:
    value = op.inputs[port] if port > RESULT else op.outputs[RESULT - port]
    assert value is not None
    return value


def viewed(b: Builder, value: Value, view: View) -> Value:
    """The elements in the order of `view`, straight from the source of the views that made the value."""
    source, earlier, _ = traced(b, value)
    source, whole = (source, both) if (both := earlier.then(view)) is not None else (value, view)
    return b.transpose(b.reshape(source, whole.digits), whole.perm) if whole.moves else source


def _is_static_and_filled(value: Value | None) -> bool:
    return value is not None and has_static_shape(value) and 0 not in value.shape


def reordered(op: Op, port: int, wish: View, may_spell: bool) -> Reordering | None:
    """The way to do the op that comes nearest to having `wish` at a port."""
    if not op.kind.standard or not all(map(_is_static_and_filled, (*op.inputs, *op.outputs))):
        return None
    if not wish.moves:
        return unchanged(op)
    code, found = op.kind.code, None
    if code in POINTWISE and not op.has(Trait.QUANTIZES) and len(op.outputs) == 1:
        found = _pointwise(op, port, wish)
    elif code in ("Slice", "Split", "Concat") or (op.has(Trait.REDUCES) and may_spell):
        found = _along_other_axes(op, port, wish)
    elif code == "MatMul":
        found = _other_batch_order(op, port, wish)
    elif code == "Conv":
        found = _other_pixel_order(op, port, wish)
    elif len(op.outputs) == 1 and (length := _row_length(op)) and port in (0, RESULT):
        found = _spelled_across(op, port, wish, length) if may_spell else None
        found = found or _other_row_order(op, port, wish, length)
    return found and found._replace(views={port: view for port, view in found.views.items() if view.moves})


def unchanged(op: Op, views: dict[int, View] | None = None) -> Reordering:
    """The same op in the same shapes."""

    def make(b: Builder, operands: list[Value]) -> list[Value]:
        shaped = [
            new and old and b.reshape(new, old.shape) for new, old in zip(operands, op.inputs, strict=True)
        ]
        return b.like(op, *shaped)

    return Reordering(views or {}, make)


def _pointwise(op: Op, port: int, wish: View) -> Reordering | None:
    full, data = op.output.shape, data_operands(op)
    if port >= len(data) or _count(at_port(op, port).shape) != _count(full):
        return None
    # The digits may have to be finer, for an operand that broadcasts along part of one.
    coarse = all(regrouped(each.shape, full, wish.digits) for each in data)
    digits, perm = wish if coarse else wish.split_by(full) or wish
    shapes = [shape for each in data if (shape := regrouped(each.shape, full, digits))]
    if len(shapes) < len(data):
        return None

    def make(b: Builder, operands: list[Value]) -> list[Value]:
        shaped = [
            b.reshape(each, [shape[a] for a in perm]) for each, shape in zip(operands, shapes, strict=False)
        ]
        return [applied(b, op, shaped)]

    return Reordering(
        {RESULT: wish} | {slot: View.of(shape, perm) for slot, shape in enumerate(shapes)}, make
    )


def _along_other_axes(op: Op, port: int, wish: View) -> Reordering | None:
    """Whole axes change places, and the op's own axes follow."""
    data = op.operands if op.code == "Concat" else [op.input]
    if (
        port >= len(data)
        or op.output.rank != op.input.rank
        or any(v.tensor is None for v in op.operands[len(data) :])
    ):
        return None
    if len(data) + len(op.outputs) > _MAX_PIECES or (perm := wish.perm_on(at_port(op, port).shape)) is None:
        return None

    def make(b: Builder, operands: list[Value]) -> list[Value]:
        moved = [
            b.reshape(new, [old.shape[a] for a in perm]) for new, old in zip(operands, data, strict=False)
        ]
        if op.code == "Slice":
            return [b.slices(moved[0], {perm.index(axis): each for axis, each in slices(op).items()})]
        if op.has(Trait.REDUCES):
            return [b.reduce(op.code, moved[0], [perm.index(axis) for axis in reduced_axes(op)])]
        return b.like(op, *moved, *op.inputs[len(data) :], axis=perm.index(axis_of(op)))

    if op.has(Trait.REDUCES) and not reduced_axes(op):
        return None
    ports = [*range(len(data)), *range(RESULT, RESULT - len(op.outputs), -1)]
    views = {each: View.of(at_port(op, each).shape, perm) for each in ports}
    return Reordering(views, make, spelled=op.has(Trait.REDUCES))


def _order_of(wish: View, sizes: tuple[int, int], which: int) -> View | None:
    """The order in which the wish has the digits of one of two segments."""
    if (split := wish.split_by(sizes)) is None:
        return None
    digits, perm = split
    count = next(n for n in range(len(digits) + 1) if _count(digits[:n]) == sizes[0])
    own = range(count, len(digits)) if which else range(count)
    return View.of([digits[i] for i in own], [i - own.start for i in perm if i in own])


def _on_rows(order: View, value: Value) -> View:
    """The view that moves the value's rows in this order, each of them whole."""
    rest = _count(value.shape) // _count(order.digits)
    return View.of([*order.digits, rest], [*order.perm, len(order.perm)])


def _with_rows_moved(op: Op, port: int, wish: View, rows: int, ports: Sequence[int]) -> Reordering | None:
    rest = _count(at_port(op, port).shape) // rows
    order = _order_of(wish, (rows, rest), 0)
    return order and unchanged(op, {each: _on_rows(order, at_port(op, each)) for each in ports})


def _other_batch_order(op: Op, port: int, wish: View) -> Reordering | None:
    left, right = op.operands
    if min(left.rank, right.rank) < 3 or left.shape[:-2] != right.shape[:-2]:
        return None
    return _with_rows_moved(op, port, wish, _count(left.shape[:-2]), (0, 1, RESULT))


def _other_pixel_order(op: Op, port: int, wish: View) -> Reordering | None:
    """A Conv of one pixel at a time takes them in any order."""
    x, y = op.input.shape, op.output.shape
    pointwise = _count(op.operands[1].shape[2:]) == 1 and x[2:] == y[2:] and not any(op.attr("pads", ()))
    if port > 0 or x[0] != 1 or not pointwise or set(op.attr("strides", ())) - {1}:
        return None
    if (order := _order_of(wish, (_count(at_port(op, port).shape[:2]), _count(x[2:])), 1)) is None:
        return None
    perm = [0, *(axis + 1 for axis in order.perm)]
    return unchanged(
        op, {0: View.of([x[1], *order.digits], perm), RESULT: View.of([y[1], *order.digits], perm)}
    )


def _row_length(op: Op) -> int | None:
    """For an op that treats each row of its operand alike and by itself, how long those are."""
    shape = op.input.shape if op.inputs else ()
    if op.code == "GlobalAveragePool":
        return _count(shape[2:])
    if op.has(Trait.SOFTMAX) and (axes := softmax_axes(op))[-1] == len(shape) - 1:
        return _count(shape[axes[0] :])
    if op.code == "LayerNormalization":
        row = shape[axis_of(op) :]
        alike = all(_count(each.shape) == _count(each.shape[-len(row) :]) for each in op.operands[1:])
        return _count(row) if alike else None
    return None


def _other_row_order(op: Op, port: int, wish: View, length: int) -> Reordering | None:
    return _with_rows_moved(op, port, wish, _count(op.input.shape) // length, (0, RESULT))


def _spelled_across(op: Op, port: int, wish: View, length: int) -> Reordering | None:
    """A mean or a normalisation of rows that have become channels. In less than float32 the squares would overflow."""
    pools, total = op.code == "GlobalAveragePool", _count(op.input.shape)
    if op.has(Trait.SOFTMAX) or op.input.dtype is not FLOAT or (pools and port == RESULT):
        return None
    if any(_count(each.shape) not in (1, length) for each in op.operands[1:]):
        return None
    digits, perm = wish.split_by((total // length, length)) or ((), ())
    if len(digits) < 2 or digits[-1] != length or perm[0] != len(digits) - 1:
        return None

    def make(b: Builder, operands: list[Value]) -> list[Value]:
        x = b.reshape(operands[0], (1, length, total // length, 1))
        shares = b.constant(np.full((1, length, 1, 1), 1 / length), FLOAT)
        mean = b.op("Conv", x, shares)
        if pools:
            return [mean]
        centred = b.sub(x, mean)
        variance = b.op("Conv", b.mul(centred, centred), shares, [op.attr("epsilon")])
        y = b.mul(centred, b.op("Reciprocal", b.op("Sqrt", variance)))
        for code, each in zip(("Mul", "Add"), operands[1:], strict=False):
            y = b.op(code, y, b.reshape(each, (1, _count(each.shape), 1, 1)))
        return [y]

    result = View.of([*digits[:-1], 1], perm) if pools else wish
    return Reordering({0: wish, RESULT: result}, make, 0 if pools else _SPELLED_NORM_TRAFFIC, spelled=True)
