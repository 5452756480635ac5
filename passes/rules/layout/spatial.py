"""Ops on (batch, channel, space...), for targets that fix the rank or the batch."""

from __future__ import annotations

from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, ops, parameter_operand, product, require, static

from ...engine import Builder, rule
from ..tables import MAX_BRANCHES
from .placement import layout_of

MAX_BATCH_BRANCHES = 256
MAX_TILED_WEIGHT_BYTES = 1 << 20
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
_NEUTRAL = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}


def _needs_batch_of_one(op: Op, b: Builder) -> bool:
    return (
        layout_of(b).leading == "one"
        and op.input.rank == 4
        and op.input.shape[0] != 1
        and len(op.results) == 1
    )


@rule(*_CONVOLUTIONS, *_POOLS, mends=Cause.LAYOUT)
def one_dimension_as_two(op: Op, b: Builder) -> Value | None:
    """A 1-D window is a 2-D one of height 1."""
    if op.input.rank != 3 or len(op.results) > 1:
        return None

    def lifted(value: Value) -> Value:
        return b.reshape(value, (*value.shape[:2], 1, value.shape[2]))

    changes: dict[str, Any] = {
        name: (fill, op.attr(name)[-1]) for name, fill in _NEUTRAL.items() if op.attrs.get(name)
    }
    if pads := op.attr("pads"):
        changes["pads"] = (0, pads[0], 0, pads[1])
    made = b.like(op, *(value and lifted(value) for value in op.inputs[:2]), *op.inputs[2:], **changes)[0]
    return b.reshape(made, op.output.shape)


@rule("Conv", mends=Cause.LAYOUT, rounds=True, within=2)
def three_dimensions_as_two(op: Op, b: Builder) -> Value | None:
    """The taps along the depth join the channels, and the depth joins the batch."""
    x, weights = op.operands[:2]
    if x.rank != 5 or op.attr("auto_pad") not in ("NOTSET", "VALID"):
        return None
    batch, channels, _, height, width = x.shape
    filters, per_group, taps, *kernel = static(weights.shape)
    require(taps <= MAX_BRANCHES, f"it would take more than {MAX_BRANCHES} branches")
    pads, strides, dilations = (
        op.attr("pads") or (0,) * 6,
        op.attr("strides") or (1,) * 3,
        op.attr("dilations") or (1,) * 3,
    )
    (depth,) = static(op.output.shape[2:3])
    if pads[0] or pads[3]:
        x = b.op("Pad", x, pads=[0, 0, pads[0], 0, 0, 0, 0, pads[3], 0, 0])
    starts = [tap * dilations[0] for tap in range(taps)]
    shifted = [b.slice(x, 2, start, start + (depth - 1) * strides[0] + 1, strides[0]) for start in starts]
    stacked = b.reshape(b.concat(shifted, 2), (batch, channels * taps, depth, height * width))
    planes = b.reshape(b.transpose(stacked, (0, 2, 1, 3)), (batch * depth, channels * taps, height, width))
    made = b.op(
        "Conv", planes, b.reshape(weights, (filters, per_group * taps, *kernel)), op.optional(2),
        group=op.attr("group"), strides=strides[1:], dilations=dilations[1:], pads=(*pads[1:3], *pads[4:]),
    )  # fmt: skip
    by_depth = b.reshape(made, (batch, depth, filters, product(made.shape[2:])))
    return b.reshape(b.transpose(by_depth, (0, 2, 1, 3)), op.output.shape)


@rule("MaxPool", "AveragePool", mends=Cause.LAYOUT, within=2)
def pool_depth_separately(op: Op, b: Builder) -> Value | None:
    """A 3-D window is a 2-D one, then one along the depth."""
    if op.input.rank != 5 or len(op.results) > 1:
        return None
    if op.code == "AveragePool":
        b.rounds()
    batch, channels, depth, height, width = op.input.shape
    lists = {name: op.attr(name) for name in ("kernel_shape", "strides", "dilations") if op.attrs.get(name)}
    pads = op.attrs.get("pads") and op.attr("pads")
    planes = b.reshape(op.input, (batch, channels * depth, height, width))
    pooled = b.like(
        op, planes, pads=pads and (*pads[1:3], *pads[4:]), **{n: v[1:] for n, v in lists.items()}
    )[0]
    columns = b.reshape(pooled, (batch, channels, depth, product(pooled.shape[2:])))
    made = b.like(
        op, columns, pads=pads and (pads[0], 0, pads[3], 0), **{n: (v[0], 1) for n, v in lists.items()}
    )[0]
    return b.reshape(made, op.output.shape)


@rule(*_POOLS, mends=Cause.LAYOUT)
def pool_batch_as_channels(op: Op, b: Builder) -> Value | None:
    """Pooling treats batch and channels alike."""
    if not _needs_batch_of_one(op, b):
        return None
    batch, channels, *space = op.input.shape
    return b.reshape(b.like(op, b.reshape(op.input, (1, batch * channels, *space)))[0], op.output.shape)


