"""Activations and other elementwise functions, from simpler ones."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import DOUBLE, INT32, Declined, Op, Value, parameter

from ..retyping.retype import carrier_of, truncated
from ..rewriting import Builder, rule

# erf(x) = tanh(x P(x^2)) to within 6e-8 on [-3.9, 3.9], beyond which it is 1 in float32.
_ERF_COEFFICIENTS = (
    1.12837971, 0.102765481, -0.000184383172, -0.000625720066, 8.97127877e-05, -5.98572563e-06, 1.58962333e-07,
)  # fmt: skip
# atan(x) = x P(x^2) to within 2e-7 on [-1, 1].
_ATAN_COEFFICIENTS = (
    0.999999415, -0.333302194, 0.19951074, -0.139330271, 0.0970878901, -0.0568726209, 0.0225606759, -0.00425559349,
)  # fmt: skip


def _floats_only(op: Op) -> Value:
    if not op.input.dtype.is_float:
        raise Declined(f"it needs floats, not {op.input.dtype}")
    return op.input


def _polynomial(b: Builder, x: Value, coefficients: tuple[float, ...]) -> Value:
    """x P(x^2), by Horner's scheme."""
    square = b.mul(x, x)
    total = b.mul(square, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = b.mul(b.add(total, coefficient), square)
    return b.mul(b.add(total, coefficients[0]), x)


def _lost_to_one(b: Builder, x: Value) -> Value:
    """How much too large log(1 + x) comes out because 1 + x is rounded. Without it, a tiny x gives 0."""
    u = b.add(x, 1)
    return b.div(b.sub(b.sub(u, 1), x), u if b.range(x).low >= 0 else b.op("Max", u, x.dtype.epsilon))


def _negative_part(b: Builder, x: Value) -> Value:
    return b.op("Min", x, 0)


@rule("Relu")
def relu_as_maximum(op: Op, b: Builder) -> Value:
    """max(x, 0)."""
    return b.op("Max", op.input, 0)


@rule("Clip")
def clip_as_extremes(op: Op, b: Builder) -> Value:
    """min(max(x, low), high)."""
    x = op.input
    for code, slot, name in (("Max", 1, "min"), ("Min", 2, "max")):
        bound = op.optional(slot) if op.kind.version >= 11 else parameter(op, name)
        if bound is not None:
            x = b.op(code, x, b.reshape(bound, ()) if isinstance(bound, Value) else bound)
    return x


@rule("LeakyRelu", "PRelu")
def leaky_relu_as_parts(op: Op, b: Builder) -> Value:
    """max(x, 0) + slope min(x, 0)."""
    slope = op.operands[1] if op.code == "PRelu" else op.attr("alpha")
    if isinstance(slope, Value):
        b.require_finite(slope)
    return b.add(b.op("Max", op.input, 0), b.mul(_negative_part(b, op.input), slope))


@rule("Elu", "Selu", "Celu", rounds=True)
def exponential_unit(op: Op, b: Builder) -> Value:
    """max(x, 0) + alpha (exp(min(x, 0)) - 1), with each op's own scales."""
    x, alpha = op.input, op.attr("alpha")
    below = _negative_part(b, x)
    curve = b.mul(b.sub(b.op("Exp", b.div(below, alpha) if op.code == "Celu" else below), 1), alpha)
    total = b.add(b.op("Relu", x), curve)
    return b.mul(total, op.attr("gamma")) if op.code == "Selu" else total


@rule("HardSigmoid", rounds=True)
def hard_sigmoid_as_clip(op: Op, b: Builder) -> Value:
    """clip(alpha x + beta, 0, 1)."""
    return b.op("Clip", b.add(b.mul(op.input, op.attr("alpha")), op.attr("beta")), min=0, max=1)


@rule("HardSwish", "Swish", "Mish", rounds=True)
def gated_unit(op: Op, b: Builder) -> Value:
    """x times a gate of x."""
    x = op.input
    if op.code == "HardSwish":
        return b.mul(x, b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    if op.code == "Mish":
        return b.mul(x, b.op("Tanh", b.op("Softplus", x)))
    return b.mul(x, b.op("Sigmoid", x if op.attr("alpha") == 1 else b.mul(x, op.attr("alpha"))))


@rule("Softplus", rounds=True)
def softplus_without_overflow(op: Op, b: Builder) -> Value:
    """max(x, 0) + log(1 + exp(-|x|))."""
    tail = b.op("Exp", b.op("Neg", b.op("Abs", op.input)))
    return b.add(b.op("Relu", op.input), b.sub(b.op("Log", b.add(tail, 1)), _lost_to_one(b, tail)))


@rule("Softsign", rounds=True)
def softsign_as_quotient(op: Op, b: Builder) -> Value:
    """x / (1 + |x|)."""
    return b.div(op.input, b.add(b.op("Abs", op.input), 1))


@rule("ThresholdedRelu", "Shrink")
def threshold_as_where(op: Op, b: Builder) -> Value:
    """Zero wherever no threshold is passed."""
    x = _floats_only(op)
    if op.code == "ThresholdedRelu":
        return b.op("Where", b.op("Greater", x, op.attr("alpha")), x, 0)
    limit, bias = op.attr("lambd"), op.attr("bias")
    above = b.op("Where", b.op("Greater", x, limit), b.sub(x, bias), 0)
    return b.op("Where", b.op("Less", x, -limit), b.add(x, bias), above)


@rule("Gelu", rounds=True)
def gelu_spelled_out(op: Op, b: Builder) -> Value:
    """0.5 x (1 + erf(x / sqrt 2)), or its tanh form."""
    x = op.input
    if op.attr("approximate") == "tanh":
        scale = math.sqrt(2 / math.pi)
        curve = b.op("Tanh", _polynomial(b, x, (scale, 0.044715 * scale)))
    else:
        curve = b.op("Erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


@rule("Erf", "Atan", rounds=True, last_resort=True)
def polynomial_approximation(op: Op, b: Builder) -> Value:
    """A fit that is as good as float32."""
    x = _floats_only(op)
    if x.dtype is DOUBLE:
        b.note("narrowed", f"{op.code} {op.label!r} is approximated to float32 precision")
    if op.code == "Erf":
        return b.op("Tanh", _polynomial(b, b.op("Clip", x, min=-3.9, max=3.9), _ERF_COEFFICIENTS))
    # Halving the angle brings any x into [-1, 1]. Beyond 1e7, the result no longer changes.
    limit = min(1e7, math.sqrt(x.dtype.bounds[1]) - 1)
    x = b.op("Clip", x, min=-limit, max=limit)
    half = b.div(x, b.add(b.op("Sqrt", b.add(b.mul(x, x), 1)), 1))
    return _polynomial(b, half, tuple(2 * each for each in _ATAN_COEFFICIENTS))


@rule("Asin", "Acos", rounds=True)
def arc_as_arctangent(op: Op, b: Builder) -> Value:
    """asin x = 2 atan(x / (1 + sqrt(1 - x^2)))."""
    x = op.input
    cosine = b.op("Sqrt", b.mul(b.sub(1, x), b.add(x, 1)))
    angle = b.mul(b.op("Atan", b.div(x, b.add(cosine, 1))), 2)
    return angle if op.code == "Asin" else b.sub(math.pi / 2, angle)


@rule("Sigmoid", rounds=True)
def sigmoid_from_exp(op: Op, b: Builder) -> Value:
    """1 / (1 + exp(-x))."""
    return b.op("Reciprocal", b.add(b.op("Exp", b.op("Neg", op.input)), 1))


@rule("Tanh", rounds=True)
def tanh_from_sigmoid(op: Op, b: Builder) -> Value:
    """2 sigmoid(2x) - 1."""
    return b.sub(b.mul(b.op("Sigmoid", b.mul(op.input, 2)), 2), 1)


@rule("Tan", rounds=True)
def tangent_as_quotient(op: Op, b: Builder) -> Value:
    """sin x / cos x."""
    return b.div(b.op("Sin", op.input), b.op("Cos", op.input))


@rule("Sinh", "Cosh", "Expm1", rounds=True)
def from_exponentials(op: Op, b: Builder) -> Value:
    """Forms that do not cancel near zero."""
    x = op.input
    if op.code == "Expm1":
        return b.mul(b.op("Tanh", b.mul(x, 0.5)), b.add(b.op("Exp", x), 1))
    halves = (b.op("Exp", b.sub(each, math.log(2))) for each in (x, b.op("Neg", x)))
    cosine = b.add(*halves)
    return cosine if op.code == "Cosh" else b.mul(b.op("Tanh", x), cosine)


@rule("Asinh", "Acosh", "Atanh", rounds=True)
def from_logarithms(op: Op, b: Builder) -> Value:
    """The inverse hyperbolic functions."""
    x = op.input
    if op.code == "Atanh":
        return b.mul(b.op("Log", b.div(b.add(x, 1), b.sub(1, x))), 0.5)
    if op.code == "Acosh":
        return b.op("Log", b.add(x, b.mul(b.op("Sqrt", b.sub(x, 1)), b.op("Sqrt", b.add(x, 1)))))
    size = b.op("Abs", x)  # sqrt(x^2 + 1), scaled so that the square cannot overflow
    scale = b.op("Clip", size, min=1, max=x.dtype.bounds[1])
    ratio, unit = b.div(size, scale), b.op("Reciprocal", scale)
    root = b.op("Sqrt", b.add(b.mul(ratio, ratio), b.mul(unit, unit)))
    return b.mul(b.op("Sign", x), b.add(b.op("Log", scale), b.op("Log", b.add(ratio, root))))


@rule("Log1p", rounds=True)
def log1p_with_correction(op: Op, b: Builder) -> Value:
    """log(u) less the error that rounding u = 1 + x made."""
    x = op.input
    return b.sub(b.op("Log", b.add(x, 1)), _lost_to_one(b, b.op("Min", x, x.dtype.bounds[1])))


@rule("Add", "Mul", mends=Cause.FORM)
def constant_last(op: Op, b: Builder) -> Value | None:
    """c x = x c."""
    return b.op(op.code, *op.operands[::-1]) if op.input.tensor else None


@rule("Neg")
def negation_as_product(op: Op, b: Builder) -> Value:
    """-1 x."""
    return b.mul(op.input, -1)


@rule("Abs")
def absolute_as_maximum(op: Op, b: Builder) -> Value:
    """max(x, -x)."""
    if op.input.dtype.bounds[0] == 0:
        return op.input
    larger = b.op("Max", op.input, b.op("Neg", op.input))
    return b.add(larger, 0) if larger.dtype.is_float else larger


@rule("Div", rounds=True, mends=Cause.OP)
def division_as_product(op: Op, b: Builder) -> Value:
    """x / y = x (1 / y)."""
    x, y = _floats_only(op), op.operands[1]
    if b.range(x).integral and b.range(y).integral:
        raise Declined("a whole quotient could come out just below itself, and then be truncated")
    if y.tensor is not None:
        limit, sizes = x.dtype.bounds[1] / 4, np.abs(y.tensor.array().astype(np.float64))
        if ((sizes < 1 / limit) | (sizes > limit)).any():
            raise Declined(f"the reciprocal of {y.name!r} would not fit {x.dtype}")
    return b.mul(x, b.op("Reciprocal", y))


@rule("Sub", "Min", mends=Cause.OP)
def through_negation(op: Op, b: Builder) -> Value | None:
    """x - y = x + (-y), and min(x, y) = -max(-x, -y)."""
    if not op.input.dtype.is_float:
        return None
    if op.code == "Sub":
        return b.add(op.input, b.op("Neg", op.operands[1]))
    return b.op("Neg", b.op("Max", *(b.op("Neg", each) for each in op.operands)))


@rule("Reciprocal")
def reciprocal_as_division(op: Op, b: Builder) -> Value:
    """1 / x."""
    return b.div(1, op.input)


@rule("Sqrt", "Exp", rounds=True)
def as_power(op: Op, b: Builder) -> Value:
    """x^0.5 and e^x."""
    if op.code == "Exp":
        return b.op("Pow", b.constant(math.e, op.input.dtype), op.input)
    if b.range(op.input).low == -math.inf:
        b.require_finite(op.input)  # pow(-inf, 0.5) is inf, not NaN
    return b.op("Pow", op.input, 0.5)


@rule("Pow")
def power_as_products(op: Op, b: Builder) -> Value | None:
    """A small whole exponent, or one half."""
    x, exponent = op.input, op.operands[1].scalar
    if exponent == 0.5 and x.dtype.is_float and b.range(x).low > -math.inf:
        return b.expand(b.op("Sqrt", b.without_negative_zero(x)), op.output.shape)
    if exponent not in (1, 2, 3, 4) and not (exponent in (-1, -2) and x.dtype.is_float):
        return None
    if x.dtype.is_float and exponent not in (1, 2):
        b.rounds()
    power = reduce(b.mul, [x] * abs(int(exponent)))
    return b.expand(power if exponent > 0 else b.op("Reciprocal", power), op.output.shape)


@rule("Pow", mends=Cause.DTYPE)
def exponent_as_float(op: Op, b: Builder) -> Value | None:
    """Runtimes take the power in floating point, whatever the exponent's type."""
    x, exponent = op.operands
    if exponent.dtype is x.dtype or not x.dtype.is_float:
        return None
    if not b.fits(exponent, x.dtype):
        b.rounds()
    return b.op("Pow", x, b.cast(exponent, x.dtype))


@rule("Sign")
def sign_as_comparisons(op: Op, b: Builder) -> Value:
    """(x > 0) - (x < 0). A NaN is passed on, as runtimes do."""
    x = op.input
    sign = b.sub(*(b.cast(b.op(code, x, 0), x.dtype) for code in ("Greater", "Less")))
    return b.add(sign, b.mul(b.op("Clip", x, min=-1, max=1), 0)) if b.range(x).may_be_nan else sign


@rule("Ceil")
def ceil_from_floor(op: Op, b: Builder) -> Value:
    """-floor(-x)."""
    return b.op("Neg", b.op("Floor", b.op("Neg", op.input)))


@rule("Floor")
def floor_through_integers(op: Op, b: Builder) -> Value:
    """Truncate by a Cast, and step down where that went up."""
    x = op.input
    if b.handler and not b.handler.is_dtype_supported("Add", "A", INT32):
        raise Declined("the target has no integers")
    if b.range(x).may_be_nan or not b.range(x).within(*INT32.bounds):
        raise Declined(f"{x.name!r} may not fit int32", b.range_hint(x))
    whole = b.op("Cast", b.op("Cast", x, to=INT32), to=x.dtype)
    return b.sub(whole, b.cast(b.op("Greater", whole, x), x.dtype))


@rule("Round")
def round_from_floor(op: Op, b: Builder) -> Value:
    """Step up from the floor above one half, and at one half if the floor is odd."""
    x = op.input
    below = b.op("Floor", x)
    finite = b.op("Clip", x, min=x.dtype.bounds[0], max=x.dtype.bounds[1])
    fraction = b.sub(finite, b.op("Floor", finite))
    half = b.mul(b.op("Floor", finite), 0.5)
    odd = b.cast(b.op("Greater", half, b.op("Floor", half)), x.dtype)
    tie, up = (b.cast(b.op(code, fraction, 0.5), x.dtype) for code in ("Equal", "Greater"))
    return b.add(below, b.add(up, b.mul(tie, odd)))


@rule("Sum", "Mean", "Min", "Max")
def variadic_as_chain(op: Op, b: Builder) -> Value | None:
    """Two operands at a time."""
    if op.code in ("Min", "Max"):
        return reduce(lambda x, y: b.op(op.code, x, y), op.operands) if len(op.operands) != 2 else None
    if len(op.operands) > 2 or op.code == "Mean":
        b.rounds()
    total = reduce(b.add, op.operands)
    return total if op.code == "Sum" else b.div(total, len(op.operands))


@rule("Mod")
def integer_modulo_in_float(op: Op, b: Builder) -> Value | None:
    """a - b floor(a / b), where the values are small enough for the quotient to be exact."""
    dtype = op.input.dtype if op.input.dtype.is_float else b.real
    limit = dtype.exact_bounds[1] // 2
    for each in op.operands:
        if not (b.range(each).fits(dtype) and b.range(each).magnitude <= limit):
            raise Declined(
                f"{each.name!r} is not proved to be a whole number up to {limit}", b.range_hint(each)
            )
    x, y = (carrier_of(b, each, dtype) for each in op.operands)
    quotient = b.div(x, y)
    whole = truncated(b, quotient) if op.attr("fmod") else b.op("Floor", quotient)
    return b.carries(b.sub(x, b.mul(whole, y)), op.output)


@rule("Mod")
def floored_modulo(op: Op, b: Builder) -> Value | None:
    """On floats: the C remainder, plus the divisor where their signs differ."""
    x, y = op.operands
    if op.attr("fmod") or not x.dtype.is_float:
        return None
    rest = b.op("Mod", x, y, fmod=1)
    opposed = b.op("Less", b.mul(b.op("Sign", rest), b.op("Sign", y)), 0)
    signed = b.op("Where", b.op("Equal", rest, 0), b.mul(b.op("Sign", y), 0), rest)
    return b.op("Where", opposed, b.add(rest, y), signed)


@rule("QuantizeLinear", "DequantizeLinear", last_resort=True, mends=(Cause.OP, Cause.DTYPE, Cause.OPSET))
def quantizer_as_arithmetic(op: Op, b: Builder) -> Value:
    """clip(round(x / scale) + zero), and (x - zero) scale."""
    x, scale, zero = op.input, op.operands[1], op.optional(2)
    steps = op.output.dtype if op.code == "QuantizeLinear" else x.dtype
    if op.attr("block_size") or op.attr("precision") or not steps.is_integer or not scale.dtype.is_float:
        raise Declined("only integers with a scale for the tensor or for an axis are supported")
    axis = op.attr("axis", 1) % max(x.rank, 1)
    shape = [scale.shape[0] if scale.rank and a == axis else 1 for a in range(x.rank)]
    wide = b.real if scale.dtype.bits <= 32 else scale.dtype
    scale = b.cast(b.reshape(scale, shape), wide)
    offset = b.cast(b.reshape(zero, shape), wide) if zero else b.constant(np.zeros(()), wide)
    if op.code == "DequantizeLinear":
        return b.cast(b.mul(b.sub(b.cast(x, wide), offset), scale), op.output.dtype)
    if not wide.holds(steps):
        raise Declined(f"{wide} does not hold {steps}")
    level = b.add(b.op("Round", b.div(b.cast(x, wide), scale)), offset)
    return b.carries(b.op("Clip", level, min=steps.bounds[0], max=steps.bounds[1]), op.output)
