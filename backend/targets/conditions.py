"""Limits that no table of numbers can state. A target file asks for them by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxlower.ir import (
    Op,
    Trait,
    Value,
    axis_of,
    integers,
    ops,
    padded,
    parameter_operand,
    product,
    reduced_axes,
    slices,
    softmax_axes,
    static,
)

from ..refusals import Cause

PLANE_ALIGNMENT = 8
IsConstant = Callable[[Value], bool]
Test = Callable[[Op, IsConstant], bool]


class Condition(NamedTuple):
    holds: Test
    cause: Cause
    message: str
    contextual: bool  # whether it can differ between two ops of one form


CONDITIONS: dict[str, Condition] = {}


def condition(message: str, cause: Cause = Cause.FORM, contextual: bool = False) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        CONDITIONS[test.__name__] = Condition(test, cause, message, contextual)
        return test

    return register


@condition("a constant weight matrix has to be a Conv")
def no_constant_matrix(op: Op, is_constant: IsConstant) -> bool:
    weight = op.operands[1]
    return not is_constant(weight) or any(size != 1 for size in weight.shape[:-2])


@condition("the padding has to be smaller than the kernel")
def pads_below_kernel(op: Op, _: IsConstant) -> bool:
    kernel = op.attr("kernel_shape") or op.operands[1].shape[2:]
    return all(pad < size for pad, size in zip(op.attr("pads", ()), kernel * 2, strict=False))


@condition("kernel and stride have to be 1 to 32, or 64, 96 or 128 on one axis and 1 on the other")
def small_or_one_long_axis(op: Op, _: IsConstant) -> bool:
    kernel = static(op.operands[1].shape[2:])
    pairs = [sorted(each) for each in (kernel, op.attr("strides") or (1, 1))]
    return all(pair[-1] <= 32 or (pair[0] == 1 and pair[-1] in (64, 96, 128)) for pair in pairs)


@condition("only the last axis can be normalised", Cause.LAYOUT)
def last_axis(op: Op, _: IsConstant) -> bool:
    return axis_of(op) == op.input.rank - 1


@condition("before opset 13 only the last axis can be normalised")
def single_softmax_axis(op: Op, _: IsConstant) -> bool:
    return len(softmax_axes(op)) == 1


@condition("an axis longer than 1024 needs all other dimensions to be 1")
def short_or_lone_softmax_axis(op: Op, _: IsConstant) -> bool:
    shape = op.input.shape
    length = product(shape[axis] for axis in softmax_axes(op))
    return isinstance(length, int) and (length <= 1024 or product(shape[1:]) == length)


@condition("the first axis cannot be sliced", Cause.LAYOUT)
def keeps_first_axis(op: Op, _: IsConstant) -> bool:
    return 0 not in slices(op) or op.input.shape[0] == op.output.shape[0]


@condition("it needs four whole scales, the first two 1, of at most 32 (nearest) or 4 (linear)")
def whole_spatial_scales(op: Op, _: IsConstant) -> bool:
    given = parameter_operand(op, "scales")
    if given is None or given.tensor is None or given.tensor.shape != (4,):
        return False
    scales = given.tensor.array().tolist()
    limit = 32 if op.attr("mode") == "nearest" else 4
    return scales[:2] == [1, 1] and all(s == int(s) and 1 <= s <= limit for s in scales)


@condition("nothing can be cropped")
def no_negative_pads(op: Op, _: IsConstant) -> bool:
    return min(integers(op, "pads"), default=0) >= 0


@condition("the equation needs an explicit result, lower-case labels, and no label twice in a term")
def simple_equation(op: Op, _: IsConstant) -> bool:
    equation = op.attr("equation").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    plain = all(len(set(term)) == len(term) and (term.islower() or not term) for term in terms)
    return "->" in equation and "." not in equation and plain


@condition("only the first result can be computed")
def single_result(op: Op, _: IsConstant) -> bool:
    return len(op.results) == 1


@condition("the indices have to be a vector or a constant", Cause.LAYOUT)
def vector_or_constant_indices(op: Op, is_constant: IsConstant) -> bool:
    return is_constant(op.operands[1]) or op.operands[1].rank == 1


def _reduced(op: Op) -> tuple[int, ...]:
    return reduced_axes(op) if op.has(Trait.REDUCES) else (axis_of(op),)


@condition("only trailing axes can be reduced in this dtype", Cause.DTYPE)
def reduces_last_axes(op: Op, _: IsConstant) -> bool:
    axes, rank = _reduced(op), op.input.rank
    return axes == tuple(range(rank - len(axes), rank))


@condition("only leading axes can be reduced in this dtype", Cause.DTYPE)
def reduces_first_axes(op: Op, _: IsConstant) -> bool:
    axes = _reduced(op)
    return axes == tuple(range(len(axes)))


@condition("a constant has to be the second operand")
def constant_second(op: Op, is_constant: IsConstant) -> bool:
    return not is_constant(op.input) or is_constant(op.operands[1])


@condition("its operands have to have the shape of its result")
def no_broadcasting(op: Op, _: IsConstant) -> bool:
    return all(each.shape == op.output.shape for each in op.operands)


@condition("its operands have to have one rank")
def equal_ranks(op: Op, _: IsConstant) -> bool:
    return len({each.rank for each in op.operands}) < 2


@condition("its first operand has to have the shape of its result")
def full_first_operand(op: Op, _: IsConstant) -> bool:
    return op.input.shape == op.output.shape


@condition("one of its operands has to have the shape of its result")
def one_full_operand(op: Op, _: IsConstant) -> bool:
    return any(each.shape == op.output.shape for each in op.operands)


@condition("the leading axes of its operands have to be the same")
def equal_batches(op: Op, _: IsConstant) -> bool:
    return op.input.shape[:-2] == op.operands[1].shape[:-2]


@condition("its indices have to have the sizes of its data, but along its axis")
def full_indices(op: Op, _: IsConstant) -> bool:
    sizes = enumerate(zip(op.input.shape, op.operands[1].shape, strict=True))
    return all(have == used for axis, (have, used) in sizes if axis != axis_of(op))


@condition("it cannot read one value twice", contextual=True)
def distinct_operands(op: Op, _: IsConstant) -> bool:
    variables = [each for each in op.operands if each.tensor is None]
    return len(set(variables)) == len(variables)


@condition("an axis has to be padded alike at both ends")
def symmetric_pads(op: Op, _: IsConstant) -> bool:
    pads = integers(op, "pads")
    return pads[: len(pads) // 2] == pads[len(pads) // 2 :]


@condition("its last window has to start inside")
def drops_no_window(op: Op, _: IsConstant) -> bool:
    found, counts = ops.windows.window(op), static(op.output.shape[2:])
    axes = zip(
        static(op.input.shape[2:]), found.before, found.after, found.reach, found.strides, counts, strict=True
    )
    return all((count - 1) * stride + reach >= size + a + b for size, a, b, reach, stride, count in axes)


@condition("it has to have one group, or one for each channel")
def dense_or_depthwise(op: Op, _: IsConstant) -> bool:
    return op.attr("group") == 1 or op.attr("group") == op.input.shape[1] == op.output.shape[1]


@condition("its result has to have the batch and the channels of its operand")
def keeps_batch_and_channels(op: Op, _: IsConstant) -> bool:
    return op.input.shape[:2] == op.output.shape[:2]


@condition("no axis may shrink")
def never_shrinks(op: Op, _: IsConstant) -> bool:
    return all(a <= b for a, b in zip(static(op.input.shape), static(op.output.shape), strict=False))


@condition("each axis has to grow by a whole factor")
def whole_factors(op: Op, _: IsConstant) -> bool:
    return all(
        a and b % a == 0 for a, b in zip(static(op.input.shape), static(op.output.shape), strict=False)
    )


@condition("it has to change the shape")
def changes_shape(op: Op, _: IsConstant) -> bool:
    return op.input.shape != op.output.shape


@condition(
    f"unless the width stays, height times width has to be 1 or a multiple of {PLANE_ALIGNMENT}, before and after"
)
def aligned_planes(op: Op, _: IsConstant) -> bool:
    shapes = op.input.shape, op.output.shape
    if any(len(shape) != 4 for shape in shapes) or shapes[0][3] == shapes[1][3]:
        return True
    planes = static(product(shape[2:]) for shape in shapes)
    return all(size % PLANE_ALIGNMENT == 0 for size in planes) or (
        1 in planes and max(planes) % PLANE_ALIGNMENT == 0
    )


@condition(f"its last axis has to be a multiple of {PLANE_ALIGNMENT}")
def aligned_rows(op: Op, _: IsConstant) -> bool:
    return all(size % PLANE_ALIGNMENT == 0 for size in static(op.input.shape[-1:]))


@condition(
    "it needs a trip count, a condition that is passed through, and no stacked results", contextual=True
)
def counts_its_trips(op: Op, _: IsConstant) -> bool:
    body = op.attrs["body"]
    going, maker = body.inputs[1], body.producer(body.outputs[0])
    passed = body.outputs[0] is going or (
        maker is not None and maker.code == "Identity" and maker.input is going
    )
    return op.optional(0) is not None and passed and len(op.outputs) == len(op.inputs) - 2


@condition("it broadcasts only a value for each channel, or for each sample")
def broadcasts_by_channel(op: Op, _: IsConstant) -> bool:
    full = op.output.shape
    shapes = (padded(each.shape, len(full)) for each in op.operands)
    return all(shape == full or all(size == 1 for size in shape[2:]) for shape in shapes)


@condition("the first axis has to keep its size")
def keeps_batch(op: Op, _: IsConstant) -> bool:
    return op.input.shape[:1] == op.output.shape[:1]
