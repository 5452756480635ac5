"""Operators that make a tensor from sizes, and those that draw random numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..definition import Param, Trait, define
from ..dims import Dim, Shape, Symbolic, static, unknown
from ..drawing import Draw, Instance
from ..dtypes import FLOAT, DType
from ..errors import require
from ..graph import Op
from ..intervals import ANYTHING, Lookup, Range, of_tensor, union, whole
from ..payloads import Array
from ..shapes import contents
from ..tensor import Tensor
from .casts import named_dtype
from .elementwise import same_shape

# The frontend turns every Constant that it understands into a value, so this is seldom an op.
define("Constant", Trait.EXACT, draw=lambda d: d.instance(value=Tensor.of(d.values(d.shape(), FLOAT))))


def fill_of(op: Op) -> Tensor:
    """The element of a ConstantOfShape, as a scalar."""
    given: Tensor | None = op.attr("value")
    return given.reshaped(()) if given else Tensor.of(0, FLOAT)


define(
    "ConstantOfShape",
    Trait.MOVES_DATA,
    parameters=[Param("shape", "input")],
    dtype=lambda op: fill_of(op).dtype,
    infer=lambda op: contents.sizes_in(op.input),
    contents=lambda op, shape: np.full(shape, fill_of(op).array().item(), object),
    fold=lambda op, _: np.broadcast_to(fill_of(op).array(), static(op.output.shape)),
    ranges=lambda op, of: of_tensor(fill_of(op)),
    draw=lambda d: d.instance(d.sizes(d.shape()), value=d.maybe(Tensor.of(d.values([1], d.result_dtype())))),
)


def _like_dtype(op: Op) -> DType:
    return named_dtype(op, "dtype") or op.input.dtype


define(
    "EyeLike",
    Trait.COUPLES_TYPES,
    Trait.EXACT,
    dtype=_like_dtype,
    infer=same_shape,
    ranges=lambda op, of: whole(0, 1),
    draw=lambda d: d.instance(
        d.data(d.shape(2, 2)), k=d.maybe(d.between(-2, 2)), dtype=d.maybe(int(d.result_dtype()))
    ),
    told_by_types=("dtype",),
)


_DRIFT_ULPS = 4  # of the largest element: between adding up a step and multiplying it


def _range_shape(op: Op) -> Shape:
    start, limit, step = (v.content[0] if v.content else v.scalar for v in op.operands)
    if isinstance(limit, Symbolic) and (start, step) == (0, 1):
        return (limit,)
    if step and all(
        isinstance(each, int | float) and float(each).is_integer() for each in (start, limit, step)
    ):
        return (max(0, -int((start - limit) // step)),)  # type: ignore[operator]
    if step and isinstance(start, float) and isinstance(limit, float) and isinstance(step, float):
        return (_fractional_count(start, limit, step, op.input.dtype),)
    return (unknown(),)


def _fractional_count(start: float, limit: float, step: float, dtype: DType) -> Dim:
    """It is known only where the precision of the division does not change it."""
    kinds = (dtype.numpy.type, np.float32, np.float64)
    with np.errstate(all="ignore"):
        counts = {float(np.ceil(one(two(limit) - two(start)) / one(step))) for one in kinds for two in kinds}
    return max(0, int(count)) if len(counts) == 1 and math.isfinite(count := counts.pop()) else unknown()


def _counted_entries(op: Op, shape: tuple[int, ...]) -> list[int] | None:
    start, _, step = (contents.as_array(value).item() for value in op.operands)
    return (
        [start + i * step for i in range(shape[0])]
        if isinstance(start, int) and isinstance(step, int)
        else None
    )


def _counted(op: Op, start: Array, limit: Array, step: Array) -> Any:
    reach = max(abs(start.item()), abs(limit.item()))
    require(reach <= op.output.dtype.exact_bounds[1], "runtimes add up the steps, and round as they go")
    (count,) = static(op.output.shape)
    exact = start.item() + np.arange(count) * step.item()
    if op.output.dtype.is_float and count and not float(step.item()).is_integer():
        added = np.cumsum(
            np.array([start.item(), *[step.item()] * (count - 1)], start.dtype), dtype=start.dtype
        )
        drift = np.abs(added - exact).max()
        require(
            drift <= _DRIFT_ULPS * op.output.dtype.epsilon * reach,
            "runtimes add up the steps, and round as they go",
        )
    return exact


def _counted_range(op: Op, of: Lookup) -> Range:
    start, limit, step = map(of, op.operands)
    hull, dtype = union([start, limit]), op.output.dtype
    if not dtype.is_float:
        return hull
    return (
        hull._replace(may_be_negative_zero=start.has_zero) if hull.fits(dtype) and step.integral else ANYTHING
    )


def _ranges(d: Draw) -> Instance:
    start, step = d.between(-3, 3), d.one_of(1, 1, 2, -1, -3, *([0.5] if d.dtype().is_float else []))
    limit = start + d.between(0, 5) * int(2 * step) // 2 + d.between(0, 1)
    return d.instance(d.fixed(start, 0), d.fixed(limit, 0), d.fixed(step, 0), stash_type=d.maybe(1))


define(
    "Range",
    Trait.WHOLE,
    Trait.COUNTS,
    infer=_range_shape,
    contents=_counted_entries,
    fold=_counted,
    ranges=_counted_range,
    draw=_ranges,
    shaped_by=("start", "limit", "delta"),
)


def _distribution(d: Draw) -> dict[str, Any]:
    settings = {
        name: d.maybe(item) for name, item in {"mean": 2.0, "scale": 0.5, "low": -1.0, "high": 3.0}.items()
    }
    return {**settings, "seed": 5.0, "dtype": d.maybe(int(d.result_dtype()))}


def _random_like(d: Draw) -> Instance:
    d.dtypes.setdefault("T1", FLOAT)
    return d.instance(d.within(d.shape(), 0, 1), **_distribution(d))


define(
    "RandomNormal RandomUniform",
    Trait.RANDOM,
    dtype=lambda op: named_dtype(op, "dtype"),
    infer=lambda op: tuple(op.attr("shape")),
    draw=lambda d: d.instance(shape=d.shape(1, least=1), **_distribution(d)),
    told_by_types=("dtype", "shape"),
)
_LIKE: dict[str, Any] = {
    "dtype": _like_dtype,
    "infer": same_shape,
    "draw": _random_like,
    "told_by_types": ("dtype",),
}
define("RandomNormalLike RandomUniformLike", Trait.RANDOM, Trait.COUPLES_TYPES, **_LIKE)
define("Bernoulli", Trait.RANDOM, Trait.COUPLES_TYPES, **_LIKE)
define(
    "Multinomial",
    Trait.RANDOM,
    dtype=lambda op: named_dtype(op, "dtype"),
    infer=lambda op: (op.input.shape[0], op.attr("sample_size")),
    draw=lambda d: d.instance(
        d.within(d.shape(2, 2, least=1), -1, 1), sample_size=d.maybe(3), **_distribution(d)
    ),
    told_by_types=("dtype", "sample_size"),
)


def draws_random(op: Op) -> bool:
    """Whether an op, or one that it holds or calls, draws random numbers. Each run of it then counts."""
    if op.has(Trait.RANDOM):
        training = op.kind.slots.get("training_mode")
        if training is None:
            return "ratio" not in op.kind.attribute_types
        mode = op.optional(training.position)
        return mode is not None and mode.scalar is not False
    if op.kind.function is not None:
        return op.kind.function.draws_random
    return any(draws_random(each) for graph in op.attrs.graphs for each in graph.ops)


def is_seeded(op: Op) -> bool:
    """Whether an op draws a sequence that is fixed. Running it more often, or copying it, then changes the results."""
    return any(draws_random(each) and (each.kind.function or "seed" in each.attrs) for each in op.walk())
