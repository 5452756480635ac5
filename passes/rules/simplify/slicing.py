"""Slices, Concats, Gathers with constant indices, and sequences."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from onnxlower.ir import Declined, Op, Value, axis_of, normal_axis, picked, slices, static

from ...engine import Builder, rule

_BEFORE_THE_START = -(2**63)


def _bounds(taken: range) -> tuple[int, int, int]:
    if not taken:
        return 0, 0, 1
    if len(taken) == 1:
        return taken[0], taken[0] + 1, 1
    end = taken[-1] + (1 if taken.step > 0 else -1)
    return taken[0], end if end >= 0 else _BEFORE_THE_START, taken.step


@rule("Slice")
def whole_slice(op: Op, b: Builder) -> Value | None:
    """A forward Slice of everything."""
    same = op.input.shape == op.output.shape
    return op.input if same and all(step > 0 for _, _, step in slices(op).values()) else None


@rule("Slice -> Slice")
def slice_chain(first: Op, second: Op, b: Builder) -> Value | None:
    """Slices compose, on the same axis or on different ones."""
    if b.is_shared(first.output) and not slices(first).keys() >= slices(second).keys():
        return None
    bounds = slices(first)
    for axis, later in slices(second).items():
        if axis in bounds:
            outer = picked(static([first.input.shape[axis]])[0], *bounds[axis])
            inner = picked(len(outer), *later)
            start = outer[inner[0]] if inner else 0
            step = outer.step * inner.step
            later = _bounds(range(start, start + len(inner) * step, step))
        bounds[axis] = later
    return b.slices(first.input, bounds) if bounds else first.input


@rule("Slice")
def slices_as_split(op: Op, b: Builder) -> Value | None:
    """Slices that share an axis out between them become parts of equal Splits, which then merge."""
    if not b.is_shared(op.input) or (own := _stretch(op)) is None:
        return None
    axis, taken = own
    siblings = (stretch for each in b.readers(op.input) for stretch in _stretches(each))
    parts = sorted({(r.start, r.stop) for a, r in siblings if a == axis})
    ends = [0, *(stop for _, stop in parts)]
    if len(parts) < 2 or parts != list(pairwise(ends)) or ends[-1] != op.input.shape[axis]:
        return None
    if (taken.start, taken.stop) not in parts:
        return None
    return b.split(op.input, axis, [stop - start for start, stop in parts])[
        parts.index((taken.start, taken.stop))
    ]


def _stretches(op: Op) -> list[tuple[int, range]]:
    """What a Slice takes, or a Split that another Slice has become already."""
    if op.code != "Split":
        return [stretch] if op.code == "Slice" and (stretch := _stretch(op)) else []
    axis = axis_of(op)
    ends = [0, *accumulate(static(part.shape[axis] for part in op.results))]
    return [(axis, range(*pair)) for pair in pairwise(ends)]


def _stretch(op: Op) -> tuple[int, range] | None:
    """The one axis that a Slice cuts, and the positions that it keeps, if those are consecutive."""
    try:
        before, after = op.input.shape, op.output.shape
        (axis, bounds), *others = (
            (a, each) for a, each in slices(op).items() if before[a] != after[a] or each[2] < 0
        )
        taken = picked(static([before[axis]])[0], *bounds)
    except (Declined, ValueError):
        return None
    return (axis, taken) if taken and taken.step == 1 and not others else None


@rule("Concat -> Slice")
def slice_of_concat(concat: Op, op: Op, b: Builder) -> Value | None:
    """A Slice that is exactly one of the parts."""
    axis, bounds = axis_of(concat), slices(op)
    if list(bounds) != [axis]:
        return None
    ends = [0, *accumulate(static(part.shape[axis] for part in concat.operands))]
    taken = picked(ends[-1], *bounds[axis])
    return next(
        (part for i, part in enumerate(concat.operands) if taken and range(*ends[i : i + 2]) == taken), None
    )


@rule("Concat -> Split")
def split_of_concat(concat: Op, op: Op, b: Builder) -> Sequence[Value] | None:
    """A Split into the very parts that were joined."""
    same = [part.shape for part in concat.operands] == [part.shape for part in op.results]
    return concat.operands if same and axis_of(concat) == axis_of(op) and None not in op.outputs else None


@rule("Concat")
def concat_chain(op: Op, b: Builder) -> Value | None:
    """Nested Concats flatten, empty parts drop out, and all the parts of a Split are its operand."""
    axis = axis_of(op)
    split = b.producer(op.input, "Split")
    if split and split.outputs == op.inputs and axis_of(split) == axis:
        return split.input
    parts: list[Value] = []
    for part in op.operands:
        inner = b.producer(part, "Concat")
        if inner and not b.is_shared(part) and axis_of(inner) == axis and len(inner.inputs) <= 64:
            parts += inner.operands
        elif part.shape[axis] != 0:
            parts.append(part)
    return b.concat(parts, axis) if parts and parts != op.operands else None


@rule("Gather")
def gather_of_everything(op: Op, b: Builder) -> Value | None:
    """Indices that list a whole axis in order."""
    data, indices = op.operands
    if indices.tensor is None or data.shape[axis_of(op)] != (size := indices.tensor.size):
        return None
    in_order = all(index % size == i for i, index in enumerate(indices.tensor.array().flat))
    return b.reshape(data, op.output.shape) if in_order else None


def _elements(b: Builder, sequence: Value) -> list[Value]:
    """The tensors of a sequence whose length is known."""
    op = b.producer(sequence, "SequenceConstruct", "SequenceEmpty", "SplitToSequence", "SequenceInsert")
    appended = []
    while op is not None and op.code == "SequenceInsert" and op.optional(2) is None:
        appended.append(op.operands[1])
        op = b.producer(op.input, "SequenceConstruct", "SequenceEmpty", "SplitToSequence", "SequenceInsert")
    if op is None or op.code == "SequenceInsert":
        raise Declined("the sequence is not known")
    return (_split_elements(op, b) if op.code == "SplitToSequence" else op.operands) + appended[::-1]


def _split_elements(op: Op, b: Builder) -> list[Value]:
    axis, given = axis_of(op), op.optional(1)
    (size,) = static([op.input.shape[axis]])
    # With both a split and keepdims=0, onnxruntime departs from the standard.
    if (given is not None and (given.tensor is None or not op.attr("keepdims"))) or not 0 < size <= 4096:
        raise Declined("the parts are not known")
    sizes = given.tensor.array().tolist() if given and given.tensor else 1
    if isinstance(sizes, int):
        sizes = [min(sizes, size - start) for start in range(0, size, max(sizes, 1))]
    parts = b.split(op.input, axis, sizes)
    if given is None and not op.attr("keepdims"):
        return [b.op("Squeeze", part, axes=[axis]) for part in parts]
    return parts


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence")
def known_sequence(op: Op, b: Builder) -> Value | None:
    """A sequence that is built in the graph need not exist."""
    elements = _elements(b, op.input)
    if op.code == "SequenceLength":
        return b.constant(len(elements), op.output.dtype)
    if op.code == "SequenceAt":
        position = op.operands[1].scalar
        return None if position is None else elements[normal_axis(position, len(elements))]
    if op.attr("new_axis"):
        elements = [b.op("Unsqueeze", each, axes=[op.attr("axis")]) for each in elements]
    return b.concat(elements, op.attr("axis")) if elements else None
