"""Operators that cut, join, repeat and pad."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, agreed, broadcast, derived, plus, quotient, resized, static, unknown, unknowns
from ..drawing import Draw, Instance
from ..errors import Declined, IllTyped, NeedsOpset, expect, require
from ..graph import Op
from ..intervals import Lookup, Range, exactly, union
from ..parameters import axis_of, integers, normal_axis, own_axis, parameter, parameter_operand
from ..payloads import Array
from ..shapes import contents
from .elementwise import any_operand, on_values, same_range, same_shape

_TO_THE_END = 2**31 - 1


def _joined_shape(op: Op) -> Shape:
    axis, shapes = axis_of(op), [value.shape for value in op.operands]
    expect(len(set(map(len, shapes))) == 1, "the ranks differ")
    # onnxruntime does not compare the other dimensions of an empty operand.
    filled = [resized(shape, axis, 1) for shape in [s for s in shapes if 0 not in s] or shapes[:1]]
    common = [agreed(*column) for column in zip(*filled, strict=True)]
    return resized(common, axis, reduce(plus, (shape[axis] for shape in shapes)))


def _concats(d: Draw) -> Instance:
    shape = d.shape(1)
    axis = d.axis(len(shape))
    parts = [static(resized(shape, axis, d.size())) for _ in range(d.one_of(1, 2, 2, 3, 5))]
    return d.instance(*map(d.data, parts), axis=axis)


define(
    "Concat",
    Trait.MOVES_DATA,
    infer=_joined_shape,
    contents=lambda op, _: np.concatenate([contents.as_array(value) for value in op.operands], axis_of(op)),
    fold=lambda op, *arrays: np.concatenate(arrays, axis_of(op)),
    ranges=any_operand,
    coupled_axes=own_axis,
    draw=_concats,
)


def _part_sizes(op: Op, whole: Dim) -> Sequence[Dim | None]:
    count, given = len(op.outputs), op.optional(1)
    if given is not None and given.known_shape != (0,):
        return integers(op, "split") if given.tensor else given.content or [None] * count
    if op.attrs.get("split"):
        return integers(op, "split")
    if not isinstance(whole, int):
        return [quotient(whole, count)] * count
    part = -(-whole // count)
    expect(
        whole % count == 0 or "num_outputs" in op.attrs, f"{whole} does not split into {count} equal parts"
    )
    require(not (count - 1) * part >= whole > 0, "runtimes disagree on a last part that is empty")
    return [min(part, whole - i * part) for i in range(count)]


def _split_shapes(op: Op) -> list[Shape]:
    shape, axis = op.input.shape, axis_of(op)
    sizes = [contents.as_size(size) for size in _part_sizes(op, shape[axis])]
    expect(len(sizes) == len(op.outputs), "it has not one size for each result")
    agreed(reduce(plus, sizes), shape[axis])
    return [resized(shape, axis, size) for size in sizes]


def _split(op: Op, x: Array, *_: Any) -> Any:
    axis = axis_of(op)
    return np.split(x, list(accumulate(static(value.shape[axis] for value in op.results)))[:-1], axis)


def _counted_parts(s: Statement) -> None:
    if s.op.optional(1) is None and not s.op.attr("split"):
        s.settings["num_outputs"] = s.results


def _listed_parts(s: Statement) -> None:
    if s.settings.pop("num_outputs", None):
        sizes = [value.shape[axis_of(s.op)] for value in s.op.results]
        if len(sizes) != s.results:
            raise NeedsOpset("before opset 18, Split needs the size of each part")
        s.settings["split"] = None if len(set(sizes)) == 1 else static(sizes)


def _splits(d: Draw) -> Instance:
    shape, count = d.shape(1), d.between(1, 4)
    axis = d.axis(len(shape))
    if d.chance():
        sizes = [d.size() for _ in range(count)]
        return d.instance(
            d.data(static(resized(shape, axis, sum(sizes)))), results=count, axis=axis, split=sizes
        )
    part = d.between(1, 3)
    whole = count * part - (d.has("num_outputs") and part > 1 and count > 1 and d.chance())
    return d.instance(
        d.data(static(resized(shape, axis, whole))), results=count, axis=axis, num_outputs=count
    )


define(
    "Split",
    Trait.REARRANGES,
    parameters=[Param("split")],
    steps=[VersionStep(18, _counted_parts, _listed_parts)],
    infer=_split_shapes,
    fold=_split,
    ranges=lambda op, of: [of(op.input)] * len(op.outputs),
    coupled_axes=own_axis,
    draw=_splits,
    told_by_types=("split", "num_outputs"),
)


def slices(op: Op) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of a Slice on each axis, as written."""
    starts, ends = integers(op, "starts"), integers(op, "ends")
    axes = integers(op, "axes") or range(len(starts))
    steps = integers(op, "steps") or (1,) * len(starts)
    expect(
        len(starts) == len(ends) == len(axes) == len(steps) and 0 not in steps,
        "its parameters are inconsistent",
    )
    bounds = zip(starts, ends, steps, strict=True)
    return {normal_axis(a, op.input.rank): each for a, each in zip(axes, bounds, strict=True)}