@rule(*_GLOBAL_POOLS, "InstanceNormalization", mends=Cause.LAYOUT)
def planes_as_channels(op: Op, b: Builder) -> Value | None:
    """Each plane is treated alone, whatever its shape."""
    batch, channels, *space = op.input.shape
    if layout_of(b).leading != "one":
        copies = 1
    else:
        batch, copies = 1, static([batch])[0]
    plane = (product(space[:-1]), space[-1]) if space else (1, 1)
    per_channel = [b.op("Tile", each, repeats=[copies]) if copies > 1 else each for each in op.operands[1:]]
    made = b.like(op, b.reshape(op.input, (batch, copies * channels, *plane)), *per_channel)[0]
    return b.reshape(made, op.output.shape)


@rule("BatchNormalization", "LRN", mends=Cause.LAYOUT)
def space_as_two_axes(op: Op, b: Builder) -> Value | None:
    """These treat every position in space alike."""
    if op.input.rank in (0, 1, 4) or len(op.results) > 1 or not op.attr("spatial", 1):
        return None
    batch, channels, *space = op.input.shape
    x = b.reshape(op.input, (batch, channels, product(space[:-1]), product(space[-1:])))
    return b.reshape(b.like(op, x, *op.inputs[1:])[0], op.output.shape)


@rule(*_CONVOLUTIONS, mends=Cause.LAYOUT)
def batch_as_groups(op: Op, b: Builder) -> Value | None:
    """With small weights, each item of the batch becomes a group with a copy of them."""
    if not _needs_batch_of_one(op, b) or any(each.tensor is None for each in op.operands[1:]):
        return None
    batch, channels, *space = static(op.input.shape)
    weights = op.operands[1].tensor
    if weights is None or weights.nbytes * batch > MAX_TILED_WEIGHT_BYTES:
        return None
    tiled = [b.concat([each] * batch, 0) for each in op.operands[1:]]
    made = b.like(
        op, b.reshape(op.input, (1, batch * channels, *space)), *tiled, group=op.attr("group") * batch
    )[0]
    return b.reshape(made, op.output.shape)


@rule(*_CONVOLUTIONS, "LRN", "BatchNormalization", "GridSample", mends=Cause.LAYOUT)
def batch_as_branches(op: Op, b: Builder) -> Value | None:
    """One op for each item of the batch."""
    if not _needs_batch_of_one(op, b) or op.attr("training_mode"):
        return None
    batch = static(op.input.shape[:1])[0]
    if batch > MAX_BATCH_BRANCHES:
        raise Declined(f"its batch of {batch} is above {MAX_BATCH_BRANCHES}")

    def items(value: Value) -> list[Value]:
        _, channels, *space = static(value.shape)
        return b.split(b.reshape(value, (1, batch * channels, *space)), 1, [channels] * batch)

    batched = op.operands[: 2 if op.code == "GridSample" else 1]
    branches = [b.like(op, *row, *op.inputs[len(row) :])[0] for row in zip(*map(items, batched), strict=True)]
    return b.reshape(b.concat(branches, 1), op.output.shape)


def plain_factors(op: Op) -> tuple[str, list[float]]:
    """Whether a Resize is given `scales` or `sizes`, and these for every axis."""
    require(op.attr("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    parameter_operand(op, "roi")  # which then says nothing
    factors = ops.sampling.resize_factors(op)
    require(factors.name != "kept", "it keeps the aspect ratio")
    return factors


def resized_like(b: Builder, op: Op, x: Value, kind: str, factors: list[float]) -> Value:
    """A Resize like `op`, with scales or sizes for every axis of `x`."""
    settings = {name: item for name, item in op.attrs.items() if name not in ("axes", "scales")}
    # Version 11 requires these operands even if they are empty.
    nothing: dict[str, Any] = {"roi": [], "scales": []} if op.kind.version == 11 else {}
    return b.op(op.code, x, **settings, **nothing | {kind: factors})


@rule("Resize", mends=Cause.LAYOUT)
def resize_planes(op: Op, b: Builder) -> Value | None:
    """The leading axes that are not resized become the channels."""
    kind, factors = plain_factors(op)
    shape = static(op.input.shape)
    same = [factor == (1 if kind == "scales" else size) for factor, size in zip(factors, shape, strict=True)]
    if not all(same[:-2]) or op.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        return None
    channels = static([product(shape[:-2])])[0]
    plane, plane_factors = (1, *shape)[-2:], [1, *factors][-2:]
    x = b.reshape(op.input, (1, channels, *plane))
    made = resized_like(b, op, x, kind, [1, 1 if kind == "scales" else channels, *plane_factors])
    return b.reshape(made, op.output.shape)
