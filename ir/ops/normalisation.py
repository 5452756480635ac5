"""Normalisations and softmaxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..definition import Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, product, static
from ..drawing import Draw, Instance
from ..errors import Declined, NeedsOpset, expect
from ..graph import Op
from ..intervals import Lookup, Range, approximate, whole
from ..parameters import axis_of, normal_axis, own_axis
from ..payloads import Array
from ..types import TensorType
from .casts import named_dtype
from .elementwise import same_shape

_STATISTICS = (Trait.OPEN_ON_INFINITY, Trait.CANCELS)


def coupled_count(op: Op) -> Dim:
    """How many elements are normalised together."""
    assert op.definition.coupled_axes is not None
    return product(op.input.shape[axis] for axis in op.definition.coupled_axes(op))


def softmax_axes(op: Op) -> range:
    """The axes that are normalised together: before opset 13, all from `axis` on."""
    axis = axis_of(op)
    return range(axis, axis + 1 if op.kind.version >= 13 else op.input.rank)


def _softmax_shape(op: Op) -> Shape:
    axis_of(op)
    return op.input.shape


def _log_softmax(op: Op, x: Array) -> Any:
    axes = tuple(softmax_axes(op))
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _softmax_range(op: Op, of: Lookup) -> Range:
    return approximate(Range(0, 1, False, not of(op.input).finite), op.output.dtype)._replace(low=0)


def _on_the_last_axis(s: Statement) -> None:
    """The two meanings of `axis` agree only there."""
    if s.settings["axis"] != -1 and axis_of(s.op) != s.op.input.rank - 1:
        raise NeedsOpset(f"the axis of {s.code} means something else before opset 13")
    s.settings["axis"] = -1


def _softmaxes(d: Draw) -> Instance:
    shape = d.shape(2 if d.kind.version < 13 else 1, least=d.one_of(0, 1, 1))
    return d.instance(d.data(shape), axis=d.maybe(d.axis(len(shape))))


_SOFTMAX: dict[str, Any] = {
    "steps": [VersionStep(13, _on_the_last_axis, _on_the_last_axis)],
    "infer": _softmax_shape,
    "coupled_axes": softmax_axes,
    "draw": _softmaxes,
}
define(
    "Softmax",
    Trait.SOFTMAX,
    Trait.OPEN_ON_INFINITY,
    fold=lambda op, x: np.exp(_log_softmax(op, x)),
    ranges=_softmax_range,
    terms=coupled_count,
    **_SOFTMAX,
)
define("LogSoftmax", Trait.SOFTMAX, *_STATISTICS, fold=_log_softmax, terms=coupled_count, **_SOFTMAX)
define(
    "Hardmax",
    Trait.SOFTMAX,
    Trait.EXACT,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    Trait.OPEN_ON_INFINITY,
    ranges=lambda op, of: whole(0, 1),
    **_SOFTMAX,
)


def trailing_axes(op: Op) -> range:
    """The axes from `axis` on."""
    return range(normal_axis(op.attr("axis", -1), op.input.rank), op.input.rank)


def _layer_norm_types(op: Op) -> list[Any]:
    shape, axes = op.input.shape, trailing_axes(op)
    statistics = TensorType(
        named_dtype(op, "stash_type") or op.input.dtype, (*shape[: axes[0]], *(1,) * len(axes))
    )
    return [shape, statistics, statistics]


def _epsilon(d: Draw) -> float | None:
    return d.option("epsilon", 1e-3, 0.5)


def _layer_norms(d: Draw) -> Instance:
    shape = d.shape(1, least=1)
    axis = d.axis(len(shape))
    weights = [d.data(d.one_of(shape[axis:], shape[axis:], d.broadcastable(shape)), slot) for slot in (1, 1)]
    if d.kind.type == "RMSNormalization":
        d.dtypes["V"] = d.dtype()
        weights = [d.data(weights[0].shape, 1)]
    return d.instance(
        d.data(shape),
        *weights[: d.between(1, 2)],
        results=d.one_of(1, 1, 1, 2, 3),
        axis=axis,
        epsilon=_epsilon(d),
        stash_type=d.maybe(1),
    )


_TRAILING: dict[str, Any] = {"coupled_axes": trailing_axes, "terms": coupled_count, "draw": _layer_norms}
define("LayerNormalization", *_STATISTICS, infer=_layer_norm_types, **_TRAILING)
define("RMSNormalization", Trait.OPEN_ON_INFINITY, infer=same_shape, **_TRAILING)


def spatial_axes(op: Op) -> range:
    return range(2, op.input.rank)


def _instance_norms(d: Draw) -> Instance:
    shape = d.shape(3, least=1)
    return d.instance(d.data(shape), d.data(shape[1:2]), d.data(shape[1:2]), epsilon=_epsilon(d))


def _group_norms(d: Draw) -> Instance:
    groups, size = d.several(2, 1, 3)
    shape = (d.size(1), groups * size, *d.shape(1, 2, least=1))
    length = [groups if d.kind.version < 21 else shape[1]]
    return d.instance(
        d.data(shape),
        d.data(length),
        d.data(length),
        num_groups=groups,
        epsilon=_epsilon(d),
        stash_type=d.maybe(1),
    )


def _scales_changed(s: Statement) -> None:
    raise NeedsOpset(
        "GroupNormalization has a scale for each group before opset 21, and for each channel since"
    )


define(
    "InstanceNormalization",
    *_STATISTICS,
    infer=same_shape,
    coupled_axes=spatial_axes,
    terms=coupled_count,
    draw=_instance_norms,
)
define(
    "GroupNormalization",
    *_STATISTICS,
    steps=[VersionStep(21, _scales_changed, _scales_changed)],
    infer=same_shape,
    coupled_axes=lambda op: range(1, op.input.rank),
    terms=coupled_count,
    draw=_group_norms,
)


def is_training(op: Op) -> bool:
    """Whether a BatchNormalization takes its statistics from the batch."""
    return bool(op.attr("training_mode")) or len(op.results) > 1


def _batch_norm_types(op: Op) -> list[Any]:
    return [op.input.shape, *[op.operands[3].type] * 4]


def _at_inference(s: Statement) -> None:
    if is_training(s.op):
        raise Declined("its training form differs between the opsets")
    s.results = 1


def _batch_norms(d: Draw) -> Instance:
    shape, training = d.shape(2, least=1), d.has("training_mode") and d.chance(0.2)
    spatial = d.one_of(None, None, 0) if d.has("spatial") else None
    each = shape[1:] if spatial == 0 else shape[1:2]
    if d.chance(0.8) or training:  # onnx.reference gives the running statistics the data's type
        d.dtypes |= dict.fromkeys(("T1", "T2", "U"), d.dtype())
    return d.instance(
        d.data(shape),
        *(d.within(each, low, 2, slot) for slot, low in ((1, -2), (2, -2), (3, -2), (4, 0.1))),
        results=3 if training else 1,
        epsilon=_epsilon(d),
        momentum=d.maybe(0.5),
        spatial=spatial,
        training_mode=1 if training else None,
    )


define(
    "BatchNormalization",
    *_STATISTICS,
    steps=[VersionStep(9, _at_inference, _at_inference), VersionStep(14, _at_inference, _at_inference)],
    infer=_batch_norm_types,
    coupled_axes=lambda op: [axis for axis in range(op.input.rank) if axis != 1] if is_training(op) else (),
    draw=_batch_norms,
)


def variance_axes(op: Op) -> list[int]:
    return [normal_axis(axis, op.input.rank) for axis in op.attr("axes") or range(op.input.rank)]


def _mean_variance_norms(d: Draw) -> Instance:
    shape = d.shape(4, 4, least=2) if d.chance() else d.shape(1, 4, least=2)
    axes = (
        None if len(shape) == 4 and d.chance() else sorted(axis % len(shape) for axis in d.axes(len(shape)))
    )
    return d.instance(d.within(shape, -3, 3), axes=axes, epsilon=d.option("epsilon", 1e-3))


define(
    "MeanVarianceNormalization",
    *_STATISTICS,
    infer=same_shape,
    coupled_axes=variance_axes,
    terms=coupled_count,
    draw=_mean_variance_norms,
)


def _lp_norms(d: Draw) -> Instance:
    shape = d.shape(1, least=1)
    return d.instance(d.data(shape), axis=d.maybe(d.axis(len(shape))), p=d.option("p", 1, 2))


def _local_shape(op: Op) -> Shape:
    expect(op.input.rank >= 2 and op.attr("size") > 0, "it needs channels, and a size above 0")
    return op.input.shape


def _local_norms(d: Draw) -> Instance:
    shape = static(d.shape(4, 4, least=1) if d.chance(0.8) else d.shape(3, least=1))
    settings = {"alpha": d.maybe(0.5), "beta": d.maybe(0.5), "bias": d.maybe(2.0)}
    return d.instance(d.data(shape), size=d.one_of(1, 3, 3, 5, 2), **settings)


define(
    "LpNormalization",
    Trait.OPEN_ON_INFINITY,
    infer=_softmax_shape,
    coupled_axes=own_axis,
    terms=coupled_count,
    draw=_lp_norms,
)
define(
    "LRN",
    Trait.OPEN_ON_INFINITY,
    infer=_local_shape,
    coupled_axes=lambda op: (1,),
    terms=coupled_count,
    draw=_local_norms,
)