def picked(size: int, start: int, end: int, step: int) -> range:
    """The positions that a Slice takes from an axis. Unlike Python, ONNX clamps a low start."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise Declined("runtimes disagree on a backward Slice that ends at the largest integer")
    start, end = (start + size if start < 0 else start), (end + size if end < 0 else end)
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _sliced_shape(op: Op) -> Shape:
    shape = list(op.input.shape)
    try:
        for axis, (start, end, step) in slices(op).items():
            size = shape[axis]
            if isinstance(size, int):
                shape[axis] = len(picked(size, start, end, step))
            elif (start, step) != (0, 1) or end < _TO_THE_END:
                shape[axis] = derived("slice", size, start, end, step)
    except IllTyped:
        raise
    except Declined:
        return _sliced_at_run_time(op)
    return tuple(shape)


def _sliced_at_run_time(op: Op) -> Shape:
    shape = list(op.input.shape)
    try:
        starts, ends = (contents.shape_entries(value) for value in op.operands[1:3])
        axes = [normal_axis(a, len(shape)) for a in integers(op, "axes") or range(len(starts))]
        steps = integers(op, "steps") or (1,) * len(axes)
    except Declined:
        return unknowns(len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        if start is None or end is None:
            shape[axis] = unknown()
        elif (start, end, step) != (0, shape[axis], 1):
            shape[axis] = derived("slice", shape[axis], start, end, step)
    return tuple(shape)


def _sliced(op: Op, x: Array, *_: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, bounds in slices(op).items():
        taken = picked(x.shape[axis], *bounds)
        stop = taken.stop if taken.stop >= 0 else None
        index[axis] = slice(taken.start, stop, taken.step) if taken else slice(0)
    return x[tuple(index)]


def _without_steps(s: Statement) -> None:
    if set(integers(s.op, "steps")) <= {1}:
        s.settings["steps"] = None


def _slices(d: Draw) -> Instance:
    shape = tuple(size * d.one_of(1, 2) for size in d.shape(1))
    axes = d.axes(len(shape))
    steps = [d.one_of(1, 1, 1, 2, 3, -1, -2) if d.has("steps") else 1 for _ in axes]
    starts, ends = [], []
    for axis, step in zip(axes, steps, strict=True):
        size = shape[axis]
        low, high = (
            d.one_of(0, 0, 1, -size, -99, d.between(0, size)),
            d.one_of(size, size, -1, 99, d.between(0, size)),
        )
        starts.append(low if step > 0 else high)
        ends.append(high if step > 0 else low)
    plain = set(steps) == {1} and d.chance()
    return d.instance(d.data(shape), starts=starts, ends=ends, axes=axes, steps=None if plain else steps)


define(
    "Slice",
    Trait.REARRANGES,
    parameters=[Param(name) for name in ("starts", "ends", "axes", "steps")],
    steps=[VersionStep(10, down=_without_steps)],
    infer=_sliced_shape,
    contents=lambda op, _: _sliced(op, contents.as_array(op.input)),
    fold=_sliced,
    ranges=same_range,
    coupled_axes=slices,
    draw=_slices,
)


def padding(op: Op) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    pads, rank = integers(op, "pads"), op.input.rank
    axes = [normal_axis(axis, rank) for axis in integers(op, "axes")] or range(rank)
    expect(len(pads) == 2 * len(axes), "its pads do not match its axes")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def _padded_shape(op: Op) -> Shape:
    try:
        added = list(map(sum, padding(op)))
    except IllTyped:
        raise
    except Declined:
        return unknowns(op.input.rank)
    return tuple(contents.as_size(plus(dim, extra)) for dim, extra in zip(op.input.shape, added, strict=True))


def _padded(op: Op, x: Array, *_: Any) -> Any:
    pads, mode = padding(op), op.attr("mode")
    for pair, size in zip(pads, x.shape, strict=True):
        require(min(pair) >= 0 and (mode != "reflect" or max(pair) < size), "runtimes disagree on these pads")
    return np.pad(
        x, pads, mode, **({"constant_values": parameter(op, "value", 0)} if mode == "constant" else {})
    )


def _padded_range(op: Op, of: Lookup) -> Range:
    fill = parameter_operand(op, "value")
    return union([of(op.input), of(fill) if fill else exactly(op.attr("value", 0))])


def _pads_for_every_axis(s: Statement) -> None:
    if s.settings.pop("axes", None) is not None:
        s.settings["pads"] = tuple(pair[side] for side in (0, 1) for pair in padding(s.op))


def _fill_as_attribute(s: Statement) -> None:
    fill = parameter(s.op, "value", 0)
    if not s.op.input.dtype.is_float or (fill == fill and float(np.float32(fill)) != fill):
        raise NeedsOpset("before opset 11, Pad fills only with a float32")


def _pads(d: Draw) -> Instance:
    mode = d.option("mode", "constant", "reflect", "edge", "wrap")
    fills = mode in (None, "constant")
    shape = d.shape(1, least=1)
    axes = d.axes(len(shape)) if d.has("axes") and d.chance(0.3) else None
    sizes = [shape[axis] for axis in axes] if axes else shape

    def amount(size: int) -> int:
        return d.one_of(0, 0, d.between(-(size > 2), 3) if fills else d.between(0, size - 1))

    pads = [amount(size) for size in (*sizes, *sizes)]
    return d.instance(d.data(shape), pads=pads, axes=axes, mode=mode, value=d.maybe(3) if fills else None)


define(
    "Pad",
    Trait.SELECTS,
    parameters=[Param("pads"), Param("value", "constant_value", scalar=True, is_data=True), Param("axes")],
    steps=[
        VersionStep(11, down=_fill_as_attribute),
        VersionStep(18, down=_pads_for_every_axis),
        VersionStep(19, adds={"mode": ["wrap"]}),
    ],
    infer=_padded_shape,
    fold=_padded,
    ranges=_padded_range,
    coupled_axes=lambda op: [axis for axis, pair in enumerate(padding(op)) if any(pair)],
    draw=_pads,
)


def crop_or_pad_axes(op: Op) -> list[int]:
    return [normal_axis(axis, op.input.rank) for axis in op.attr("axes") or range(op.input.rank)]


def _centred_shape(op: Op) -> Shape:
    sizes = dict(zip(crop_or_pad_axes(op), contents.sizes_in(op.operands[1]), strict=True))
    return tuple(sizes.get(axis, size) for axis, size in enumerate(op.input.shape))


def _centre_crops(d: Draw) -> Instance:
    shape = d.shape(1, 4, least=1)
    axes = d.maybe(d.axes(len(shape)))
    return d.instance(d.data(shape), shape=d.several(len(axes or shape), 1, 6), axes=axes)


define(
    "CenterCropPad",
    Trait.SOUND_BODY,
    Trait.SELECTS,
    parameters=[Param("shape")],
    infer=_centred_shape,
    ranges=lambda op, of: union([of(op.input), exactly(0)]),
    coupled_axes=crop_or_pad_axes,
    draw=_centre_crops,
    told_by_types=("axes",),
)


def _expands(d: Draw) -> Instance:
    full = d.shape(least=1)
    return d.instance(
        d.data([d.one_of(1, size) for size in d.broadcastable(full)]), shape=d.broadcastable(full)
    )


def _grown_axes(op: Op) -> list[int]:
    before, after = op.input.shape, op.output.shape
    return [axis for axis, size in enumerate(before) if len(before) != len(after) or size != after[axis]]


def _tiled_shape(op: Op) -> Shape:
    shape, repeats = op.input.shape, op.operands[1].content
    if repeats is None:
        return unknowns(len(shape))
    expect(len(repeats) == len(shape), "it has not one count for each axis")
    return tuple(dim * contents.as_size(count) for dim, count in zip(shape, repeats, strict=True))


def _tiles(d: Draw) -> Instance:
    shape = d.shape(1)
    return d.instance(d.data(shape), repeats=[d.one_of(1, 1, 2, 3) for _ in shape])


define(
    "Expand",
    Trait.REARRANGES,
    parameters=[Param("shape")],
    infer=lambda op: broadcast(op.input.shape, contents.sizes_in(op.operands[1])),
    contents=lambda op, shape: np.broadcast_to(contents.as_array(op.input), shape),
    fold=lambda op, x, _: np.broadcast_to(x, static(op.output.shape)),
    ranges=same_range,
    coupled_axes=_grown_axes,
    draw=_expands,
)
define(
    "Tile",
    Trait.REARRANGES,
    parameters=[Param("repeats")],
    infer=_tiled_shape,
    fold=on_values(np.tile),
    ranges=same_range,
    coupled_axes=_grown_axes,
    draw=_tiles,
)


def last_two_axes(op: Op) -> tuple[int, int]:
    return op.input.rank - 2, op.input.rank - 1


define(
    "Trilu",
    Trait.SELECTS,
    parameters=[Param("k", scalar=True, decides_shape=False)],
    infer=same_shape,
    fold=lambda op, x, *_: (np.triu if op.attr("upper") else np.tril)(x, parameter(op, "k", 0)),
    ranges=lambda op, of: union([of(op.input), exactly(0)]),
    coupled_axes=last_two_axes,
    draw=lambda d: d.instance(d.data(d.shape(2)), k=d.maybe(d.between(-3, 3)), upper=d.flag()),
)


def _reversed_sequences(d: Draw) -> Instance:
    shape, time = d.shape(2, 4, least=1), d.between(0, 1)
    lengths = d.within([shape[1 - time]], 1, shape[time], 1)
    return d.instance(d.data(shape), lengths, time_axis=time, batch_axis=1 - time)


define(
    "ReverseSequence",
    Trait.REARRANGES,
    infer=same_shape,
    ranges=same_range,
    coupled_axes=lambda op: (op.attr("time_axis"),),
    draw=_reversed_sequences,
)
