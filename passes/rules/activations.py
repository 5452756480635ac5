"""Activations and the hyperbolic functions, from simpler ones.

Each form keeps its digits near zero and stays finite for as long as the function does.
"""

from __future__ import annotations

import math

from onnxlower.ir import DOUBLE, FLOAT, Op, Value, require

from ..engine import Builder, rule
from .facts import UNSUPPORTED
from .powers import odd_polynomial
from .precision import is_half, largest, note_narrowing, rounded_down
from .scaling import times

# erf(x) = tanh(x P(x^2)) to within 6e-8 on [-3.9, 3.9], beyond which it is 1 in float32.
_GELU_VANISHES = -8  # below this it is 0 in half precision
_ERF_COEFFICIENTS = (
    1.12837971, 0.102765481, -0.000184383172, -0.000625720066, 8.97127877e-05, -5.98572563e-06, 1.58962333e-07,
)  # fmt: skip


def _log1p(b: Builder, x: Value, moderate: bool = False) -> Value:
    """log(u), less the error that rounding u = 1 + x made. `moderate` promises that x is finite and not negative."""
    finite = x if moderate else b.op("Min", x, largest(b, x))
    u = b.add(finite, 1)
    lost = b.div(b.sub(b.sub(u, 1), finite), u if moderate else b.op("Max", u, b.precision(x).epsilon))
    return b.sub(b.op("Log", u if moderate else b.add(x, 1)), lost)


def _saturation(x: Value) -> float:
    """Beyond this, exp(-2x) is lost beside 1."""
    return math.log(8 / x.dtype.epsilon) / 2


def _expm1_by_logarithm(b: Builder, moderate: Value) -> Value:
    """u - 1 for u = exp(x), plus what the rounding of u lost. Its logarithm tells that."""
    u = b.op("Exp", moderate)
    return b.add(b.sub(u, 1), b.mul(u, b.sub(moderate, b.op("Log", u))))


def _expm1(b: Builder, x: Value) -> Value:
    return b.mul(b.op("Tanh", b.mul(x, 0.5)), b.add(b.op("Exp", x), 1))


@rule("LeakyRelu(x, alpha=alpha)", within=1)
def leaky_relu_as_parts(x: Value, alpha: float, b: Builder) -> Value:
    """max(x, 0) + alpha min(x, 0)."""
    if x.dtype.bits < 32:  # alpha is a float32
        b.rounds()
    return b.add(b.op("Max", x, 0), b.mul(b.op("Min", x, 0), alpha))


@rule("PRelu(x, slope)")
def prelu_as_parts(x: Value, slope: Value, b: Builder) -> Value:
    """max(x, 0) + slope min(x, 0)."""
    b.require_finite(slope)
    return b.add(b.op("Max", x, 0), b.mul(b.op("Min", x, 0), slope))


@rule("PRelu(x, slope)", mends=UNSUPPORTED)
def prelu_as_choice(x: Value, slope: Value, b: Builder) -> Value:
    """slope x where x is negative."""
    return b.op("Where", b.op("Less", x, 0), b.mul(x, slope), x)


def _exponential_unit(b: Builder, x: Value, alpha: float, width: float = 1) -> Value:
    below = b.op("Min", x, 0)
    return b.add(b.op("Relu", x), b.mul(_expm1(b, b.div(below, width) if width != 1 else below), alpha))


@rule("Elu(x, alpha=alpha)", rounds=True, within=4)
def elu_spelled_out(x: Value, alpha: float, b: Builder) -> Value:
    """max(x, 0) + alpha (exp(min(x, 0)) - 1)."""
    return _exponential_unit(b, x, alpha)


@rule("Selu(x, alpha=alpha, gamma=gamma)", rounds=True, within=4)
def selu_as_elu(x: Value, alpha: float, gamma: float, b: Builder) -> Value:
    """gamma elu(x)."""
    return b.mul(b.op("Elu", x, alpha=alpha), gamma)


@rule("Celu(x, alpha=alpha)", rounds=True, within=4)
def celu_spelled_out(x: Value, alpha: float, b: Builder) -> Value:
    """max(x, 0) + alpha (exp(min(x, 0) / alpha) - 1)."""
    require(alpha > 0, "its alpha is not positive")
    return _exponential_unit(b, x, alpha, alpha)


