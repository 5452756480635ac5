"""Operators that give the same elements another shape or order, and those that tell a shape."""

from __future__ import annotations

import math
from typing import Any

from ..definition import Param, Trait, define
from ..dims import Dim, Shape, Symbolic, divided, product, quotient, static, unknown
from ..drawing import Draw, Instance
from ..errors import Declined, expect, require
from ..graph import Op
from ..intervals import MAX_SIZE, whole
from ..parameters import integers, normal_axis
from ..payloads import Array
from ..shapes import contents
from ..tensor import Tensor
from .elementwise import no_axes, one_operand, same_range


def _reshaped_lazily(op: Op, tensor: Tensor) -> Tensor:
    shape = static(op.output.shape)
    require(math.prod(shape) == tensor.size, "the element counts differ")
    return tensor.reshaped(shape)


_IN_ORDER: dict[str, Any] = {
    "contents": contents.unchanged,
    "fold": lambda op, x, *_: x.reshape(static(op.output.shape)),
    "view": _reshaped_lazily,
    "ranges": same_range,
}
define(
    "Identity",
    Trait.REARRANGES,
    infer=lambda op: op.input.type,
    coupled_axes=no_axes,
    draw=one_operand(),
    **_IN_ORDER,
)


def _size_at(shape: Shape | None, axis: int) -> Dim | None:
    return shape[axis] if shape and axis < len(shape) else None


def _reshaped_shape(op: Op) -> Shape:
    source, entries = op.input.known_shape, list(contents.shape_entries(op.operands[1]))
    expect(entries.count(-1) <= 1, "only one size can be -1")
    if not op.attr("allowzero"):
        entries = [_size_at(source, axis) if entry == 0 else entry for axis, entry in enumerate(entries)]
    open_axes = [axis for axis, entry in enumerate(entries) if entry is None or entry == -1]
    known = product(entry for entry in entries if entry is not None and entry != -1)
    total = None if source is None else product(source)
    if isinstance(known, int) and isinstance(total, int):
        fits = known == total if not open_axes else not known or total % known == 0
        expect(fits, "the element counts differ")
    if total is not None and len(open_axes) == 1:
        entries[open_axes[0]] = quotient(total, known)
    return tuple(contents.as_size(None if entry == -1 else entry) for entry in entries)


def _reshapes(d: Draw) -> Instance:
    source = d.shape(least=0 if d.has("allowzero") else 1)
    target = [1] * d.between(bool(source), 5)
    for size in source:
        for factor in (2, 2) if size == 4 else (size,):
            target[d.between(0, len(target) - 1)] *= factor
    if 0 in source:
        return d.instance(d.data(source), shape=target, allowzero=1)
    entries = [
        0 if size in source[axis : axis + 1] and d.chance(0.3) else size for axis, size in enumerate(target)
    ]
    if entries and d.chance(0.3):
        entries[d.between(0, len(entries) - 1)] = -1
    return d.instance(d.data(source), shape=entries, allowzero=None if 0 in entries else d.flag())


define(
    "Reshape",
    Trait.RESHAPES,
    parameters=[Param("shape")],
    infer=_reshaped_shape,
    draw=_reshapes,
    told_by_types=("allowzero",),
    **_IN_ORDER,
)


def _flattened_shape(op: Op) -> Shape:
    shape, axis = op.input.shape, op.attr("axis")
    expect(-len(shape) <= axis <= len(shape), f"axis {axis} is outside rank {len(shape)}")
    return product(shape[:axis]), product(shape[axis:])


def _flattens(d: Draw) -> Instance:
    shape = d.shape(1)
    return d.instance(d.data(shape), axis=d.one_of(None, len(shape), d.axis(len(shape)), d.axis(len(shape))))


def _squeezed_shape(op: Op) -> Shape:
    shape = op.input.shape
    if axes := {normal_axis(axis, len(shape)) for axis in integers(op, "axes")}:
        expect(
            all(shape[axis] == 1 or isinstance(shape[axis], Symbolic) for axis in axes),
            "a squeezed axis is not 1",
        )
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)
    if op.optional(1) or any(isinstance(dim, Symbolic) for dim in shape):
        raise Declined("the rank depends on the sizes")
    return tuple(dim for dim in shape if dim != 1)


def _squeezes(d: Draw) -> Instance:
    shape = list(d.shape(1))
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return d.instance(d.data(shape), axes=axes if d.chance(0.8) else None)


def _unsqueezed_shape(op: Op) -> Shape:
    shape, axes = list(op.input.shape), integers(op, "axes")
    added = sorted({normal_axis(axis, len(shape) + len(axes)) for axis in axes})
    expect(len(added) == len(axes), "an axis is given twice")
    for axis in added:
        shape.insert(axis, 1)
    return tuple(shape)


