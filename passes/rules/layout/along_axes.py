"""Ops that work along axes. Most see only (before, axis, after)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxlower.backend import Cause, Refusal, roles
from onnxlower.ir import (
    Declined,
    Dim,
    Op,
    Shape,
    Trait,
    Value,
    axis_of,
    data_operands,
    integers,
    padding,
    parameter_operand,
    permutation,
    product,
    quantized_axis,
    reduced_axes,
    slices,
    static,
)

from ...engine import Builder, rule
from ..tables import MAX_BRANCHES
from .elementwise import POINTWISE
from .placement import Placement, around, layout_of, no_room, placed, placements, with_trailing
from .views import runs

# How a reduction in two steps goes on after its first.
_SECOND_STEP = {"ReduceL1": "ReduceSum", "ReduceSumSquare": "ReduceSum", "ReduceLogSum": None}


def _coupled_axes(op: Op) -> list[int]:
    assert op.definition.coupled_axes is not None
    return sorted(op.definition.coupled_axes(op))


def _restored(b: Builder, op: Op, made: list[Value] | None) -> list[Value | None]:
    if made is None:
        raise no_room()
    return [old and b.reshape(new, old.shape) for old, new in zip(op.outputs, made, strict=True)]


@rule(Trait.REDUCES, mends=Cause.LAYOUT, within=2)
def merge_reduced_axes(op: Op, b: Builder) -> Value:
    """Runs of reduced axes merge, and so do runs of kept ones."""
    shape, axes = op.input.shape, reduced_axes(op)
    segments, reduced = runs(shape, (axis in axes for axis in range(len(shape))))
    chosen = [segment for segment, each in enumerate(reduced) if each]
    lone = [] if chosen else [len(segments)]  # nothing is reduced, but the op may square or take a log

    def build(place: Placement) -> Value:
        along = [axis for segment in chosen + lone for axis in place.axes[segment]]
        return b.reduce(op.code, b.reshape(op.input, place.shape), along)

    made = placed(b, op.input, segments + [1] * len(lone), lone, build)
    if made is None:
        if len(chosen) < 2:
            raise no_room()
        x, second = b.reshape(op.input, segments), _SECOND_STEP.get(op.code, op.code)
        if not op.has(Trait.SELECTS) and x.dtype.is_float:
            b.rounds()
        if second is not None and (x.dtype.is_float or op.has(Trait.SELECTS) or op.has(Trait.MODULAR)):
            made = b.reduce(second, b.reduce(op.code, x, chosen[-1:]), chosen[:-1])
        else:
            kept = [segment for segment in range(len(segments)) if segment not in chosen]
            made = b.reduce(op.code, b.transpose(x, kept + chosen), range(len(kept), len(segments)))
    return b.reshape(made, op.output.shape)


@rule(
    Trait.SOFTMAX,
    "ArgMax",
    "ArgMin",
    "TopK",
    "LpNormalization",
    "CumSum",
    "CumProd",
    "Split",
    "Concat",
    mends=Cause.LAYOUT,
)
def merge_around_axis(op: Op, b: Builder) -> list[Value | None]:
    """All axes before the op's own merge, and so do all after it."""
    axes = _coupled_axes(op)
    data = op.operands if op.code == "Concat" else [op.input]
    shape = op.output.shape if op.code == "Concat" else op.input.shape
    lead = max(data, key=lambda value: value.tensor is None)

    def build(place: Placement) -> list[Value]:
        sizes = [product(each.shape[axis] for axis in axes) for each in data]
        inputs: list[Value | None] = [
            b.reshape(v, place.resized({1: n})) for v, n in zip(data, sizes, strict=True)
        ]
        if "axis" in op.kind.slots:
            return b.like(op, inputs[0], b.constant(place.axis(1), op.operands[1].dtype))
        changes = {"axis": place.axis(1)} | ({"keepdims": 1} if "keepdims" in op.kind.attribute_types else {})
        return b.like(op, *inputs, *op.inputs[len(data) :], **changes)

    segments = around(shape, axes[0], axes[-1])
    segments[1] = product(lead.shape[axis] for axis in axes)
    made = placed(b, lead, segments, [1], build)
    if made is None and segments[1] == 1:  # an axis of size 1 has only one of its places tried
        made = placed(b, lead, [segments[0], 2, segments[2]], [1], build)
    return _restored(b, op, made)


@rule("LayerNormalization", "RMSNormalization", mends=Cause.LAYOUT)
def merge_normalised_axes(op: Op, b: Builder) -> list[Value | None]:
    """The normalised axes become the last one."""
    shape, axis = op.input.shape, axis_of(op)
    segments = around(shape, axis, len(shape) - 1)[:2]
    if any(product(each.shape[: -(len(shape) - axis)]) != 1 for each in op.operands[1:]):
        raise Declined("its scale or bias varies along the batch")

    def flat(value: Value | None) -> Value | None:
        return value and b.reshape(b.expand(value, shape[axis:]), segments[1:])

    def build(place: Placement) -> list[Value]:
        x = b.reshape(op.input, with_trailing(place, 1))
        return b.like(op, x, *map(flat, op.inputs[1:]), axis=-1)

    return _restored(b, op, placed(b, op.input, segments, [1], build))


