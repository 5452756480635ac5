"""Recognises ops that exporters spell out."""

from __future__ import annotations

import math

from onnxlower.ir import Op, Value, axis_of, product, reduced_axes, static

from ...engine import Builder, rule
from .. import bounded
from .identities import uniform


def _close(found: float | None, wanted: float) -> bool:
    return found is not None and math.isclose(found, wanted, rel_tol=2e-6)


def _factors(b: Builder, value: Value, x: Value, depth: int = 3) -> tuple[float, list[Value]]:
    """A product as a number and its other factors. `x` itself is not taken apart."""
    if value.scalar is not None:
        return value.scalar, []
    op = b.producer(value, "Mul", "Div", "Pow") if value is not x and depth else None
    if op is not None:
        (left, right), number = op.operands, op.operands[1].scalar
        if op.code == "Mul":
            (p, first), (q, second) = (_factors(b, each, x, depth - 1) for each in (left, right))
            return p * q, first + second
        if op.code == "Div" and number:
            p, first = _factors(b, left, x, depth - 1)
            return p / number, first
        if op.code == "Pow" and left is x and number in (2, 3):
            return 1, [x] * int(number)
    return 1, [value]


def _is_multiple(b: Builder, value: Value, x: Value, coefficient: float, power: int = 1) -> bool:
    found, rest = _factors(b, value, x)
    return _close(found, coefficient) and rest == [x] * power


def _gate_kind(b: Builder, gate: Value, x: Value) -> str | None:
    """Which form of GELU has `gate` as its 1 + erf(...) or 1 + tanh(...)."""
    if (add := b.producer(gate, "Add")) is None:
        return None
    for one, other in (add.operands, add.operands[::-1]):
        curve = b.producer(other, "Erf", "Tanh")
        if one.scalar != 1 or curve is None:
            continue
        if curve.code == "Erf":
            return "none" if _is_multiple(b, curve.input, x, math.sqrt(0.5)) else None
        scale, rest = _factors(b, curve.input, x)
        inner = (
            b.producer(rest[0], "Add") if len(rest) == 1 and _close(scale, math.sqrt(2 / math.pi)) else None
        )
        if (
            inner
            and x in inner.operands
            and _is_multiple(b, inner.operands[inner.input is x], x, 0.044715, 3)
        ):
            return "tanh"
    return None


@rule("Mul", rounds=True, within=16, floor=1)
def fuse_gelu(op: Op, b: Builder) -> Value | None:
    """0.5 x (1 + erf(x / sqrt 2)) in any order, or its tanh form."""
    inner = [each for operand in op.operands if (mul := b.producer(operand, "Mul")) for each in mul.operands]
    near = op.operands + inner
    if not inner or not any(each.scalar == 0.5 for each in near):
        return None
    for x in near:
        (p, first), (q, second) = (_factors(b, each, x, 1) for each in op.operands)
        rest = first + second
        if p * q == 0.5 and len(rest) == 2 and x in rest and x.type == op.output.type:
            if (kind := _gate_kind(b, rest[rest[0] is x], x)) is not None:
                return b.op("Gelu", x, approximate=kind if kind != "none" else None)
    return None


_CENTRED = "centred := Sub(x, mean := ReduceMean(x, keepdims=1))"
_SQUARES = "Pow(same, 2) | Mul(same, same)"
_DEVIATION = f"Sqrt(Add(variance := ReduceMean({_SQUARES}, keepdims=1), scalar(epsilon)))"


@rule(f"Div({_CENTRED}, {_DEVIATION})", f"Mul({_CENTRED}, Reciprocal({_DEVIATION}))", rounds=True, within=4)
def fuse_layer_norm(
    op: Op, x: Value, centred: Op, same: Value, mean: Op, variance: Op, epsilon: Value, b: Builder
) -> Value | None:
    """(x - mean) / sqrt(variance + epsilon), over trailing axes."""
    axes = reduced_axes(mean)
    trailing = bool(axes) and axes == tuple(range(axes[0], x.rank))
    if (
        same is not centred.output
        or not trailing
        or reduced_axes(variance) != axes
        or x.type != op.output.type
    ):
        return None
    if x.dtype.bits > 32:  # it would compute in float32
        return None
    ones = b.constant(bounded.ones(static(x.shape[axes[0] :])), x.dtype)
    return b.op("LayerNormalization", x, ones, axis=axes[0] - x.rank, epsilon=epsilon.scalar)


@rule("LayerNormalization -> Mul|Add", rounds=True, within=2)
def constant_into_layer_norm(norm: Op, op: Op, b: Builder) -> Value | None:
    """A constant scale or bias that the normalisation does not have yet."""
    constant = op.operands[op.input is norm.output]
    shape = norm.input.shape[axis_of(norm) :]
    if constant.tensor is None or len(norm.results) > 1 or norm.optional(2) or b.is_shared(norm.output):
        return None
    if (
        op.output.shape != norm.output.shape
        or constant.shape[-len(shape) :] != shape
        or constant.tensor.size != product(shape)
    ):
        return None
    constant = b.reshape(constant, shape)
    if op.code == "Add":
        return b.like(norm, *norm.operands, constant)[0]
    return b.like(norm, norm.input, constant)[0] if uniform(norm.operands[1]) == 1 else None
