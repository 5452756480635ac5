"""Reductions, the positions of extremes, and running totals."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .. import intervals
from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, product, unknowns
from ..drawing import Draw, Instance
from ..errors import Declined, IllTyped, NeedsOpset, require
from ..graph import Op
from ..intervals import ANYTHING, INF, Lookup, Range, absolute, exactly, loosened, multiply, summed, whole
from ..parameters import axis_of, integers, normal_axis, own_axis
from ..payloads import Array
from ..shapes import contents
from .elementwise import Kernel, same_shape


def reduced_axes(op: Op) -> tuple[int, ...]:
    """The axes that a reduction removes, in order."""
    rank = op.input.rank
    if axes := integers(op, "axes"):
        op.attr("noop_with_empty_axes")  # which then says nothing
        return tuple(sorted({normal_axis(axis, rank) for axis in axes}))
    return () if op.attr("noop_with_empty_axes") else tuple(range(rank))


def reduced_count(op: Op) -> Dim:
    return product(op.input.shape[axis] for axis in reduced_axes(op))


def _without(op: Op, axes: tuple[int, ...]) -> Shape:
    keep = op.attr("keepdims")
    return tuple(1 if a in axes else dim for a, dim in enumerate(op.input.shape) if keep or a not in axes)


def _reduced_shape(op: Op) -> Shape:
    try:
        return _without(op, reduced_axes(op))
    except Declined as declined:
        if isinstance(declined, IllTyped) or not op.attr("keepdims"):
            raise
        return unknowns(op.input.rank)


def _reductions(d: Draw) -> Instance:
    shape = d.shape(0 if d.chance(0.1) else 1)
    axes = d.axes(len(shape)) if shape and d.chance(0.85) else None
    return d.instance(
        d.data(shape), axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.one_of(None, None, 1)
    )


def _axes_as_attribute(s: Statement) -> None:
    if s.settings.pop("noop_with_empty_axes") and not integers(s.op, "axes"):
        raise NeedsOpset(f"before its axes were an operand, {s.code} always reduced something")


def _reduction(code: str, function: Kernel, *traits: Trait, since: int = 18, **parts: Any) -> None:
    def fold(op: Op, x: Array, *_: Any) -> Any:
        return function(x, axis=reduced_axes(op), keepdims=bool(op.attr("keepdims")))

    inexact = {} if Trait.SELECTS in traits else {"terms": reduced_count}
    define(
        code,
        Trait.REDUCES,
        *traits,
        *([Trait.OPEN_ON_INFINITY] if inexact else []),
        parameters=[Param("axes")],
        steps=[VersionStep(since, down=_axes_as_attribute)],
        infer=_reduced_shape,
        fold=fold,
        coupled_axes=reduced_axes,
        draw=_reductions,
        told_by_types=("keepdims",),
        **inexact,
        **parts,
    )


def _on_floats(function: Kernel) -> Kernel:
    """On integers, runtimes differ in where they round."""

    def fold(x: Array, **options: Any) -> Any:
        require(x.dtype.kind == "f" and x.size, "runtimes disagree")
        return function(x, **options)

    return fold


def _log_sum_exp(x: Array, **options: Any) -> Any:
    peak = np.nan_to_num(x.max(options["axis"], keepdims=True), posinf=0, neginf=0)
    total = np.log(np.exp(x - peak).sum(**options))
    return total + peak.reshape(np.shape(total))


def _sum_range(term: Callable[[Range], Range]) -> Callable[[Op, Lookup], Range]:
    return lambda op, of: summed(term(of(op.input)), reduced_count(op), op.output.dtype)


def _extreme_range(of_nothing: dict[str, Any]) -> Callable[[Op, Lookup], Range]:
    def transfer(op: Op, of: Lookup) -> Range:
        a, count = of(op.input), reduced_count(op)
        return a if isinstance(count, int) and count and not a.may_be_nan else a._replace(**of_nothing)

    return transfer


def _product_range(op: Op, of: Lookup) -> Range:
    a, count = of(op.input), reduced_count(op)
    if not a.integral or not a.finite or not isinstance(count, int) or (count > 64 and a.magnitude > 1):
        return ANYTHING
    size = whole(int(min(a.low, 0)), int(max(a.high, 1)))
    total = reduce(multiply, [size] * min(count, 64), whole(1, 1))
    return total._replace(may_be_negative_zero=True) if total.fits(op.output.dtype) else ANYTHING


def mean_range(op: Op, of: Lookup) -> Range:
    assert op.definition.terms is not None
    dtype, count = op.output.dtype, op.definition.terms(op)
    total = summed(of(op.input), count, dtype)
    if not isinstance(count, int) or not count or not total.within(*dtype.bounds):
        return Range(0, INF) if dtype.is_float and total.low >= 0 else ANYTHING
    return loosened(intervals.divide(total, exactly(count)), 4 * dtype.epsilon, 0 if dtype.is_float else 1)


def _product_of_sizes(op: Op, _: tuple[int, ...]) -> list[Dim] | None:
    factors = [each for each in contents.as_array(op.input).flat if each is not None]
    whole_vector = op.input.shape == (len(factors),) and reduced_axes(op) == (0,)
    return [product(factors)] if whole_vector and contents.are_sizes(*factors) else None


_EXTREME = (Trait.SELECTS, Trait.OPEN_ON_NAN)
_reduction("ReduceMax", np.max, *_EXTREME, ranges=_extreme_range({"low": -INF}))
_reduction("ReduceMin", np.min, *_EXTREME, ranges=_extreme_range({"high": INF}))
_reduction("ReduceSum", np.sum, Trait.MODULAR, Trait.WHOLE, since=13, ranges=_sum_range(lambda a: a))
_reduction(
    "ReduceProd", np.prod, Trait.MODULAR, Trait.WHOLE, ranges=_product_range, contents=_product_of_sizes
)
_reduction("ReduceMean", _on_floats(np.mean), ranges=mean_range)
_reduction("ReduceL1", lambda x, **o: np.abs(x).sum(**o), Trait.WHOLE, ranges=_sum_range(absolute))
_reduction(
    "ReduceSumSquare", lambda x, **o: (x * x).sum(**o), Trait.WHOLE, ranges=_sum_range(intervals.square)
)
_reduction("ReduceL2", _on_floats(lambda x, **o: np.sqrt((x * x).sum(**o))))
_reduction("ReduceLogSum", _on_floats(lambda x, **o: np.log(x.sum(**o))))
_reduction("ReduceLogSumExp", _on_floats(_log_sum_exp), Trait.TAKES_MASKS, Trait.OPEN_ON_NAN, Trait.CANCELS)


def _position(code: str, function: Kernel) -> None:
    def fold(op: Op, x: Array) -> Any:
        axis, keep = axis_of(op), bool(op.attr("keepdims"))
        if op.attr("select_last_index"):
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=keep)
        return function(x, axis, keepdims=keep)

    def draw(d: Draw) -> Instance:
        shape = d.shape(1, least=1)
        return d.instance(
            d.data(shape), axis=d.maybe(d.axis(len(shape))), keepdims=d.flag(), select_last_index=d.flag()
        )

    define(
        code,
        Trait.DECIDES,
        *_EXTREME,
        infer=lambda op: _without(op, own_axis(op)),
        fold=fold,
        ranges=lambda op, of: intervals.positions(op.input.shape[axis_of(op)]),
        coupled_axes=own_axis,
        draw=draw,
        told_by_types=("keepdims",),
    )


_position("ArgMax", np.argmax)
_position("ArgMin", np.argmin)


def axis_length(op: Op) -> Dim:
    return op.input.shape[axis_of(op)]


def _running(code: str, function: np.ufunc, *traits: Trait, **parts: Any) -> None:
    def fold(op: Op, x: Array, *_: Any) -> Any:
        axis = axis_of(op)
        flipped = (axis,) if op.attr("reverse") else ()
        totals = function.accumulate(np.flip(x, flipped), axis, x.dtype)
        if op.attr("exclusive"):
            totals = np.delete(np.insert(totals, 0, function.identity, axis), -1, axis)
        return np.flip(totals, flipped)

    def draw(d: Draw) -> Instance:
        shape = d.shape(1)
        return d.instance(d.data(shape), axis=d.axis(len(shape)), exclusive=d.flag(), reverse=d.flag())

    define(
        code,
        *traits,
        parameters=[Param("axis", scalar=True, decides_shape=False)],
        infer=same_shape,
        fold=fold,
        coupled_axes=own_axis,
        terms=axis_length,
        draw=draw,
        **parts,
    )


_running(
    "CumSum",
    np.add,
    Trait.MODULAR,
    Trait.WHOLE,
    ranges=lambda op, of: summed(of(op.input), axis_length(op), op.output.dtype, partial=True),
)
_running("CumProd", np.multiply)
_running("LogCumSumExp", np.logaddexp, Trait.SOUND_BODY, Trait.CANCELS, Trait.OPEN_ON_INFINITY)
