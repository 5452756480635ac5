"""Activations, and the functions of analysis, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..drawing import Draw, Instance
from ..graph import Op
from ..intervals import ANYTHING, INF, Lookup, Range, approximate, clipped, exactly, loosened, multiply, union
from ..parameters import parameter
from ..payloads import Array
from .elementwise import binary, no_axes, one_operand, same_shape, unary

_erf = np.vectorize(math.erf, [float])
_erfc = np.vectorize(math.erfc, [float])


def sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


def _increasing(function: Callable[..., Any], start: float = -INF) -> Callable[[Op, Lookup], Range]:
    """The range of an increasing function whose domain begins at `start`."""

    def transfer(op: Op, of: Lookup) -> Range:
        a = of(op.input)
        with np.errstate(all="ignore"):
            low, high = (float(function(np.float64(max(end, start)))) for end in (a.low, a.high))
        # At the ends, runtimes clamp the operand or make NaN from infinity.
        nan = a.may_be_nan or a.low < start or a.may_be_infinite
        return approximate(Range(min(low, 1e37), high, False, nan), op.output.dtype)

    return transfer


def _exp_range(op: Op, of: Lookup) -> Range:
    found = _increasing(np.exp)(op, of)
    return found._replace(low=max(found.low, 0), may_be_negative_zero=False)


def _log_range(op: Op, of: Lookup) -> Range:
    found = _increasing(np.log, 0)(op, of)
    return found._replace(low=-INF) if found.low < -87 else found  # some runtimes flush a subnormal to zero


def _root_range(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    image = Range(math.sqrt(max(a.low, 0)), math.sqrt(max(a.high, 0)), False, a.may_be_nan or a.low < 0)
    return loosened(image, 4 * op.output.dtype.epsilon)._replace(may_be_negative_zero=a.may_be_negative_zero)


def _wave_range(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    reliable = a.magnitude < 1e6 or not a.finite
    return approximate(Range(-1, 1, False, not a.finite), op.output.dtype) if reliable else ANYTHING


unary("Sqrt", np.sqrt, Trait.CORRECTLY_ROUNDED, ranges=_root_range)
unary("Exp", np.exp, ranges=_exp_range)
unary("Expm1", np.expm1)
unary("Log", np.log, ranges=_log_range)
unary("Log1p", np.log1p)
unary("Sin", np.sin, Trait.PERIODIC, ranges=_wave_range)
unary("Cos", np.cos, Trait.PERIODIC, ranges=_wave_range)
unary("Tan", np.tan, Trait.PERIODIC)
unary("Asin", np.arcsin)
unary("Acos", np.arccos)
unary("Atan", np.arctan, ranges=_increasing(np.arctan))
unary("Sinh", np.sinh)
unary("Cosh", np.cosh)
unary("Tanh", np.tanh, ranges=_increasing(np.tanh))
unary("Asinh", np.arcsinh)
unary("Acosh", np.arccosh)
unary("Atanh", np.arctanh)
# Version 9 takes integers too, but does not say how it rounds.
unary("Erf", _erf, undefined=lambda op, x: not op.input.dtype.is_float, ranges=_increasing(_erf))
unary("Sigmoid", sigmoid, Trait.CANCELS, ranges=_increasing(sigmoid))
unary("Softplus", _softplus, ranges=_increasing(_softplus))
unary("Softsign", lambda x: x / (1 + np.abs(x)), Trait.OPEN_ON_INFINITY)
unary(
    "Relu",
    lambda x: np.where(x < 0, 0, x),
    Trait.SELECTS,
    Trait.OPEN_ON_NAN,
    ranges=lambda op, of: clipped(of(op.input), exactly(0), None),
)


def _leaky_range(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    return union([a, multiply(a, exactly(op.attr("alpha")))._replace(may_be_negative_zero=True)])


def _slopes(d: Draw) -> Instance:
    shape = d.shape()
    return d.instance(d.data(shape), d.data(d.broadcastable(shape)))


unary(
    "LeakyRelu",
    None,
    fold=lambda op, x: np.where(x < 0, x * op.attr("alpha"), x),
    ranges=_leaky_range,
    draw=one_operand(alpha=(0.25, 2.0, -0.5)),
)
binary("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), infer=same_shape, draw=_slopes)


def _exponential_unit(op: Op, x: Array, inner: float = 1.0) -> Any:
    return np.where(x > 0, x, op.attr("alpha") * np.expm1(x / inner)) * op.attr("gamma", 1.0)


_EXPONENTIAL = (Trait.CANCELS, Trait.OPEN_ON_NAN)
unary("Elu", None, *_EXPONENTIAL, fold=_exponential_unit, draw=one_operand(alpha=(0.5, 2.0, -1.0)))
unary("Selu", None, *_EXPONENTIAL, fold=_exponential_unit, draw=one_operand(alpha=(0.5, 2.0), gamma=(3.0,)))
unary(
    "Celu",
    None,
    *_EXPONENTIAL,
    fold=lambda op, x: _exponential_unit(op, x, op.attr("alpha")),
    draw=one_operand(alpha=(0.5, 2.0)),
)
unary(
    "HardSigmoid",
    None,
    Trait.CANCELS,
    Trait.OPEN_ON_NAN,
    fold=lambda op, x: np.clip(op.attr("alpha") * x + op.attr("beta"), 0, 1),
    ranges=lambda op, of: Range(0, 1, False, not of(op.input).finite),
    draw=one_operand(alpha=(0.5, -1.0), beta=(0.25,)),
)


def _shrunk(op: Op, x: Array) -> Any:
    limit, bias = op.attr("lambd"), op.attr("bias")
    return np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0))


def _shrinks(d: Draw) -> Instance:
    # With a bias above the limit, an unsigned result could be negative.
    limit = d.option("lambd", 1.5, 2.0, 0.3)
    return d.instance(d.data(d.shape()), lambd=limit, bias=d.one_of(None, 0.25, limit))


unary(
    "ThresholdedRelu",
    None,
    Trait.EXACT,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    fold=lambda op, x: np.where(x > np.float64(op.attr("alpha")), x, 0),
    draw=one_operand(alpha=(0.5, -1.0, 0.3)),
)
unary("Shrink", None, Trait.DECIDES, Trait.OPEN_ON_NAN, fold=_shrunk, draw=_shrinks)


def _gelu(op: Op, x: Array) -> Any:
    if op.attr("approximate") == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * _erfc(-x * math.sqrt(0.5))


def _swish(op: Op, x: Array) -> Any:
    return x * sigmoid(op.attr("alpha") * x)


def _gated_range(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    if a.magnitude > min(op.output.dtype.bounds[1] ** (1 / 3), 1e12):  # the cube may overflow
        return ANYTHING
    return approximate(Range(min(a.low, 0), max(a.high, 0), False, a.may_be_nan), op.output.dtype)


def _gate_and_values(**options: tuple[Any, ...]) -> Callable[[Draw], Instance]:
    def draw(d: Draw) -> Instance:
        shape = d.shape()
        return d.instance(d.data(shape), d.data(shape), **{n: d.option(n, *v) for n, v in options.items()})

    return draw


_GATED = (Trait.CANCELS, Trait.OPEN_ON_INFINITY)
unary("Gelu", None, *_GATED, fold=_gelu, ranges=_gated_range, draw=one_operand(approximate=("none", "tanh")))
unary("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), *_GATED, Trait.OPEN_ON_NAN, ranges=_gated_range)
unary("Mish", lambda x: x * np.tanh(_softplus(x)), *_GATED)
unary("Swish", None, *_GATED, fold=_swish, draw=one_operand(alpha=(0.5, 1.702)))
define(
    "GeGLU",
    Trait.SOUND_BODY,
    *_GATED,
    infer=same_shape,
    fold=lambda op, gate, x: _gelu(op, gate) * x,
    coupled_axes=no_axes,
    draw=_gate_and_values(approximate=("none", "tanh")),
)
define(
    "SwiGLU",
    Trait.SOUND_BODY,
    *_GATED,
    infer=same_shape,
    fold=lambda op, gate, x: _swish(op, gate) * x,
    coupled_axes=no_axes,
    draw=_gate_and_values(alpha=(0.5, 1.702)),
)


def _without_mask(s: Statement) -> None:
    s.results = 1  # the mask changed its type and its meaning


def _at_inference(s: Statement) -> None:
    if parameter(s.op, "training_mode"):
        return
    s.settings |= {"training_mode": None, "seed": None, "ratio": None}
    _without_mask(s)


def _dropouts(d: Draw) -> Instance:
    return d.instance(
        d.data(d.shape()),
        results=d.one_of(1, 1, 2) if d.kind.version >= 12 else 1,
        ratio=d.maybe(0.25),
        training_mode=d.maybe(False),
        seed=d.maybe(3),
    )


define(
    "Dropout",
    Trait.RANDOM,
    parameters=[Param("ratio", scalar=True, is_data=True), Param("training_mode", scalar=True, is_data=True)],
    steps=[VersionStep(10, _without_mask, _without_mask), VersionStep(12, _without_mask, _at_inference)],
    infer=same_shape,
    draw=_dropouts,
)
