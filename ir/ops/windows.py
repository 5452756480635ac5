"""Operators that slide a window: convolutions and pools."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, agreed, derived, divided, product, static
from ..drawing import Draw, Instance
from ..errors import Declined, expect, require
from ..graph import Op, Value
from ..intervals import Lookup, Range, exactly, positions, union
from ..shapes import contents
from .elementwise import same_range
from .normalisation import coupled_count, spatial_axes
from .products import products_range
from .reductions import mean_range

Sizes = tuple[int, ...]
NEUTRAL = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


class Window(NamedTuple):
    """A window's geometry, with one entry for each spatial axis."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes

    @property
    def pads(self) -> Sizes:
        return self.before + self.after

    @property
    def reach(self) -> Sizes:
        """From the first tap to the last, both included."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True))


def weights_of(op: Op) -> Value:
    return op.operands[3 if op.kind.type == "QLinearConv" else 1]


def as_written(op: Op, kernel: Sizes | None = None) -> Window:
    """The geometry in the attributes, without what `auto_pad` adds."""
    kernel = kernel or op.attr("kernel_shape") or static(weights_of(op).shape[2:])
    count = len(kernel)
    strides, dilations = (op.attr(name) or (1,) * count for name in ("strides", "dilations"))
    pads = op.attr("pads") or (0,) * 2 * count
    if op.attr("auto_pad", "NOTSET") != "NOTSET":
        pads = (0,) * 2 * count
    expect(
        len(strides) == len(dilations) == count and len(pads) == 2 * count, "its attributes differ in length"
    )
    expect(min((*kernel, *strides, *dilations), default=1) > 0, "a kernel, stride or dilation is below 1")
    return Window(kernel, strides, dilations, pads[:count], pads[count:])


def _shared_out(window: Window, totals: list[int], more_after: bool) -> Window:
    before = tuple(total // 2 if more_after else total - total // 2 for total in totals)
    return window._replace(before=before, after=tuple(t - b for t, b in zip(totals, before, strict=True)))


def automatic_padding(op: Op) -> list[int]:
    """On each axis, what keeps the size but for the stride. It is negative where the windows are far apart."""
    written = as_written(op)
    rows = zip(static(op.input.shape[2:]), written.reach, written.strides, strict=True)
    return [(-(-size // stride) - 1) * stride + reach - size for size, reach, stride in rows]


def window(op: Op) -> Window:
    """The geometry of a convolution or pool, with `auto_pad` worked out."""
    written, mode = as_written(op), op.attr("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return written
    totals = automatic_padding(op)
    # With windows far apart the padding is negative: some runtimes then move them inward, and some do not.
    inward = any(total < (-1 if mode == "SAME_UPPER" else -2) for total in totals)
    dilated_pool = written.reach != written.kernel and not op.has(Trait.CONTRACTS)
    require(not inward and not dilated_pool, "runtimes disagree on its automatic padding")
    return _shared_out(written, [max(total, 0) for total in totals], mode == "SAME_UPPER")


def transposed_window(op: Op) -> Window:
    """The geometry of a ConvTranspose. Its pads crop the result, and `output_padding` is taken off them."""
    written, mode = as_written(op), op.attr("auto_pad")
    extra = op.attr("output_padding") or (0,) * len(written.kernel)
    wanted = op.attr("output_shape", ())[-len(extra) :]
    if wanted or mode.startswith("SAME"):
        space = static(op.input.shape[2:])
        wanted = wanted or [size * stride for size, stride in zip(space, written.strides, strict=True)]
        rows = zip(space, written.strides, written.reach, extra, wanted, strict=True)
        totals = [(size - 1) * stride + reach + more - out for size, stride, reach, more, out in rows]
        written = _shared_out(written, [max(total, 0) for total in totals], mode == "SAME_UPPER")
        if op.attr("output_shape"):  # what is missing is added at the end
            extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
    return written._replace(after=tuple(pad - more for pad, more in zip(written.after, extra, strict=True)))


def _count(op: Op, size: Dim, reach: int, stride: int, before: int, after: int) -> Dim:
    """How many windows fit along an axis."""
    same, ceil = op.attr("auto_pad", "").startswith("SAME"), bool(op.attr("ceil_mode"))
    if not isinstance(size, int):
        keeps_size = stride == 1 and (same or before + after == reach - 1)
        return size if keeps_size else derived("window", size, reach, stride, before, after, same, ceil)
    if same:
        return -(-size // stride)
    room = size + before + after - reach
    require(room >= 0, "runtimes disagree on a window that is larger than its operand")
    count = (-(-room // stride) if ceil else room // stride) + 1
    # A last window that would start in the padding is dropped. onnx's inference counts it before opset 22.
    return count - (ceil and (count - 1) * stride >= size + before)


def windowed(op: Op, space: Shape, geometry: Window) -> Shape:
    expect(len(space) == len(geometry.kernel), "its kernel does not fit its rank")
    columns = (space, geometry.reach, geometry.strides, geometry.before, geometry.after)
    return tuple(_count(op, *row) for row in zip(*columns, strict=True))


def convolved_shape(op: Op) -> Shape:
    (batch, channels, *space), (filters, per_group, *_) = op.input.shape, weights_of(op).shape
    agreed(channels, per_group * op.attr("group"))
    divided(filters, op.attr("group"))
    return batch, filters, *windowed(op, tuple(space), as_written(op))


def convolution_terms(op: Op) -> Dim:
    return product(weights_of(op).shape[1:])


def drawn_window(d: Draw, count: int) -> tuple[Sizes, dict[str, Any]]:
    """Spatial sizes, and settings whose window fits them."""
    more = d.one_of(0, 1, 3) if d.roomy and count < 3 else 0
    kernel = d.several(count, 1, (3 if count > 1 else 5) + 3 * more)
    strides = d.one_of(None, d.several(count, 1, 3 + more), kernel)
    dilations = d.several(count, 1, 2 + more) if d.has("dilations") and d.chance(0.3) else None
    auto_pad = d.option("auto_pad", "VALID", "SAME_UPPER", "SAME_LOWER") if d.chance(0.3) else None
    pads = [d.between(0, size - 1) for size in kernel * 2] if auto_pad is None and d.chance(0.6) else None
    steps = dilations or (1,) * count
    space = tuple(
        (size - 1) * step + d.between(1, 4 + 4 * d.roomy) for size, step in zip(kernel, steps, strict=True)
    )
    return space, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "auto_pad": auto_pad,
    }


def drawn_convolution(d: Draw, count: int = 0) -> tuple[Sizes, Sizes, dict[str, Any]]:
    """The shapes of the image and the weights, and the settings."""
    space, settings = drawn_window(d, count or d.one_of(1, 2, 2, 2, 3))
    groups, inputs, filters = d.one_of(1, 1, 2, 3), d.between(1, 3), d.between(1, 2)
    weights = (groups * filters, inputs, *settings["kernel_shape"])
    settings |= {"kernel_shape": d.maybe(settings["kernel_shape"]), "group": groups}
    return (d.one_of(1, 1, 2), groups * inputs, *space), weights, settings


def _convolutions(d: Draw) -> Instance:
    image, weights, settings = drawn_convolution(d)
    return d.instance(d.data(image), d.data(weights), d.maybe(d.data(weights[:1])), **settings)


CONVOLUTION: dict[str, Any] = {
    "coupled_axes": lambda op: range(1, op.input.rank),
    "told_by_types": ("kernel_shape",),
    "neutral": NEUTRAL,
}
define(
    "Conv",
    Trait.CONTRACTS,
    infer=convolved_shape,
    ranges=products_range,
    terms=convolution_terms,
    draw=_convolutions,
    **CONVOLUTION,
)


def _spread(space: Shape, geometry: Window) -> Shape:
    rows = zip(space, geometry.strides, geometry.reach, geometry.before, geometry.after, strict=True)
    return tuple(
        contents.as_size((size - 1) * stride + reach - before - after)
        if isinstance(size, int)
        else size * stride
        if reach - before - after == stride
        else derived("spread", size, stride, reach - before - after)
        for size, stride, reach, before, after in rows
    )


def _transposed_shape(op: Op) -> Shape:
    (batch, channels, *space), (inputs, per_group, *kernel) = op.input.shape, op.operands[1].shape
    agreed(channels, inputs)
    try:
        return batch, per_group * op.attr("group"), *_spread(tuple(space), transposed_window(op))
    except Declined:
        if all(isinstance(size, int) for size in (*space, *kernel)):
            raise
        sizes = op.attr("output_shape", ())[-len(space) :] or [contents.as_size(None) for _ in space]
        return batch, per_group * op.attr("group"), *sizes


def _transposed_convolutions(d: Draw) -> Instance:
    image, (filters, _, *kernel), settings = drawn_convolution(d)
    strides = settings["strides"] or (1,) * len(kernel)
    if settings["auto_pad"] is None and d.chance(0.3):
        settings["output_padding"] = [d.between(0, stride - 1) for stride in strides]
    elif settings["auto_pad"] is None and settings["pads"] is None and d.chance(0.3):
        rows = zip(image[2:], strides, kernel, settings["dilations"] or (1,) * len(kernel), strict=True)
        settings["output_shape"] = [
            max(1, (n - 1) * s + (k - 1) * step + d.between(-1, 1)) for n, s, k, step in rows
        ]
    if settings["pads"]:
        image = (*image[:2], *(size + 2 for size in image[2:]))
    weights = d.data((image[1], filters // settings["group"], *kernel))
    return d.instance(d.data(image), weights, d.maybe(d.data([filters])), **settings)


define(
    "ConvTranspose",
    Trait.CONTRACTS,
    Trait.MISINFERRED,
    infer=_transposed_shape,
    terms=lambda op: product(op.operands[1].shape[2:]) * divided(op.operands[1].shape[0], op.attr("group")),
    draw=_transposed_convolutions,
    **CONVOLUTION,
)


def _deformed_convolutions(d: Draw) -> Instance:
    image, weights, settings = drawn_convolution(d, 2)
    offset_groups = d.one_of(1, image[1])
    pads, strides, dilations = (settings[n] or (NEUTRAL[n],) * 4 for n in ("pads", "strides", "dilations"))
    out = [
        (image[2 + i] + pads[i] + pads[2 + i] - (weights[2 + i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in (0, 1)
    ]
    taps = offset_groups * math.prod(weights[2:])
    offsets, mask = d.within((image[0], 2 * taps, *out), -2, 2), d.within((image[0], taps, *out), 0, 1)
    bias = d.maybe(d.data(weights[:1]))
    return d.instance(
        d.data(image), d.data(weights), offsets, bias, d.maybe(mask), offset_group=offset_groups, **settings
    )


define(
    "DeformConv",
    Trait.CONTRACTS,
    Trait.PARTLY_SINGLE,
    infer=convolved_shape,
    terms=convolution_terms,
    draw=_deformed_convolutions,
    **CONVOLUTION,
)


def _causal_shapes(op: Op) -> list[Shape]:
    (taps,) = static(op.operands[1].shape[2:])
    return [op.input.shape, (*op.input.shape[:2], (taps - 1) * op.attr("dilation", 1))]


def _causal_convolutions(d: Draw) -> Instance:
    (batch, channels, length), taps, dilation = (
        d.shape(3, 3, least=1),
        d.between(2, 4),
        d.option("dilation", 2),
    )
    return d.instance(
        d.data((batch, channels, length)),
        d.data((channels, 1, taps)),
        d.maybe(d.data([channels])),
        d.maybe(d.data((batch, channels, (taps - 1) * (dilation or 1)))),
        results=2,
        dilation=dilation,
        activation=d.option("activation", "silu", "swish"),
    )


define(
    "CausalConvWithState",
    Trait.SOUND_BODY,
    Trait.CONTRACTS,
    Trait.CANCELS,
    infer=_causal_shapes,
    coupled_axes=spatial_axes,
    terms=lambda op: op.operands[1].shape[2],
    draw=_causal_convolutions,
)


def pooled_shape(op: Op) -> Shape:
    batch, channels, *space = op.input.shape
    written = as_written(op)
    if op.attr("auto_pad").startswith("SAME") and written.reach != written.kernel:
        return batch, channels, *(contents.as_size(None) for _ in space)  # runtimes disagree
    return batch, channels, *windowed(op, tuple(space), written)


def _pools(d: Draw) -> Instance:
    space, settings = drawn_window(d, d.one_of(1, 2, 2, 2, 3))
    if settings["auto_pad"] or settings["dilations"]:  # runtimes disagree on a window that is all padding
        settings |= {"pads": None, "dilations": None if settings["auto_pad"] else settings["dilations"]}
    return d.instance(
        d.data((d.one_of(1, 1, 2), d.between(1, 3), *space)),
        results=d.one_of(1, 1, 2),
        ceil_mode=None if settings["auto_pad"] else d.one_of(None, None, 1),
        count_include_pad=d.flag(),
        storage_order=d.one_of(None, None, 1),
        p=d.option("p", 1, 2, 3),
        **settings,
    )


def _max_pool_ranges(op: Op, of: Lookup) -> list[Range]:
    a = of(op.input)  # a window that is all padding, NaN or -inf gives the lowest finite value
    padded = any(op.attr("pads", ())) or op.attr("ceil_mode") or op.attr("auto_pad").startswith("SAME")
    written, places = as_written(op), positions(product(op.input.shape))
    thin = all(pad < size for pad, size in zip(written.pads, written.kernel * 2, strict=True))
    if a.finite and (not padded or (thin and written.reach == written.kernel)):
        return [a, places]
    return [union([a, exactly(op.input.dtype.bounds[0])])]


def _same_count_of_windows(s: Statement) -> None:
    """The standard counts a last window that starts in the padding only before opset 22."""
    if s.op.attr("ceil_mode"):
        geometry = window(s.op)
        rows = zip(
            static(s.op.input.shape[2:]),
            static(s.op.output.shape[2:]),
            *geometry[1:],
            geometry.reach,
            strict=True,
        )
        for size, count, stride, _, before, after, reach in rows:
            dropped = -(-(size + before + after - reach) // stride) + 1 != count
            require(not dropped, "with ceil_mode, the opsets count its last window differently")


_POOLS = (Trait.OPEN_ON_INFINITY, Trait.MISINFERRED)
_POOL: dict[str, Any] = {
    "steps": [VersionStep(22, down=_same_count_of_windows)],
    "infer": pooled_shape,
    "coupled_axes": spatial_axes,
    "draw": _pools,
    "neutral": NEUTRAL,
}
define("MaxPool", Trait.SELECTS, Trait.OPEN_ON_NAN, *_POOLS, ranges=_max_pool_ranges, **_POOL)
define("AveragePool LpPool", *_POOLS, terms=lambda op: math.prod(op.attr("kernel_shape")), **_POOL)

_GLOBAL: dict[str, Any] = {
    "infer": lambda op: (*op.input.shape[:2], *(1 for _ in spatial_axes(op))),
    "coupled_axes": spatial_axes,
    "draw": lambda d: d.instance(d.data(d.shape(3, least=1)), p=d.option("p", 1, 2, 3)),
}
define("GlobalAveragePool", Trait.OPEN_ON_INFINITY, ranges=mean_range, terms=coupled_count, **_GLOBAL)
define("GlobalLpPool", Trait.OPEN_ON_INFINITY, terms=coupled_count, **_GLOBAL)
define(
    "GlobalMaxPool", Trait.SELECTS, Trait.OPEN_ON_NAN, Trait.OPEN_ON_INFINITY, ranges=same_range, **_GLOBAL
)


def _unpooled_shape(op: Op) -> Shape:
    if given := op.optional(2):
        return contents.sizes_in(given)
    return *op.input.shape[:2], *_spread(op.input.shape[2:], as_written(op))


def _unpools(d: Draw) -> Instance:
    shape = d.shape(3, 4, least=1)
    kernel = d.several(len(shape) - 2, 2, 3)
    strides, pads = d.maybe(kernel), d.maybe((0,) * len(kernel) + (1,) * len(kernel))
    rows = zip(shape[2:], strides or (1,) * len(kernel), kernel, strict=True)
    out = (*shape[:2], *((size - 1) * stride + taps - bool(pads) for size, stride, taps in rows))
    places = d.numpy.choice(math.prod(out), shape, replace=False)
    return d.instance(
        d.data(shape),
        d.fixed(places, 1),
        output_shape=d.maybe(out),
        kernel_shape=kernel,
        strides=strides,
        pads=pads,
    )


define(
    "MaxUnpool",
    Trait.SELECTS,
    Trait.CAN_FAIL,
    parameters=[Param("output_shape")],
    infer=_unpooled_shape,
    ranges=lambda op, of: union([of(op.input), exactly(0)]),
    draw=_unpools,
    neutral=NEUTRAL,
)


def _image_shape(op: Op) -> Shape:
    batch, columns, _ = op.input.shape
    block = product(contents.sizes_in(op.operands[2]))
    return batch, divided(columns, block), *contents.sizes_in(op.operands[1])


def _columns(d: Draw) -> Instance:
    space, settings = drawn_window(d, d.one_of(2, 2, 3))
    kernel, count = settings.pop("kernel_shape"), len(space)
    pads, strides, dilations = (
        np.array(settings[n] or (NEUTRAL[n],) * 2 * count) for n in ("pads", "strides", "dilations")
    )
    room = np.array(space) + pads[:count] + pads[count:] - (np.array(kernel) - 1) * dilations[:count] - 1
    shape = (d.between(1, 2), d.between(1, 2) * math.prod(kernel), int(np.prod(room // strides[:count] + 1)))
    return d.instance(d.data(shape), image_shape=space, block_shape=kernel, **settings)


define(
    "Col2Im",
    parameters=[Param("image_shape"), Param("block_shape")],
    infer=_image_shape,
    coupled_axes=lambda op: (1, 2),
    terms=lambda op: product(contents.sizes_in(op.operands[2])),
    draw=_columns,
    neutral=NEUTRAL,
)
