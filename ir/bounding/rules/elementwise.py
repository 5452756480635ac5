"""Ops that keep their elements apart. The padding only has to stay finite."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...definition import Trait, having
from ...dtypes import PLAIN
from ...errors import Declined, require
from ...folding import computed
from ...graph import Op, Value
from ...intervals import Range
from ...shapes.sizes import Size
from ..padder import Padder
from ..values import Fill, Padded, pads

_SMALL_EXPONENT = 8
# The operand that can make a NaN or an infinity, a value that does not, and the ranges that need no guard.
_PARTIAL: dict[str, tuple[int, float, Callable[[Range], bool]]] = {
    "Div": (1, 1, lambda r: not r.has_zero),
    "Mod": (1, 1, lambda r: not r.has_zero),
    "Reciprocal": (0, 1, lambda r: not r.has_zero),
    "Sqrt": (0, 1, lambda r: r.low >= 0),
    "Log": (0, 1, lambda r: r.low > 0),
    "Log1p": (0, 0, lambda r: r.low > -1),
    "Pow": (0, 1, lambda r: r.within(0.5, 1)),
    "Acosh": (0, 1, lambda r: r.low >= 1),
    "Atanh": (0, 0, lambda r: r.magnitude < 1),
    **dict.fromkeys(("Asin", "Acos"), (0, 0, lambda r: r.magnitude <= 1)),
    **dict.fromkeys(("Exp", "Expm1"), (0, 0, lambda r: r.high <= _SMALL_EXPONENT)),
    **dict.fromkeys(("Sinh", "Cosh"), (0, 0, lambda r: r.magnitude <= _SMALL_EXPONENT)),
}


def _guarded(op: Op, p: Padder, operands: list[Padded], sizes: Sequence[Size]) -> list[Padded]:
    if op.code not in _PARTIAL:
        return operands
    slot, safe, is_total = _PARTIAL[op.code]
    x, found = operands[slot], p.ranges[operands[slot].value]
    if op.code == "Pow" and (exponent := operands[1].value.scalar) is not None:
        if 0 <= exponent <= _SMALL_EXPONENT and (float(exponent).is_integer() or found.low >= 0):
            return operands
    traps = not x.dtype.is_float and op.has(Trait.CAN_FAIL) and found.low <= 0 and found.high >= -1
    if (is_total(found) and not traps) or x.value.tensor is not None:
        return operands
    value = p.harmless(x, safe, sizes)
    if traps and p.excesses:
        value = p.where(p.op("Not", p.op("Equal", value, 0)), value, 1)
    return [*operands[:slot], x.holding(value), *operands[slot + 1 :]]


def _fill(op: Op, p: Padder, operands: Sequence[Padded], place: int) -> Fill | None:
    """What the op makes of the fills along an axis, which is counted from the end."""
    fills = [x.fills.get(x.rank + place, x.value.scalar) for x in operands]
    if op.code == "Mul" and 0 in fills and all(p.ranges[x.value].finite for x in operands):
        return 0
    if not all(isinstance(each, int | float) for each in fills) or op.output.dtype not in PLAIN:
        return None
    try:
        arrays = iter(np.asarray(fill, x.dtype.numpy) for fill, x in zip(fills, operands, strict=True))
        found = computed(op, [next(arrays) if value else None for value in op.inputs])[0].item()
    except Declined:
        return None
    # A runtime's approximation of a function need not give this very number.
    return found if op.has(Trait.EXACT) or op.has(Trait.CORRECTLY_ROUNDED) or op.code == "LeakyRelu" else None


@pads(" ".join(having(Trait.ELEMENTWISE)))
def elementwise(op: Op, p: Padder, *operands: Padded | None) -> Padded:
    given = [x for x in operands if x]
    given, sizes = p.broadcast(given) if op.has(Trait.BROADCASTS) else (given, given[0].sizes)
    given = _guarded(op, p, given, sizes)
    values = iter(x.value for x in given)
    op = op.rewired([next(values) if x else None for x in operands])
    (result,) = p.like(op, *op.inputs)
    op = op.rewired(op.inputs, [result])
    fills = {axis: _fill(op, p, given, axis - len(sizes)) for axis in Padded(result, sizes).padded_axes}
    return Padded(result, sizes, {axis: fill for axis, fill in fills.items() if fill is not None})


@pads("CastLike")
def cast_like(op: Op, p: Padder, x: Padded, like: Padded) -> Padded:
    return x.holding(p.like(op, x.value, like.value)[0])


@pads("com.microsoft.BiasGelu com.microsoft.FastGelu", padded=1)
def biased(op: Op, p: Padder, x: Padded, bias: Padded | None = None) -> Padded:
    x = p.fixed(x, x.rank - 1, bias.capacities[0]) if bias else x
    return x.holding(p.like(op, x.value, *op.inputs[1:])[0])


@pads("Dropout Trilu EyeLike RandomNormalLike RandomUniformLike Bernoulli", padded=1)
def by_position(op: Op, p: Padder, x: Padded, *_: Padded | None) -> list[Padded]:
    """Each element depends on its own position from the corner, and on no other."""
    return [x.holding(value) for value in p.like(op, *op.inputs)]


@pads("DynamicQuantizeLinear")
def quantized_by_its_range(op: Op, p: Padder, x: Padded) -> list[Padded]:
    """The range takes in 0 anyway."""
    quantized, *scalars = p.like(op, p.masked(x).value)
    return [x.holding(quantized), *map(Padded.whole, scalars)]


@pads("QuantizeLinear DequantizeLinear com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear")
def quantizer(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded:
    """Scales for each slice or block are laid out from the corner, as the data is."""
    scale: Value = op.operands[1]
    if scale.rank and scale.shape != (1,):
        padded = any(each and each.padded_axes for each in (x, *others))
        require(not (op.attr("block_size") and padded), "it has a scale for each block of a padded tensor")
        axis = op.attr("axis") % x.rank
        if not op.attr("block_size"):
            size = p.agreed(x.sizes[axis], *(each.sizes[0] for each in others if each))
            x, others = (
                p.fitted_along(x, axis, size),
                tuple(p.fitted(each, [size]) if each else None for each in others),
            )
    return x.holding(p.like(op, x.value, *(each.value if each else None for each in others))[0])