def _unsqueezes(d: Draw) -> Instance:
    rank = d.between(1, 5)
    axes = d.axes(rank)
    return d.instance(d.data(d.shape(rank - len(axes), rank - len(axes))), axes=axes)


_BY_AXES: dict[str, Any] = {"parameters": [Param("axes")], "told_by_types": ("axes",), **_IN_ORDER}
define(
    "Flatten", Trait.RESHAPES, infer=_flattened_shape, draw=_flattens, told_by_types=("axis",), **_IN_ORDER
)
define("Squeeze", Trait.RESHAPES, infer=_squeezed_shape, draw=_squeezes, **_BY_AXES)
define("Unsqueeze", Trait.RESHAPES, Trait.ADDS_AXES, infer=_unsqueezed_shape, draw=_unsqueezes, **_BY_AXES)


def permutation(op: Op) -> tuple[int, ...]:
    return op.attr("perm") or tuple(reversed(range(op.input.rank)))


def _transposed_shape(op: Op) -> Shape:
    shape, perm = op.input.shape, permutation(op)
    expect(sorted(perm) == list(range(len(shape))), "perm is not a permutation of the axes")
    return tuple(shape[axis] for axis in perm)


def _transposes(d: Draw) -> Instance:
    shape = d.shape(0, 6)
    return d.instance(
        d.data(shape), perm=d.rng.sample(range(len(shape)), len(shape)) if d.chance(0.9) else None
    )


define(
    "Transpose",
    Trait.PERMUTES,
    Trait.REARRANGES,
    infer=_transposed_shape,
    contents=lambda op, _: contents.as_array(op.input).transpose(permutation(op)),
    fold=lambda op, x: x.transpose(permutation(op)),
    view=lambda op, tensor: tensor.transposed(permutation(op)),
    ranges=same_range,
    coupled_axes=lambda op: [axis for place, axis in enumerate(permutation(op)) if axis != place],
    draw=_transposes,
)


def depth_to_space(op: Op) -> tuple[Shape, tuple[int, ...]]:
    """The digits to split the operand into, and their order in the result."""
    (batch, depth, height, width), block = op.input.shape, op.attr("blocksize")
    channels = divided(depth, block * block)
    if op.attr("mode", "DCR") == "DCR":
        return (batch, block, block, channels, height, width), (0, 3, 4, 1, 5, 2)
    return (batch, channels, block, block, height, width), (0, 1, 4, 2, 5, 3)


def space_to_depth(op: Op) -> tuple[Shape, tuple[int, ...]]:
    (batch, channels, height, width), block = op.input.shape, op.attr("blocksize")
    perm = (0, 3, 5, 1, 2, 4) if op.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return (batch, channels, divided(height, block), block, divided(width, block), block), perm


def _blocks(code: str, digits_of: Any, groups: tuple[int, ...], grown: tuple[int, ...]) -> None:
    """`groups` counts the digits in each axis of the result, and `grown` the blocks in each of the operand."""

    def infer(op: Op) -> Shape:
        digits, perm = digits_of(op)
        moved = iter(digits[axis] for axis in perm)
        return tuple(product([next(moved) for _ in range(count)]) for count in groups)

    def fold(op: Op, x: Array) -> Array:
        digits, perm = digits_of(op)
        return x.reshape(digits).transpose(perm).reshape(static(op.output.shape))

    def draw(d: Draw) -> Instance:
        block = d.between(1, 3)
        shape = [d.between(1, 3) * block**power for power in grown]
        return d.instance(d.data(shape), blocksize=block, mode=d.option("mode", "DCR", "CRD"))

    define(
        code,
        Trait.REARRANGES,
        infer=infer,
        fold=fold,
        ranges=same_range,
        coupled_axes=lambda op: (1, 2, 3),
        draw=draw,
    )


_blocks("DepthToSpace", depth_to_space, (1, 1, 2, 2), (0, 2, 0, 0))
_blocks("SpaceToDepth", space_to_depth, (1, 3, 1, 1), (0, 0, 1, 1))


def told_dims(op: Op) -> tuple[Dim, ...]:
    """The dimensions that a Shape gives."""
    return op.input.shape[op.attr("start", 0) : op.attr("end")]


_TELLS: dict[str, Any] = {"ranges": lambda op, of: whole(0, MAX_SIZE)}
define(
    "Shape",
    Trait.READS_ONLY_SHAPE,
    infer=lambda op: (unknown() if op.input.known_shape is None else len(told_dims(op)),),
    contents=lambda op, _: told_dims(op),
    draw=one_operand(start=(1, -2, 9), end=(2, -1, -9)),
    **_TELLS,
)
define(
    "Size",
    Trait.READS_ONLY_SHAPE,
    infer=lambda op: (),
    contents=lambda op, _: [product(op.input.shape)],
    draw=one_operand(),
    **_TELLS,
)