@rule("HardSigmoid(x, alpha=alpha, beta=beta)", rounds=True, within=2)
def hard_sigmoid_as_clip(x: Value, alpha: float, beta: float, b: Builder) -> Value:
    """clip(alpha x + beta, 0, 1)."""
    return b.op("Clip", b.add(b.mul(x, alpha), beta), min=0, max=1)


@rule("HardSwish(x)", rounds=True, within=2)
def hard_swish_as_gate(x: Value, b: Builder) -> Value:
    """x hard_sigmoid(x)."""
    if x.dtype is DOUBLE:  # HardSigmoid would have a sixth only in float32
        return b.mul(x, b.op("Clip", b.add(b.div(x, 6), 0.5), min=0, max=1))
    return b.mul(x, b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@rule("Swish(x, alpha=alpha)", rounds=True, within=4)
def swish_as_gate(x: Value, alpha: float, b: Builder) -> Value:
    """x sigmoid(alpha x)."""
    return b.mul(x, b.op("Sigmoid", x if alpha == 1 else b.mul(x, alpha)))


@rule("Mish(x)", rounds=True, within=4)
def mish_as_gate(x: Value, b: Builder) -> Value:
    """x tanh(softplus(x))."""
    return b.mul(x, b.op("Tanh", b.op("Softplus", x)))


@rule("Softplus(x)", rounds=True, within=4)
def softplus_without_overflow(x: Value, b: Builder) -> Value:
    """max(x, 0) + log(1 + exp(-|x|))."""
    return b.add(b.op("Relu", x), _log1p(b, b.op("Exp", b.op("Neg", b.op("Abs", x))), moderate=True))


@rule("Softsign(x)", rounds=True, within=2)
def softsign_as_quotient(x: Value, b: Builder) -> Value:
    """x / (1 + |x|)."""
    return b.div(x, b.add(b.op("Abs", x), 1))


@rule("ThresholdedRelu(x, alpha=alpha)")
def threshold_as_where(x: Value, alpha: float, b: Builder) -> Value:
    """Zero wherever the threshold is not passed."""
    return b.op("Where", b.op("Greater", x, rounded_down(alpha, x.dtype)), x, 0)


@rule("Shrink(x, lambd=limit, bias=bias)", within=1)
def shrink_as_where(x: Value, limit: float, bias: float, b: Builder) -> Value:
    """Zero between the thresholds. Integers are shrunk as floats, and then truncated."""
    real = x
    if not x.dtype.is_float:
        b.require_fit(FLOAT, x)
        real = b.cast(x, FLOAT)
    elif x.dtype.bits < 32:  # the bias is a float32
        b.rounds()
    limit = rounded_down(limit, real.dtype)
    above = b.op("Where", b.op("Greater", real, limit), b.sub(real, bias), 0)
    return b.cast(b.op("Where", b.op("Less", real, -limit), b.add(real, bias), above), x.dtype)


# 1 + erf cancels, as it does in the standard's own formula, so the steps are those of 1.
@rule("Gelu(x, approximate=form)", rounds=True, within=4, floor=1)
def gelu_spelled_out(x: Value, form: str, b: Builder) -> Value:
    """0.5 x (1 + erf(x / sqrt 2)), or its tanh form."""
    return gelu_of(b, x, form)


def gelu_of(b: Builder, x: Value, form: str) -> Value:
    if form == "tanh":
        scale = math.sqrt(2 / math.pi)
        curve = b.op("Tanh", odd_polynomial(b, x, (scale, 0.044715 * scale)))
    else:
        curve = b.op("Erf", b.mul(x, math.sqrt(0.5)))
    if is_half(b, x) and not b.accepts(curve) and b.range(x).low < _GELU_VANISHES:
        # a curve that is decomposed in half precision may stop just short of -1
        x = b.op("Max", x, _GELU_VANISHES)
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


@rule("Erf(x)", rounds=True, within=8, last_resort=True)
def erf_as_polynomial(op: Op, x: Value, b: Builder) -> Value:
    """A fit that is as good as float32."""
    require(x.dtype.is_float, "the fit is for floats")
    note_narrowing(op, b)
    return b.op("Tanh", odd_polynomial(b, b.op("Clip", x, min=-3.9, max=3.9), _ERF_COEFFICIENTS))


@rule("Sigmoid(x)", rounds=True, within=4)
def sigmoid_from_exp(x: Value, b: Builder) -> Value:
    """1 / (1 + exp(-x))."""
    return b.op("Reciprocal", b.add(b.op("Exp", b.op("Neg", x)), 1))


@rule("Tanh(x)", rounds=True, within=4)
def tanh_from_exp(x: Value, b: Builder) -> Value:
    """m / (m + 2) for m = exp(2x) - 1. If that could overflow, the argument is halved, and doubled back."""
    limit = _saturation(x)
    halvings = max(math.ceil(math.log2(2 * limit / math.log(largest(b, x) / 2))), 0)
    m = _expm1_by_logarithm(b, times(b, b.op("Clip", x, min=-limit, max=limit), 2 / 2**halvings))
    tanh = b.div(m, b.add(m, 2))
    for _ in range(halvings):
        tanh = b.div(b.add(tanh, tanh), b.add(b.mul(tanh, tanh), 1))
    return tanh


@rule("Tanh(x)", rounds=True, within=4, last_resort=True)
def tanh_as_continued_fraction(x: Value, b: Builder) -> Value:
    """x / (1 + x^2 / (3 + x^2 / (5 + ...))), which needs only arithmetic."""
    limit = _saturation(x)
    x = b.op("Clip", x, min=-limit, max=limit)
    square, depth = b.mul(x, x), math.ceil(1.6 * limit)  # at that depth it is within a step at the limit
    tail = b.constant(2 * depth + 1, x.dtype)
    for level in reversed(range(depth)):
        tail = b.add(b.div(square, tail), 2 * level + 1)
    return b.div(x, tail)


@rule("Expm1(x)", rounds=True, within=4)
def expm1_from_tanh(x: Value, b: Builder) -> Value:
    """tanh(x / 2) (exp(x) + 1)."""
    return _expm1(b, x)


@rule("Log1p(x)", rounds=True, within=4)
def log1p_with_correction(x: Value, b: Builder) -> Value:
    """log(u) less the error that rounding u = 1 + x made."""
    return _log1p(b, x)


@rule("Cosh(x)", rounds=True, within=4)
def cosh_from_exponentials(x: Value, b: Builder) -> Value:
    """exp(x - log 2) + exp(-x - log 2), which overflows only where cosh does."""
    return b.add(*(b.op("Exp", b.sub(each, math.log(2))) for each in (x, b.op("Neg", x))))


@rule("Sinh(x)", rounds=True, within=4)
def sinh_as_product(x: Value, b: Builder) -> Value:
    """tanh x cosh x."""
    return b.mul(b.op("Tanh", x), b.op("Cosh", x))


@rule("Asinh(x)", rounds=True, within=4)
def asinh_from_logarithms(x: Value, b: Builder) -> Value:
    """log(|x| + sqrt(x^2 + 1)), with what |x| has above 1 taken out as a factor."""
    size = b.op("Abs", x)
    large, small = b.op("Max", size, 1), b.op("Min", size, 1)
    ratio = b.div(small, large)
    square = b.mul(ratio, ratio)
    excess = b.add(small, b.div(square, b.add(b.op("Sqrt", b.add(square, 1)), 1)))
    return b.mul(b.op("Sign", x), b.add(b.op("Log", large), _log1p(b, excess, moderate=True)))


@rule("Acosh(x)", rounds=True, within=4)
def acosh_from_logarithms(x: Value, b: Builder) -> Value:
    """log x + log(1 + sqrt(1 - 1 / x^2))."""
    inverse = b.op("Reciprocal", x)
    root = b.op("Sqrt", b.mul(b.sub(1, inverse), b.add(inverse, 1)))
    return b.add(b.op("Log", x), b.op("Log", b.add(root, 1)))


@rule("Atanh(x)", rounds=True, within=4)
def atanh_from_logarithms(x: Value, b: Builder) -> Value:
    """(log(1 + x) - log(1 - x)) / 2."""
    return b.mul(b.sub(_log1p(b, x), _log1p(b, b.op("Neg", x))), 0.5)
