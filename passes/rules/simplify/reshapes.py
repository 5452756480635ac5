"""Chains of Reshapes and Transposes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxlower.backend import Cause
from onnxlower.ir import Op, Trait, Value, having, is_static, permutation, quantized_axis

from ...engine import Builder, rule
from ..layout.elementwise import applied
from ..layout.placement import free_axes, layout_of
from ..layout.transposes import permuted
from ..layout.views import IN_ORDER, View, axis_after, traced

_VIEWS = ("Transpose", *sorted(having(Trait.RESHAPES)))


@rule(Trait.RESHAPES)
def reshape_chain(op: Op, b: Builder) -> Value | None:
    """Only the last shape counts, and a computed one can often be a constant."""
    shape, source = op.output.shape, b.unreshaped(op.input)
    if shape in (source.known_shape, op.input.known_shape):
        return source if shape == source.known_shape else op.input
    if source is not op.input and b.reshape_entries(source, shape) is not None:
        return b.reshape(source, shape)
    computed = op.code == "Reshape" and op.operands[1].tensor is None
    return b.reshape(op.input, shape) if computed and b.reshape_entries(op.input, shape) is not None else None


@rule("Cast -> Reshape -> Cast")
def cast_through_reshape(first: Op, reshape: Op, cast: Op, b: Builder) -> Value | None:
    """A Reshape does not keep two Casts from cancelling."""
    with b.apart() as made:
        direct = b.recast(first.output, cast.output.dtype)
    for each in made:
        b.include(each)
    pays = not made or not b.accepts(cast.output, Cause.DTYPE)
    return b.like(reshape, direct, reshape.inputs[1])[0] if direct and pays else None


@rule("Transpose")
def transpose_chain(op: Op, b: Builder) -> Value | None:
    """Transposes compose, and one that moves only axes of size 1 is a Reshape."""
    perm, shape = permutation(op), op.output.shape
    if (earlier := b.producer(op.input, "Transpose")) is not None:
        return b.op("Transpose", earlier.input, perm=[permutation(earlier)[axis] for axis in perm])
    if list(perm) == sorted(perm):
        return op.input
    if not View.of(op.input.shape, perm).moves and b.reshape_entries(op.input, shape) is not None:
        return b.reshape(op.input, shape)
    return None


@rule(*_VIEWS, fed_by=_VIEWS)
def view_chain(op: Op, b: Builder) -> Value | None:
    """Transposes compose through Reshapes, and one Transpose may stand for a whole chain."""
    feeder = b.producer(b.unreshaped(op.input) if op.has(Trait.RESHAPES) else op.input, *_VIEWS)
    if feeder is None or not is_static(shape := op.output.shape):
        return None
    own = View.of(op.input.shape, permutation(op)) if op.code == "Transpose" else IN_ORDER
    source, earlier, passed = traced(b, op.input, private=True)
    # Views that cancel are dropped even if something else reads what lies between them.
    first, longest, _ = traced(b, op.input) if b.producer(source, *_VIEWS) else (source, earlier, passed)
    if (whole := longest.then(own)) is not None and longest.moves and not whole.moves:
        return b.reshape(first, shape)
    if (
        source is op.input
        or (whole := earlier.then(own)) is None
        or not whole.moves
        or not is_static(source.shape)
    ):
        return None
    perm = whole.perm_on(source.shape)
    if perm is not None and source.rank == len(shape) and (exact := _matching(source, perm, shape)):
        return b.op("Transpose", source, perm=exact)
    if passed + own.moves < 2:
        return None
    return _as_one_transpose(op, source, whole, perm, b)


def _as_one_transpose(
    op: Op, source: Value, whole: View, perm: Sequence[int] | None, b: Builder
) -> Value | None:
    shape, layout = op.output.shape, layout_of(b)
    # Before layouts are lowered, a high rank is factored better than the chain that it replaces.
    if len(whole.digits) > max(4, source.rank, op.input.rank) and layout.max_rank is None:
        return None
    if len(whole.digits) <= free_axes(layout) and layout.min_rank:
        return b.reshape(permuted(b, source, whole), shape)
    moved = (
        b.op("Transpose", source, perm=perm)
        if perm
        else b.transpose(b.reshape(source, whole.digits), whole.perm)
    )
    return b.reshape(moved, shape)


def _matching(source: Value, perm: list[int], shape: tuple[object, ...]) -> list[int] | None:
    """The permutation with axes of size 1 moved so that it gives `shape`, if they can be."""
    ones = iter([axis for axis in perm if source.shape[axis] == 1])
    others = iter([axis for axis in perm if source.shape[axis] != 1])
    result = [next(ones if size == 1 else others, -1) for size in shape]
    return result if -1 not in result and tuple(source.shape[axis] for axis in result) == shape else None


@rule("DequantizeLinear -> Reshape|Transpose")
def view_of_quantized_weights(dequantize: Op, view: Op, b: Builder) -> Value | None:
    """Move the integers instead, so that the DequantizeLinear stays next to its reader."""
    if any(each.tensor is None for each in (*dequantize.operands, *view.operands[1:])):
        return None
    axis = quantized_axis(dequantize)
    axis = None if axis is None else axis_after(view, axis)
    moved = b.like(view, dequantize.input, *view.inputs[1:])[0]
    return applied(b, dequantize, [moved], axis) if moved.tensor else None


@rule("(Cast | DequantizeLinear)(view := Reshape(source, ...), ...)")
def widen_before_reshape(op: Op, view: Op, source: Value, b: Builder) -> Value | None:
    """Where the target cannot reshape a mask or quantized integers, it reshapes what they become."""
    if b.accepts(view.output, Cause.DTYPE) or not b.producer(source) or quantized_axis(op) is not None:
        return None
    made = b.like(view, b.like(op, source, *op.inputs[1:])[0], *view.inputs[1:])[0]
    return made if b.accepts(made, Cause.DTYPE) else None
