"""Which ops the legaliser takes to be alike. Memory only saves work, as every rule checks its own facts again."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable, Hashable
from typing import Any

from onnxlower.backend import Cause, Refusal, form_of
from onnxlower.ir import Op, Trait, Value, element_dtype

from .transaction import Transaction

# Rules care about a bound only by which of the types can hold it.
_TELLING_BOUNDS = (0, 1, 2**7, 2**8, 2**11, 2**15, 2**16, 2**23, 2**24, 2**31, 2**53, 2**63, 1e38)


def rough_form(op: Op, refusals: list[Refusal], is_constant: Callable[[Value], bool]) -> Hashable:
    """How an elementwise op is made from others depends neither on its shape nor on just any constant."""
    if not op.has(Trait.ELEMENTWISE) or any(each.cause not in (Cause.OP, Cause.DTYPE) for each in refusals):
        return form_of(op, is_constant)
    operands = [v and (element_dtype(v.type), v.tensor is None, _telling(v.scalar)) for v in op.inputs]
    ranks = [len(value.known_shape or ()) for value in op.operands]
    return op.kind, op.attrs.key, *operands, *ranks


def rough_ranges(op: Op, transaction: Transaction) -> Hashable:
    ranges = [transaction.range(value) for value in op.operands if value.tensor is None]
    return tuple(
        (
            bisect(_TELLING_BOUNDS, -each.low),
            bisect(_TELLING_BOUNDS, each.high),
            each.may_be_infinite,
            *each[2:5],
        )
        for each in ranges
    )


def surroundings(op: Op, transaction: Transaction) -> Hashable:
    """All that a rule is likely to ask of the operands."""
    variables = [value for value in op.operands if value.tensor is None]
    return tuple(
        (transaction.range(v)[:5], getattr(transaction.producer(v), "code", None)) for v in variables
    )


def _telling(number: Any) -> Hashable:
    """Rules single out the small whole numbers and halves. Of any other, only its size matters."""
    if not isinstance(number, int | float):
        return None
    special = not math.isfinite(number) or (abs(number) <= 16 and 2 * number % 1 == 0)
    return repr(number) if special else (number > 0, number % 1 == 0, bisect(_TELLING_BOUNDS, abs(number)))
