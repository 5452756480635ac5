"""Comparisons, logic, selection and the operators on bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..definition import Statement, Trait, VersionStep
from ..drawing import Draw, Instance
from ..errors import NeedsOpset
from ..graph import Op
from ..intervals import Lookup, Range, add, exactly, extreme, multiply, negate, truth, union, whole
from ..payloads import Array
from ..shapes import contents
from ..shapes.contents import Entry
from .elementwise import binary, broadcast_pair, on_values, one_operand, unary


def _order(flipped: bool, weak: bool) -> Callable[[Op, Lookup], Range]:
    def transfer(op: Op, of: Lookup) -> Range:
        a, b = map(of, op.operands[:: -1 if flipped else 1])
        ordered = not (a.may_be_nan or b.may_be_nan)
        if weak:
            return truth(ordered and a.low >= b.high, a.high < b.low)
        return truth(ordered and a.low > b.high, a.high <= b.low)

    return transfer


def _equality_range(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands)
    ordered = not (a.may_be_nan or b.may_be_nan)
    return truth(ordered and a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low)


def _equal_entries(left: Entry, right: Entry) -> Entry:
    if left is None or right is None:
        return None
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return left == right
    return None if contents.are_sizes(left, right) else False


binary("Greater", np.greater, Trait.COMPARES, ranges=_order(flipped=False, weak=False))
binary("GreaterOrEqual", np.greater_equal, Trait.COMPARES, ranges=_order(flipped=False, weak=True))
binary("Less", np.less, Trait.COMPARES, ranges=_order(flipped=True, weak=False))
binary("LessOrEqual", np.less_equal, Trait.COMPARES, ranges=_order(flipped=True, weak=True))
binary(
    "Equal",
    np.equal,
    Trait.COMPARES,
    Trait.COMMUTATIVE,
    ranges=_equality_range,
    contents=contents.pointwise(_equal_entries),
)
unary("IsNaN", np.isnan, Trait.EXACT, ranges=lambda op, of: truth(False, not of(op.input).may_be_nan))
unary(
    "IsInf",
    None,
    Trait.EXACT,
    fold=lambda op, x: (
        np.isinf(x) & np.where(x > 0, op.attr("detect_positive"), op.attr("detect_negative")).astype(bool)
    ),
    ranges=lambda op, of: truth(False, not of(op.input).may_be_infinite),
    draw=one_operand(detect_positive=(0, 1), detect_negative=(0, 1)),
)

_LOGIC = (Trait.EXACT, Trait.COMMUTATIVE)
unary("Not", np.logical_not, Trait.EXACT, ranges=lambda op, of: add(exactly(1), negate(of(op.input))))
binary("And", np.logical_and, *_LOGIC, ranges=lambda op, of: multiply(*map(of, op.operands)))
binary("Or", np.logical_or, *_LOGIC, ranges=lambda op, of: extreme(list(map(of, op.operands)), max))
binary("Xor", np.logical_xor, *_LOGIC)


def _choice_range(op: Op, of: Lookup) -> Range:
    condition, chosen, other = op.operands
    test = of(condition)
    return union(of(branch) for branch, bit in ((chosen, 1), (other, 0)) if test.low <= bit <= test.high)


def _choices(d: Draw) -> Instance:
    full = d.shape()
    operands = [d.data(d.broadcastable(full), slot) for slot in range(3)]
    if d.chance(0.4):  # a mask
        fills = (0, 0, -0.0, -np.inf, -1e4) if d.dtype(1).is_float else (0, 1)
        mask, kept, fill = operands[0], operands[1], d.fixed(d.one_of(*fills), 1)
        return d.instance(mask, kept, fill) if d.chance() else d.instance(mask, fill, kept)
    return d.instance(*operands)


binary(
    "Where",
    None,
    Trait.MOVES_DATA,
    fold=on_values(np.where),
    ranges=_choice_range,
    contents=contents.pointwise(
        lambda test, chosen, other: None if test is None else chosen if test else other
    ),
    draw=_choices,
)

_BITS = (Trait.EXACT, Trait.MODULAR)


def _same_width(op: Op, of: Lookup) -> Range:
    """No bit appears above those of the operands."""
    operands = list(map(of, op.operands))
    if op.code == "BitwiseAnd" and (masks := [each.high for each in operands if each.low >= 0]):
        return whole(0, min(masks))
    hull = union(operands)
    span = 1 << int(max(hull.high, -1 - hull.low)).bit_length()
    return whole(-span * (hull.low < 0), span - 1)


def _complement_range(op: Op, of: Lookup) -> Range:
    ones, a = sum(op.input.dtype.bounds), of(op.input)
    return whole(ones - a.high, ones - a.low)


unary("BitwiseNot", np.invert, *_BITS, ranges=_complement_range)
binary("BitwiseAnd", np.bitwise_and, *_BITS, Trait.COMMUTATIVE, ranges=_same_width)
binary("BitwiseOr", np.bitwise_or, *_BITS, Trait.COMMUTATIVE, ranges=_same_width)
binary("BitwiseXor", np.bitwise_xor, *_BITS, Trait.COMMUTATIVE, ranges=_same_width)


def _shifted_range(op: Op, of: Lookup) -> Range:
    a, amount = map(of, op.operands)
    factor = 1 << int(min(max(amount.high, 0), op.input.dtype.bits)) if op.attr("direction") == "LEFT" else 1
    inside = amount.within(0, op.input.dtype.bits - 1)
    least = 1 << int(amount.low) if inside and factor == 1 else 1
    return whole(min(a.low, 0) * factor // least, max(a.high, 0) * factor // least)


def _shifted(op: Op, x: Array, amount: Array) -> Any:
    return np.left_shift(x, amount) if op.attr("direction") == "LEFT" else np.right_shift(x, amount)


def _undefined_shifts(op: Op, x: Array, amount: Array) -> Any:
    return (amount < 0) | ((amount >= op.input.dtype.bits) & (op.kind.version < 28))


def _shift_within_the_word(s: Statement) -> None:
    amount = s.op.operands[1]
    if s.range(amount).high >= amount.dtype.bits:
        raise NeedsOpset("before opset 28, a shift by the whole word is undefined")


def _shifts(d: Draw) -> Instance:
    first, second = broadcast_pair(d)
    most = d.dtype().bits - 1 + 3 * (d.kind.version >= 28)
    return d.instance(
        d.data(first), d.within(second, 0, d.one_of(3, most), 1), direction=d.one_of("LEFT", "RIGHT")
    )


binary(
    "BitShift",
    None,
    Trait.EXACT,
    steps=[VersionStep(28, down=_shift_within_the_word)],
    fold=_shifted,
    ranges=_shifted_range,
    undefined=_undefined_shifts,
    draw=_shifts,
)