def _per_axis(
    b: Builder, op: Op, settings: dict[int, Any], make: Callable[[Value, dict[int, Any]], Value]
) -> Value:
    """An op with a setting for some axes: all at once if there is room, else one axis first."""
    shape = op.input.shape
    if not settings:
        return op.input
    segments: list[Dim] = []
    positions, previous = {}, -1
    for axis in sorted(settings):
        positions[axis] = len(segments) + 1
        segments += [product(shape[previous + 1 : axis]), shape[axis]]
        previous = axis
    segments.append(product(shape[previous + 1 :]))

    def build(place: Placement) -> Value:
        moved = {place.axis(positions[axis]): setting for axis, setting in settings.items()}
        return make(b.reshape(op.input, place.shape), moved)

    if (made := placed(b, op.input, segments, positions.values(), build)) is not None:
        return b.reshape(made, op.output.shape)
    if len(settings) == 1:
        raise no_room()
    first, *rest = settings.items()
    return make(make(op.input, dict([first])), dict(rest))


@rule("Slice", mends=Cause.LAYOUT)
def merge_unsliced_axes(op: Op, b: Builder) -> Value:
    """The axes between the sliced ones merge."""
    before, after = op.input.shape, op.output.shape
    cutting = {
        a: each for a, each in slices(op).items() if before[a] != after[a] or (each[2] < 0 and before[a] != 1)
    }
    return _per_axis(b, op, cutting, b.slices)


@rule("Pad", mends=Cause.LAYOUT)
def merge_unpadded_axes(op: Op, b: Builder) -> Value:
    """The axes between the padded ones merge."""
    fill = parameter_operand(op, "value") or op.attr("value")

    def make(value: Value, pads: dict[int, tuple[int, int]]) -> Value:
        flat = [pads.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(value.rank)]
        return b.op("Pad", value, pads=flat, value=fill, mode=op.attr("mode"))

    return _per_axis(b, op, {axis: pair for axis, pair in enumerate(padding(op)) if any(pair)}, make)


@rule("Tile", mends=Cause.LAYOUT)
def merge_untiled_axes(op: Op, b: Builder) -> Value:
    """The axes between the repeated ones merge."""

    def make(value: Value, counts: dict[int, int]) -> Value:
        return b.op("Tile", value, repeats=[counts.get(axis, 1) for axis in range(value.rank)])

    return _per_axis(b, op, {axis: n for axis, n in enumerate(integers(op, "repeats")) if n != 1}, make)


@rule("Trilu", mends=Cause.LAYOUT)
def merge_matrix_batch(op: Op, b: Builder) -> list[Value | None]:
    """All axes before the last two merge."""
    shape = op.input.shape

    def build(place: Placement) -> list[Value]:
        return b.like(op, b.reshape(op.input, with_trailing(place, 2)), *op.inputs[1:])

    return _restored(b, op, placed(b, op.input, [product(shape[:-2]), *shape[-2:]], [1, 2], build))


@rule("Gather", mends=Cause.LAYOUT)
def gather_with_index_vector(op: Op, b: Builder) -> list[Value | None]:
    """The indices become a vector, and the data (before, axis, after)."""
    data, indices = op.operands
    vector = b.reshape(indices, [product(indices.shape)])

    def build(place: Placement) -> list[Value]:
        return b.like(op, b.reshape(data, place.resized({1: size})), vector, axis=place.axis(1))

    segments = around(data.shape, axis_of(op))
    size = segments[1]
    if data.tensor is not None and layout_of(b).max_dim:  # a table is not bound by the limit
        segments[1] = vector.shape[0]
    return _restored(b, op, placed(b, data, segments, [1], build))


@rule("GatherElements", "ScatterElements", mends=Cause.LAYOUT)
def merge_around_indexed_axis(op: Op, b: Builder) -> list[Value | None]:
    """Once data and indices agree on the other axes, those merge."""
    (data, indices, *updates), axis = op.operands, axis_of(op)
    for other, (have, used) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if other != axis and have != used:
            if updates:
                raise Declined("its indices cover only part of the data")
            data = b.slice(data, other, 0, static([used])[0])

    def build(place: Placement) -> list[Value]:
        inputs = [b.reshape(each, place.resized({1: each.shape[axis]})) for each in (data, indices, *updates)]
        return b.like(op, *inputs, axis=place.axis(1))

    return _restored(b, op, placed(b, data, around(data.shape, axis), [1], build))


