"""The rule for an op that has none of its own."""

from __future__ import annotations

from ..definition import Trait
from ..dims import Dim, symbol
from ..errors import require
from ..graph import Op, Value
from ..shapes.sizes import Size
from ..types import TensorType
from .padder import Padder
from .values import Held, Padded


def along_other_axes(op: Op, p: Padder, *operands: Held | None) -> list[Padded]:
    """An op runs as it is if only its first operand is padded, and only along axes whose slices stay apart."""
    x, *others = operands
    require(op.definition.coupled_axes and op.definition.infer, "its definition has no rule for padding")
    whole = all(each is None or (isinstance(each, Padded) and not each.padded_axes) for each in others)
    require(whole, "an operand other than its first is padded")
    assert isinstance(x, Padded)
    _require_apart(op, x)
    sizes: dict[Dim, Size] = {symbol(str(axis)): x.sizes[axis] for axis in x.padded_axes}
    shape = tuple(
        symbol(str(axis)) if axis in x.padded_axes else each for axis, each in enumerate(x.capacities)
    )
    symbolic = p.typed(op.rewired([Value("", TensorType(x.dtype, shape)), *op.inputs[1:]])).results
    known = all(isinstance(dim, int) or dim in sizes for value in symbolic for dim in value.shape)
    require(known and sizes.keys() <= set(symbolic[0].shape), "the sizes of its result are not known")
    return [
        Padded(value, tuple(dim if isinstance(dim, int) else sizes[dim] for dim in like.shape))
        for value, like in zip(p.like(op, *op.inputs), symbolic, strict=True)
    ]


def _require_apart(op: Op, x: Padded) -> None:
    assert op.definition.coupled_axes is not None
    coupled = sorted(set(x.padded_axes).intersection(op.definition.coupled_axes(op)))
    require(not coupled, f"it mixes the elements along axes {coupled}, which are padded")
    if not op.has(Trait.CONTRACTS) and not op.has(Trait.UNPACKS):
        met = (
            size
            for each in op.operands[1:]
            for axis, size in enumerate(each.shape, x.rank - each.rank)
            if axis in x.padded_axes
        )
        require(all(size == 1 for size in met), "another operand has a fixed size along a padded axis")
