"""Operators that read an image between its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, derived, static, unknown
from ..drawing import Draw, Instance
from ..dtypes import FLOAT
from ..errors import Declined, NeedsOpset, expect, require
from ..graph import Op, Value
from ..intervals import ANYTHING, Lookup, Range
from ..parameters import normal_axis, parameter, parameter_operand
from ..shapes import contents
from ..tensor import Tensor

_MODE = "coordinate_transformation_mode"


class Factors(NamedTuple):
    """What a Resize is given, for every axis."""

    name: str  # `scales` or `sizes`
    items: list[float]


def _given(op: Op, name: str) -> Value | None:
    value = parameter_operand(op, name)
    return value if value is not None and value.known_shape != (0,) else None


def resized_axes(op: Op) -> list[int]:
    return [normal_axis(axis, op.input.rank) for axis in op.attr("axes") or range(op.input.rank)]


def _for_every_axis(op: Op, items: Any, others: Any) -> list[Any]:
    axes = resized_axes(op)
    expect(len(items) == len(axes), "it has not one factor for each axis")
    by_axis = dict(zip(axes, items, strict=True))
    return [by_axis.get(axis, other) for axis, other in enumerate(others)]


def _common_scale(op: Op) -> float | None:
    """The one scale of a Resize that keeps the aspect ratio."""
    policy = op.attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch" or _given(op, "sizes") is None:
        return None
    before = static(op.input.shape[axis] for axis in resized_axes(op))
    ratios = np.array(parameter(op, "sizes"), np.float32) / np.array(before, np.float32)
    return float(np.min(ratios) if policy == "not_larger" else np.max(ratios))


def resize_factors(op: Op) -> Factors:
    if (scale := _common_scale(op)) is not None:
        return Factors("kept", _for_every_axis(op, [scale] * len(resized_axes(op)), [1.0] * op.input.rank))
    if _given(op, "sizes") is not None:
        op.optional(2), op.attr("axes")  # the scales are then empty, and the result tells the axes
        return Factors("sizes", list(static(op.output.shape)))
    return Factors("scales", _for_every_axis(op, parameter(op, "scales", ()), [1.0] * op.input.rank))


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))  # in float32, as runtimes have it
    return size * int(scale) if scale == int(scale) else derived("scaled", size, scale)


def _resized_shape(op: Op) -> Shape:
    shape = op.input.shape
    try:
        if (scale := _common_scale(op)) is not None:
            axes = resized_axes(op)
            return tuple(
                int(np.floor(np.float32(scale) * np.float32(static([size])[0]) + 0.5))
                if axis in axes
                else size
                for axis, size in enumerate(shape)
            )
        if (sizes := _given(op, "sizes")) is not None:
            return tuple(_for_every_axis(op, contents.sizes_in(sizes), shape))
        return tuple(map(_scaled, shape, resize_factors(op).items))
    except Declined as declined:
        if type(declined) is not Declined:
            raise
        return tuple(unknown() if axis in resized_axes(op) else size for axis, size in enumerate(shape))


def _resized_range(op: Op, of: Lookup) -> Range:
    return (
        of(op.input) if op.attr("mode") == "nearest" and op.attr(_MODE) != "tf_crop_and_resize" else ANYTHING
    )


def _empty() -> Value:
    return Value.constant(Tensor.of(np.zeros(0), FLOAT), "empty")


def _as_resize(s: Statement) -> None:
    s.code = "Resize"


def _modes_spelt_out(s: Statement) -> None:
    scales = s.settings["scales"]
    shrinks = s.range(scales).low < 1 if isinstance(scales, Value) else min(scales) < 1
    require(
        s.settings["mode"] != "nearest" or not shrinks,
        "opset 10 does not say which element is nearest when shrinking",
    )
    s.settings |= {_MODE: "asymmetric", "nearest_mode": "floor", "roi": _empty()}


def _only_asymmetric(s: Statement) -> None:
    factors, mode = resize_factors(s.op), s.settings["mode"]
    enlarges_by_floor = s.settings["nearest_mode"] == "floor" and min(factors.items) >= 1
    if (
        s.settings[_MODE] != "asymmetric"
        or factors.name != "scales"
        or not (mode == "linear" or enlarges_by_floor)
    ):
        raise NeedsOpset("before opset 11, Resize has only asymmetric coordinates and scales")
    s.settings = {"mode": mode, "scales": s.settings["scales"]}


def _as_upsample(s: Statement) -> None:
    if min(resize_factors(s.op).items) < 1:
        raise NeedsOpset("before opset 10, nothing shrinks an image")
    s.code = "Upsample"


def _empty_operands_left_out(s: Statement) -> None:
    for name in ("roi", "scales", "sizes"):
        if isinstance(given := s.settings.get(name), Value) and given.known_shape == (0,):
            del s.settings[name]


def _empty_operands_given(s: Statement) -> None:
    for name in ("roi", "scales"):
        if s.settings.get(name) is None:
            s.settings[name] = _empty()


def _factors_for_every_axis(s: Statement) -> None:
    if s.settings.pop("axes", None):
        factors = resize_factors(s.op)
        if factors.name == "kept" or s.settings[_MODE] == "tf_crop_and_resize":
            raise NeedsOpset("before opset 18, Resize has no axes")
        s.settings[factors.name] = tuple(factors.items)


def _resizes(d: Draw) -> Instance:
    shape = (d.one_of(1, 1, 2), d.between(1, 2), *d.several(d.one_of(1, 2, 2, 2, 3), 2, 5))
    mode = d.option(
        "mode", "nearest", "linear", *(["cubic"] if len(shape) == 4 and d.dtype().is_float else [])
    )
    choices = (1, 2, 2, 3, 1.5) if d.kind.version < 11 else (1, 2, 2, 3, 1.5, 0.5, 0.7, 1.7)
    scales = [1, 1, *(d.one_of(*choices) for _ in shape[2:])]
    coordinates = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    transformation = d.option(_MODE, *coordinates, "tf_half_pixel_for_nn", "tf_crop_and_resize")
    axes = list(range(2, len(shape))) if d.has("axes") and d.chance(0.3) else None
    first = 2 if axes else 0
    settings: dict[str, Any] = {"scales": scales[first:]}
    if d.has("sizes") and d.chance(0.4):
        sizes = [max(1, int(size * scale)) for size, scale in zip(shape, scales, strict=True)]
        policy = d.option("keep_aspect_ratio_policy", "not_larger", "not_smaller") if axes else None
        settings = {"sizes": sizes[first:], "keep_aspect_ratio_policy": policy}
    if transformation == "tf_crop_and_resize":
        settings |= {"roi": _region(d, scales[first:]), "extrapolation_value": d.maybe(5.0)}
    if d.kind.version == 11:
        settings = {"roi": [], "scales": []} | settings
    smooths = mode in ("linear", "cubic") and d.dtype().is_float and d.chance(0.2)
    return d.instance(
        d.data(shape),
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=d.option("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=d.maybe(-0.5) if mode == "cubic" else None,
        exclude_outside=d.flag() if mode == "cubic" else None,
        antialias=1 if smooths else None,
        **settings,
    )


def _region(d: Draw, scales: Sequence[float]) -> list[float]:
    """Runtimes disagree on cropping an axis that keeps its size."""
    starts = [0 if scale == 1 else d.one_of(0, 0.25, -0.25) for scale in scales]
    return starts + [1 if scale == 1 else d.one_of(1, 0.75) for scale in scales]


_RESIZES = (Trait.OPEN_ON_INFINITY, Trait.MISINFERRED)
_RESIZE: dict[str, Any] = {
    # A cubic weight is a polynomial in float32 whose terms cancel, so it is off by ULPs of 1 however small it is.
    "coarseness": lambda op: 4 * FLOAT.epsilon if op.attr("mode") == "cubic" else 0,
    "infer": _resized_shape,
    "ranges": _resized_range,
    "terms": lambda op: 4,
    "draw": _resizes,
}
define(
    "Resize",
    *_RESIZES,
    parameters=[Param("roi"), Param("scales"), Param("sizes")],
    steps=[
        VersionStep(10, down=_as_upsample),
        VersionStep(11, _modes_spelt_out, _only_asymmetric, adds={"mode": ["cubic"]}),
        VersionStep(
            13, _empty_operands_left_out, _empty_operands_given, drops={_MODE: ["tf_half_pixel_for_nn"]}
        ),
        VersionStep(18, down=_factors_for_every_axis),
        VersionStep(19, adds={_MODE: ["half_pixel_symmetric"]}),
    ],
    **_RESIZE,
)
define(
    "Upsample",
    *_RESIZES,
    parameters=[Param("scales")],
    steps=[VersionStep(10, _as_resize, adds={"mode": ["cubic"]})],
    **_RESIZE,
)


def _sampled_shape(op: Op) -> Shape:
    image, grid = (value.shape for value in op.operands)
    expect(len(image) == len(grid), "the ranks differ")
    return image[0], image[1], *grid[1:-1]


def _modes_for_any_rank(s: Statement) -> None:
    s.settings["mode"] = s.settings["mode"].removeprefix("bi")


def _modes_for_images(s: Statement) -> None:
    if s.op.input.rank != 4:
        raise NeedsOpset("before opset 20, GridSample takes only images")
    s.settings["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(
        s.settings["mode"], s.settings["mode"]
    )


def _grid_samples(d: Draw) -> Instance:
    count, batch = 3 if d.kind.version >= 20 and d.chance(0.25) else 2, d.between(1, 2)
    d.dtypes.setdefault("T2", d.dtype() if d.dtype().is_float else FLOAT)
    return d.instance(
        d.data((batch, d.between(1, 2), *d.several(count, 2, 4))),
        d.within((batch, *d.several(count, 1, 3), count), -1.6, 1.6, 1),
        mode=d.option("mode", "nearest", "linear", "bilinear", *(("cubic", "bicubic") if count == 2 else ())),
        padding_mode=d.option("padding_mode", "zeros", "border", "reflection"),
        align_corners=d.flag(),
    )


define(
    "GridSample",
    Trait.PARTLY_SINGLE,
    Trait.OPEN_ON_INFINITY,
    Trait.CANCELS,
    steps=[
        VersionStep(
            20,
            _modes_for_any_rank,
            _modes_for_images,
            {"mode": ["linear", "cubic"]},
            {"mode": ["bilinear", "bicubic"]},
        )
    ],
    infer=_sampled_shape,
    coupled_axes=lambda op: range(2, op.input.rank),
    terms=lambda op: 16,
    draw=_grid_samples,
)


def _grid_shape(op: Op) -> Shape:
    batch, _, *space = contents.sizes_in(op.operands[1])
    return batch, *space, len(space)


def _affine_grids(d: Draw) -> Instance:
    count, batch = d.between(2, 3), d.between(1, 2)
    return d.instance(
        d.data((batch, count, count + 1)), size=(batch, 1, *d.several(count, 2, 4)), align_corners=d.flag()
    )


define(
    "AffineGrid",
    Trait.OPEN_ON_INFINITY,
    Trait.CANCELS,
    parameters=[Param("size")],
    infer=_grid_shape,
    terms=lambda op: 4,
    draw=_affine_grids,
)


def _boxes(d: Draw, count: int) -> Any:
    corners = d.numpy.uniform(-0.5, 3, (count, 2))
    return np.concatenate([corners, corners + d.numpy.uniform(0.2, 3, (count, 2))], 1)


def _aligned_regions(d: Draw) -> Instance:
    shape, count = (*d.several(2, 1, 2), *d.several(2, 3, 5)), d.between(1, 3)
    return d.instance(
        d.data(shape),
        d.fixed(_boxes(d, count), 1),
        d.within([count], 0, shape[0] - 1, 2),
        mode=d.option("mode", "avg", "max"),
        output_height=d.maybe(2),
        output_width=d.maybe(3),
        sampling_ratio=d.one_of(None, 1, 2, 2),
        spatial_scale=d.maybe(0.5),
        coordinate_transformation_mode=d.option(_MODE, "half_pixel", "output_half_pixel"),
    )


def _old_coordinates_named(s: Statement) -> None:
    s.settings[_MODE] = "output_half_pixel"


def _only_old_coordinates(s: Statement) -> None:
    if s.settings.pop(_MODE) != "output_half_pixel":
        raise NeedsOpset("before opset 16, RoiAlign has no half_pixel mode")


def _pooled_regions(d: Draw) -> Instance:
    shape, count = (*d.several(2, 1, 2), *d.several(2, 3, 5)), d.between(1, 3)
    regions = np.concatenate([d.numpy.integers(0, shape[0], (count, 1)), np.abs(_boxes(d, count)) // 1], 1)
    return d.instance(
        d.data(shape), d.fixed(regions, 1), pooled_shape=d.several(2, 1, 2), spatial_scale=d.maybe(0.5)
    )


define(
    "RoiAlign",
    Trait.OPEN_ON_INFINITY,
    Trait.CANCELS,
    steps=[VersionStep(16, _old_coordinates_named, _only_old_coordinates)],
    infer=lambda op: (
        op.operands[1].shape[0],
        op.input.shape[1],
        op.attr("output_height"),
        op.attr("output_width"),
    ),
    terms=lambda op: 16,
    draw=_aligned_regions,
    told_by_types=("output_height", "output_width"),
)
define(
    "MaxRoiPool",
    Trait.OPEN_ON_NAN,
    Trait.OPEN_ON_INFINITY,
    infer=lambda op: (op.operands[1].shape[0], op.input.shape[1], *op.attr("pooled_shape")),
    draw=_pooled_regions,
    told_by_types=("pooled_shape",),
)
