"""Finds the floats from which a granted size is made. Clamped just above the bound, they give integers with a range."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..definition import Trait
from ..graph import Op, Value
from ..intervals import Lookup
from ..parameters import axis_of

Producer = Callable[[Value], Op | None]


def conversions_below(value: Value, producer: Producer, ranges: Lookup) -> Iterator[Op]:
    """The Casts from floats of which no element is greater than the greatest of `value`."""
    op = producer(value)
    if op is None:
        return
    if op.code == "Cast" and op.input.dtype.is_float:
        yield op
        return
    for operand in _dominated(op, producer, ranges):
        yield from conversions_below(operand, producer, ranges)


def _dominated(op: Op, producer: Producer, ranges: Lookup) -> list[Value]:
    if op.has(Trait.RESHAPES) or op.code in ("Identity", "ReduceMax", "Transpose"):
        return [op.input]
    if op.code == "Cast":
        return [op.input] if op.output.dtype.holds(op.input.dtype) else []
    if op.code == "Gather" and op.input.known_shape and op.input.shape[axis_of(op)] == 1:
        return [op.input]
    terms = op.input if op.code == "ReduceSum" else _summed_up(op, producer)
    return [terms] if terms and _is_never_negative(terms, producer, ranges) else []


def _summed_up(op: Op, producer: Producer) -> Value | None:
    """The vector of whose running totals the op takes the last."""
    totals = producer(op.input) if op.code == "Gather" and op.operands[1].scalar == -1 else None
    if totals is None or totals.code != "CumSum" or totals.attr("reverse") or totals.attr("exclusive"):
        return None
    return totals.input if sum(size != 1 for size in totals.input.known_shape or (0, 0)) <= 1 else None


def _is_never_negative(value: Value, producer: Producer, ranges: Lookup) -> bool:
    """An integer from a float that may not fit has no range, but the sign of that float."""
    op = producer(value)
    converts = op is not None and op.code == "Cast" and op.input.dtype.is_float
    if op is not None and ranges(value).low < 0 and (converts or op.has(Trait.REARRANGES)):
        return _is_never_negative(op.input, producer, ranges)
    return ranges(value).low >= 0