def _parallel_axes(op: Op) -> dict[int, int]:
    """The axes of the first operand along which the op works on each slice alone, with their places in the result."""
    rank = op.output.rank
    if op.code == "Transpose":
        return {axis: place for place, axis in enumerate(permutation(op))}
    if op.code in POINTWISE:
        return {axis: axis for axis in range(rank) if axis != quantized_axis(op)}
    working = _coupled_axes(op)
    kept = [axis for axis in range(op.input.rank) if axis not in working]
    return {axis: axis if rank == op.input.rank else place for place, axis in enumerate(kept)}


@rule("Transpose", *POINTWISE, Trait.REDUCES, Trait.SOFTMAX, mends=Cause.LAYOUT, last_resort=True)
def branch_along_axis(op: Op, b: Builder) -> Value:
    """Where the merged form is forbidden, do the op on each slice of a short axis and join the results."""
    result: Shape = op.output.shape
    shape = result if op.code in POINTWISE else op.input.shape
    options = [
        (size, axis, place)
        for axis, place in _parallel_axes(op).items()
        if isinstance(size := shape[axis], int) and 1 < size <= MAX_BRANCHES
        if all(any(placements(layout_of(b), around(s, a), [1])) for s, a in ((shape, axis), (result, place)))
    ]
    if not options:
        raise Declined(f"it has no axis of at most {MAX_BRANCHES} along which it can be split")
    size, axis, place = min(options)
    branches = [_on_part(b, op, data_operands(op), axis - len(shape), i, i + 1) for i in range(size)]
    return b.concat(branches, place)


@rule(
    Trait.SOFTMAX, "ArgMax", "ArgMin", "TopK", "LpNormalization", "CumSum", "CumProd", "Split", "Concat", "Gather",
    "GatherElements", "ScatterElements", mends=(Cause.LAYOUT, Cause.FORM),
)  # fmt: skip
def on_another_axis(op: Op, b: Builder) -> list[Value | None] | None:
    """Transpose around the op, so that it works along an axis that the target allows."""
    axes = _coupled_axes(op)
    data = op.operands if op.code in ("Concat", "GatherElements", "ScatterElements") else [op.input]
    if len(axes) != 1 or not _may_be_the_axis(b.refusals):
        return None
    least = (
        int(min(e.limit)) + 1 for e in b.refusals if e.attribute == "axis" and e.limit and min(e.limit) > 0
    )
    rank, rest = max([op.input.rank, *least]), list(op.inputs[len(data) :])
    data = [b.reshape(each, (*each.shape, *[1] * (rank - each.rank))) for each in data]
    if op.code == "Gather":
        rest = [b.reshape(op.operands[1], [product(op.operands[1].shape)])]
    places = [rank - 1] if op.has(Trait.SOFTMAX) and op.kind.version < 13 else reversed(range(rank))
    for place in filter(axes[0].__ne__, places):
        swap = [{place: axes[0], axes[0]: place}.get(axis, axis) for axis in range(rank)]
        made = _along(b, op, [b.transpose(each, swap) for each in data], rest, place)
        if not _may_be_the_axis(b.refusals_of(made[0])):
            return _restored(b, op, [b.transpose(each, swap) for each in made])
    return None


def _may_be_the_axis(refusals: list[Refusal]) -> bool:
    return any(each.attribute == "axis" or not (each.role or each.attribute) for each in refusals)


def _along(b: Builder, op: Op, data: list[Value], rest: list[Value | None], axis: int) -> list[Value]:
    if "axis" in op.kind.slots:
        return b.like(op, *data, b.constant(axis, op.operands[1].dtype))
    return b.like(op, *data, *rest, axis=axis, **{"keepdims": 1} if op.code.startswith("Arg") else {})


@rule(
    "Transpose",
    *POINTWISE,
    Trait.REDUCES,
    Trait.SOFTMAX,
    "ArgMax",
    "ArgMin",
    mends=Cause.FORM,
    last_resort=True,
)
def halve_a_long_axis(op: Op, b: Builder) -> Value | None:
    """Do the op on both halves of an axis that is longer than the target allows, and join the results."""
    pointwise = op.code in POINTWISE
    shape, data = op.output.shape if pointwise else op.input.shape, data_operands(op)
    ranks = {role: value.rank for role, value in roles(op)}
    long = {
        e.axis + (len(shape) - ranks[e.role]) * pointwise
        for e in b.refusals
        if e.axis is not None and e.role in ranks
    }
    options = [
        (a, place) for a, place in _parallel_axes(op).items() if a in long and static([shape[a]])[0] > 1
    ]
    if not options:
        return None
    axis, place = options[0]
    (size,) = static([shape[axis]])
    return b.concat(
        [_on_part(b, op, data, axis - len(shape), *span) for span in ((0, size // 2), (size // 2, size))],
        place,
    )


def _on_part(b: Builder, op: Op, data: list[Value], axis: int, start: int, end: int) -> Value:
    """The op on a stretch of an axis, which counts from the end. An operand that broadcasts along it stays whole."""
    parts = [b.slice(v, axis, start, end) if -axis <= v.rank and v.shape[axis] != 1 else v for v in data]
    return b.like(op, *parts, *op.inputs[len(data) :])[0]
