"""Moves that add one op, in any form that its definition draws."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir import (
    FLOAT,
    Array,
    Declined,
    Draw,
    DType,
    Fixed,
    Made,
    Trait,
    Value,
    definition_of,
    is_static,
    static,
    type_string,
)
from .draft import FLOATS, NUMBERS, Draft, move


@move(3)
def along_axis(g: Draft) -> list[Value]:
    if g.chance(0.3):
        return _drawn(g, g.one_of("ArgMax", "ArgMin", "CumSum", "TopK"), NUMBERS)
    return _drawn(
        g, g.one_of("Softmax", "LogSoftmax", "ArgMax", "CumSum", "TopK", "LpNormalization", "Hardmax"), FLOATS
    )


@move(5)
def rearrangement(g: Draft) -> list[Value]:
    codes = "Pad Pad Pad ScatterND ScatterElements Trilu OneHot DepthToSpace SpaceToDepth EyeLike".split()
    return _drawn(g, g.one_of(*codes), NUMBERS)


@move(3)
def layer(g: Draft) -> list[Value]:
    return _drawn(
        g, g.one_of("Resize", "Resize", "Resize", "Einsum", "Einsum", "Einsum", "LSTM", "GRU", "RNN"), [FLOAT]
    )


def _drawn(g: Draft, code: str, dtypes: Sequence[DType]) -> list[Value]:
    """The op reads a recent value, if the instance that is drawn for that value's shape has room for it."""
    x, kind, draw = g.pick(dtypes, range(1, 7)), g.b.dialect.kind(code), definition_of(code).draw
    if draw is None or kind.schema is None or type_string(x.dtype) not in kind.operand(0).allowed:
        raise Declined(f"this opset has no {code} of {x.dtype}")
    d = Draw(g.rng, kind)
    d.dtypes[kind.operand(0).variable] = x.dtype
    d.hint = static(x.shape) if is_static(x.shape) else None
    instance = draw(d)
    first, *rest = instance.operands
    fits = isinstance(first, np.ndarray) and first.shape == x.shape and DType.of(first.dtype) is x.dtype
    operands = [x if fits else _operand(g, code, first), *(_operand(g, code, each) for each in rest)]
    return g.b.multi(code, instance.results, *operands, **instance.settings)


def _operand(g: Draft, code: str, drawn: Array | Fixed | Made | None) -> Value | None:
    if drawn is None or isinstance(drawn, Made):
        return None
    array = drawn.array if isinstance(drawn, Fixed) else drawn
    if g.chance(0.6):
        return g.b.constant(array)
    if not isinstance(drawn, Fixed):
        return g.input(DType.of(array.dtype), array.shape)
    # Within the same bounds, other indices and lengths are valid too, unless they have to differ.
    if (
        drawn.constant
        or not array.size
        or array.dtype.kind != "i"
        or Trait.SCATTERS in definition_of(code).traits
    ):
        return g.b.constant(array)
    return g.input(DType.of(array.dtype), array.shape, (int(array.min()), int(array.max())))
