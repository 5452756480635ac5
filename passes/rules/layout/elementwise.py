"""Elementwise ops in the shapes that a target allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxlower.backend import Cause
from onnxlower.ir import (
    Declined,
    Dim,
    Op,
    Shape,
    Trait,
    Value,
    data_operands,
    having,
    ops,
    padded,
    product,
    quantized_axis,
)

from ...engine import Builder, rule
from .placement import Placement, estimated, no_room, placed
from .views import runs

# An ordered set: a seed draws a rule's instances by the order of its ops.
POINTWISE = dict.fromkeys(sorted(having(Trait.ELEMENTWISE, Trait.QUANTIZES) | {"Identity"})).keys()


def applied(b: Builder, op: Op, operands: Sequence[Value], axis: int | None = None) -> Value:
    """The op on other data operands. `axis` is where a quantizer's axis now is."""
    inputs = [*operands, *op.inputs[len(operands) :]]
    return b.like(op, *inputs, **({"axis": axis} if "axis" in op.kind.attribute_types else {}))[0]


@rule(*POINTWISE, mends=Cause.LAYOUT)
def merge_elementwise_axes(op: Op, b: Builder) -> Value:
    """Neighbouring axes merge when every operand broadcasts along both or neither."""
    full, operands, axis = op.output.shape, data_operands(op), quantized_axis(op)
    shapes = [_aligned(each, full) for each in operands]
    tags = [(*(shape[a] != 1 for shape in shapes), a == axis) for a in range(len(full))]
    segments, patterns = runs(full, tags)
    whole = [i for i, pattern in enumerate(patterns) if pattern[-1]]

    def build(place: Placement) -> Value:
        reshaped = [
            b.reshape(each, place.resized({s: 1 for s, pattern in enumerate(patterns) if not pattern[i]}))
            for i, each in enumerate(operands)
        ]
        return applied(b, op, reshaped, place.axis(whole[0]) if whole else None)

    largest = max(operands, key=lambda each: (each.tensor is None, estimated(each.shape)))
    if (made := placed(b, largest, segments, whole, build)) is not None:
        return b.reshape(made, full)
    return applied(b, op, with_fewer_patterns(b, operands, shapes, full), axis)


def _aligned(operand: Value, full: Shape) -> Shape:
    shape = padded(operand.shape, len(full))
    if len(shape) > len(full) or any(size not in (1, whole) for size, whole in zip(shape, full, strict=True)):
        raise Declined(f"whether {operand.name!r} broadcasts is known only at run time", "pin the shapes")
    return shape


def with_fewer_patterns(
    b: Builder,
    operands: Sequence[Value],
    shapes: Sequence[Shape],
    full: Shape,
    tail: Callable[[Value], Shape] = lambda _: (),
) -> list[Value]:
    """Expand operands, as little as possible, such that two more runs of axes can merge."""
    axes = [axis for axis, size in enumerate(full) if size != 1]
    pattern = {axis: tuple(shape[axis] != 1 for shape in shapes) for axis in axes}
    options: list[list[Shape]] = []
    for position in range(1, len(axes)):
        left, right = pattern[axes[position - 1]], pattern[axes[position]]
        if left != right:
            start, end = position - 1, position
            while start > 0 and pattern[axes[start - 1]] == left:
                start -= 1
            while end + 1 < len(axes) and pattern[axes[end + 1]] == right:
                end += 1
            joined = axes[start : end + 1]
            options.append(
                [
                    tuple(
                        full[a] if a in joined and (left[i] or right[i]) else size
                        for a, size in enumerate(shape)
                    )
                    for i, shape in enumerate(shapes)
                ]
            )
    if not options:
        raise no_room()

    def cost(option: list[Shape]) -> int:
        rows = zip(option, shapes, operands, strict=True)
        return sum(estimated(new + tail(each)) for new, old, each in rows if new != old)

    rows = zip(operands, min(options, key=cost), shapes, strict=True)
    return [each if new == old else b.expand(each, new + tail(each)) for each, new, old in rows]


@rule("Expand", mends=Cause.LAYOUT)
def merge_expanded_axes(op: Op, b: Builder) -> Value:
    """Runs of expanded axes merge. If there are too many runs, the first is expanded separately."""
    full = op.output.shape
    shape = _aligned(op.input, full)
    segments, grows = runs(full, (size == 1 for size in shape))
    small: dict[int, Dim] = {segment: 1 for segment, each in enumerate(grows) if each}
    if not small:
        return b.reshape(op.input, full)

    def build(place: Placement) -> Value:
        return b.expand(b.reshape(op.input, place.resized(small)), place.shape)

    if (made := placed(b, op.input, segments, (), build)) is not None:
        return b.reshape(made, full)
    if len(small) == 1:
        raise no_room()
    source = b.reshape(op.input, [small.get(i, size) for i, size in enumerate(segments)])
    partly = b.expand(
        source, [size if i == max(small) else small.get(i, size) for i, size in enumerate(segments)]
    )
    return b.reshape(b.expand(partly, segments), full)


@rule("ConstantOfShape", mends=Cause.LAYOUT)
def fill_in_allowed_shape(op: Op, b: Builder) -> Value:
    """A filled tensor can be made in any shape."""
    full = op.output.shape
    made = placed(
        b, op.output, [product(full)], (), lambda place: b.like(op, b.shape_operand(place.shape))[0]
    )
    if made is None:
        raise no_room()
    return b.reshape(made, full)


@rule("Shape", "Size", mends=Cause.LAYOUT)
def shape_from_symbols(op: Op, b: Builder) -> Value:
    """The dimensions can be had without the tensor."""
    if op.code == "Size":
        return b.like(op, b.unreshaped(op.input))[0]
    dims = ops.views.told_dims(op)
    if any(b.size_source(dim) is op.input for dim in dims if not isinstance(dim, int)):
        raise Declined("only this tensor tells its own size")
    return b.shape_operand(dims)
