"""What the definitions of all elementwise operators share."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from ..definition import Trait, define
from ..dims import Shape, broadcast
from ..drawing import Draw, Instance
from ..graph import Op, Value
from ..intervals import Lookup, Range, union

Kernel = Callable[..., Any]


def same_shape(op: Op) -> Shape:
    return op.input.shape


def broadcast_shape(op: Op) -> Shape:
    return broadcast(*(value.shape for value in op.operands))


def same_range(op: Op, of: Lookup) -> Range:
    return of(op.input)


def any_operand(op: Op, of: Lookup) -> Range:
    return union(map(of, op.operands))


def no_axes(op: Op) -> tuple[int, ...]:
    return ()


def on_values(function: Kernel) -> Kernel:
    """A fold that needs nothing of the op."""
    return lambda op, *arrays: function(*arrays)


def chained(function: Kernel) -> Kernel:
    return lambda op, *arrays: reduce(function, arrays)


def data_operands(op: Op) -> list[Value]:
    """The operands that broadcast to the result. The rest are parameters, like the bounds of Clip."""
    return op.operands if op.has(Trait.BROADCASTS) else [value for value in op.inputs[:1] if value]


def one_operand(**options: tuple[Any, ...]) -> Callable[[Draw], Instance]:
    """Draws an op of one tensor, with these values for its attributes."""
    return lambda d: d.instance(
        d.data(d.shape()), **{name: d.option(name, *v) for name, v in options.items()}
    )


def broadcast_pair(d: Draw) -> list[tuple[int, ...]]:
    full = d.shape()
    return [d.broadcastable(full), d.broadcastable(full)]


def two_operands(d: Draw) -> Instance:
    first, second = broadcast_pair(d)
    return d.instance(d.data(first), d.data(second, 1))


def unary(code: str, function: Kernel | None, *traits: Trait, **parts: Any) -> None:
    given = {"infer": same_shape, "coupled_axes": no_axes, "draw": one_operand()}
    define(code, Trait.UNARY, *traits, **given | {"fold": function and on_values(function)} | parts)


def binary(code: str, function: Kernel | None, *traits: Trait, **parts: Any) -> None:
    given = {"infer": broadcast_shape, "coupled_axes": no_axes, "draw": two_operands}
    define(code, Trait.BROADCASTS, *traits, **given | {"fold": function and chained(function)} | parts)
