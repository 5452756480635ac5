"""Fourier transforms and their windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, derived, resized
from ..drawing import Draw, Instance
from ..dtypes import FLOAT
from ..errors import NeedsOpset, require
from ..graph import Op, Value
from ..parameters import normal_axis, parameter, parameter_operand
from ..payloads import Array
from ..shapes import contents
from .casts import named_dtype


def _size_in(value: Value) -> Dim:
    return contents.sizes_in(value)[0]


def _half_spectrum(length: Dim) -> Dim:
    return length // 2 + 1 if isinstance(length, int) else derived("half spectrum", length)


def transformed_axis(op: Op) -> int:
    return normal_axis(parameter(op, "axis", -2), op.input.rank)


def transform_length(op: Op) -> Dim:
    """The number of points of a DFT."""
    if given := parameter_operand(op, "dft_length"):
        return _size_in(given)
    size = op.input.shape[transformed_axis(op)]
    if op.attr("inverse") and op.attr("onesided"):
        return 2 * (size - 1) if isinstance(size, int) else derived("whole spectrum", size)
    return size


def _transformed_shape(op: Op) -> Shape:
    length, axis = transform_length(op), transformed_axis(op)
    if op.attr("onesided") and op.attr("inverse"):
        return (*resized(op.input.shape, axis, length)[:-1], 1)
    return (*resized(op.input.shape, axis, _half_spectrum(length) if op.attr("onesided") else length)[:-1], 2)


def _axis_given(s: Statement) -> None:
    s.settings["axis"] = transformed_axis(s.op)  # the default changed


def _transforms(d: Draw) -> Instance:
    shape = d.shape(2, 3, least=2)
    inverse, onesided = d.flag(), d.flag()
    parts = 2 if inverse else 1 if onesided else d.between(1, 2)
    return d.instance(
        d.data((*shape, parts)),
        dft_length=d.between(2, 6) if d.chance(0.3) and not (inverse and onesided) else None,
        axis=d.maybe(d.between(1, len(shape) - 1)),
        inverse=inverse,
        onesided=onesided,
    )


define(
    "DFT",
    Trait.OPEN_ON_INFINITY,
    Trait.SPREADS,
    parameters=[Param("dft_length", scalar=True), Param("axis", scalar=True)],
    steps=[VersionStep(20, _axis_given, _axis_given)],
    infer=_transformed_shape,
    coupled_axes=lambda op: (transformed_axis(op), op.input.rank - 1),
    terms=transform_length,
    draw=_transforms,
)


def frame_length(op: Op) -> Dim:
    window, given = op.optional(2), parameter_operand(op, "frame_length")
    require(window or given, "it has neither a window nor a frame length")
    return _size_in(given) if given else window.shape[0] if window else 0


def _spectrogram_shape(op: Op) -> Shape:
    (batch, samples, *_), step, length = op.input.shape, _size_in(op.operands[1]), frame_length(op)
    if isinstance(samples, int) and isinstance(step, int) and isinstance(length, int):
        frames = contents.as_size((samples - length) // step + 1)
    else:
        frames = derived("frames", samples, step, length)
    return batch, frames, _half_spectrum(length) if op.attr("onesided") else length, 2


def _spectrograms(d: Draw) -> Instance:
    length, onesided = d.between(2, 6), d.flag()
    window = d.maybe(d.within([length], 0, 1))
    signal = d.data((d.between(1, 2), length + d.between(0, 6), 1))
    given = length if window is None else d.maybe(length)
    return d.instance(signal, None, window, frame_step=d.between(1, 3), frame_length=given, onesided=onesided)


define(
    "STFT",
    Trait.OPEN_ON_INFINITY,
    Trait.SPREADS,
    Trait.MISINFERRED,
    parameters=[Param("frame_step", scalar=True), Param("frame_length", scalar=True)],
    infer=_spectrogram_shape,
    coupled_axes=lambda op: (1, 2),
    terms=frame_length,
    draw=_spectrograms,
    told_by_types=("onesided",),
)


def _windows(d: Draw) -> Instance:
    return d.instance(
        d.fixed(d.between(2, 9), 0),
        periodic=d.flag(),
        output_datatype=d.option("output_datatype", 1, 11),
        alpha=d.maybe(0.5),
        beta=d.maybe(0.25),
    )


def _mel_weights(op: Op, bands: Array, length: Array, rate: Array, low: Array, high: Array) -> Array:
    """Triangles between neighbouring bins, which are evenly spaced in mel."""
    count, bins = int(bands) + 2, np.arange(int(length) // 2 + 1)[:, None]
    first, last = np.log1p(low / 700), np.log1p(high / 700)
    hertz = 700 * np.expm1(first + np.arange(count) * (last - first) / count)
    exact = (int(length) + 1) * hertz / int(rate)
    near_an_edge = (np.abs(exact - np.rint(exact)) < 1e-5 * exact).any()
    require(not near_an_edge and exact.max() < len(bins), "runtimes may put a corner in different bins")
    edges = np.floor(exact)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.where((bins > left) & (bins < right), slopes, 0))


def _mel_matrices(d: Draw) -> Instance:
    d.dtypes["T2"] = FLOAT
    sizes = (d.fixed(d.between(2, 4), 0), d.fixed(d.one_of(8, 16, 15), 0), d.fixed(8000, 0))
    return d.instance(*sizes, d.fixed(100, 3), d.fixed(3500, 3), output_datatype=d.maybe(1))


def _old_coefficients_named(s: Statement) -> None:
    s.settings |= _OLD_HAMMING


def _only_old_coefficients(s: Statement) -> None:
    if any(abs(s.settings.pop(name) - old) > 1e-6 for name, old in _OLD_HAMMING.items()):
        raise NeedsOpset("before opset 29, HammingWindow has other coefficients")


_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}
_WINDOW: dict[str, Any] = {
    "parameters": [Param("size", scalar=True)],
    "dtype": lambda op: named_dtype(op, "output_datatype"),
    "infer": lambda op: (_size_in(op.input),),
    "draw": _windows,
    "told_by_types": ("output_datatype",),
}
define("HannWindow BlackmanWindow", Trait.SOUND_BODY, Trait.CANCELS, **_WINDOW)
define(
    "HammingWindow",
    Trait.SOUND_BODY,
    Trait.CANCELS,
    steps=[VersionStep(29, _old_coefficients_named, _only_old_coefficients)],
    **_WINDOW,
)
define(
    "MelWeightMatrix",
    Trait.CANCELS,
    parameters=[Param("num_mel_bins", scalar=True), Param("dft_length", scalar=True)],
    dtype=lambda op: named_dtype(op, "output_datatype"),
    infer=lambda op: (_half_spectrum(_size_in(op.operands[1])), _size_in(op.input)),
    fold=_mel_weights,
    draw=_mel_matrices,
    told_by_types=("output_datatype",),
)
