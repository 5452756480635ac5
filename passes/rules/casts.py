"""Mends dtypes that a target refuses: widens, narrows where proved, and routes Casts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxlower.backend import BackendHandler, Cause
from onnxlower.ir import (
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    PLAIN,
    Declined,
    DType,
    Op,
    Tensor,
    TensorType,
    Trait,
    Value,
    type_string,
)

from ..analysis.type_groups import bound_values, why_fixed
from ..engine import Builder, TargetInfo, rule
from .retyping import is_index, prove_retyping, retyped, truncated

_MAX_LOOKUP = 1 << 18  # a large vocabulary


def destinations(target: TargetInfo, source: DType) -> list[DType]:
    assert target.handler is not None
    return target.destinations(source, partial(target.handler.is_dtype_supported, "Add", "A"))


def takes(handler: BackendHandler, op: Op, variable: str, dtype: DType) -> bool:
    formals = [each for each in (*op.kind.operands, *op.kind.results) if each.variable == variable]
    return type_string(dtype) in formals[0].allowed and handler.is_dtype_supported(
        op.code, formals[0].role, dtype
    )


def retypable_variables(op: Op) -> dict[str, DType]:
    """The type variables of an op that Casts could change, with their present types."""
    return {
        variable: operands[0].dtype
        for variable, (operands, _) in bound_values(op).items()
        if operands and isinstance(operands[0].type, TensorType) and not op.has(Trait.CONVERTS)
        if is_index(op, variable) or not why_fixed(op, variable)
    }


def _retype(op: Op, b: Builder, last_resort: bool) -> Sequence[Value | None] | None:
    handler = b.handler
    if handler is None:
        return None
    variables = retypable_variables(op)
    refused = {v: dtype for v, dtype in variables.items() if not takes(handler, op, v, dtype)}
    # If each role is fine by itself, then it is their combination that is not.
    wrong = refused or dict(list(variables.items())[:1])
    chosen: dict[str, DType] = {}
    for variable, source in wrong.items():
        options = [each for each in destinations(b.target, source) if takes(handler, op, variable, each)]
        if source.is_float and not refused:  # the neighbours keep this type, so the Casts would stay
            options = [each for each in options if b.target.routes(source, each)]
        if not options and not is_index(op, variable):
            options = _floats_to_decompose_in(op, b, handler, source, last_resort)
        if last_resort and source is DOUBLE and FLOAT in options:
            chosen[variable] = _narrowed(op, b)
        elif dtype := _first_proved(op, variable, options, b):
            chosen[variable] = dtype
    return retyped(op, b, chosen) if chosen else None


def _floats_to_decompose_in(
    op: Op, b: Builder, handler: BackendHandler, source: DType, last_resort: bool
) -> list[DType]:
    """Where the target has the op in no type, rules can take it apart in a float. Half precision has forms of its own."""
    is_half = source.is_float and source.bits < 32
    if handler.supported_dtypes(op.code, op.kind.operand(0).role) or (is_half and not last_resort):
        return []
    wide = source.is_integer and handler.is_dtype_supported("Add", "A", DOUBLE)
    return [each for each in ((b.real, DOUBLE) if wide else (b.real,)) if each is not source]


def _narrowed(op: Op, b: Builder) -> DType:
    b.narrows()
    if huge := [v for v in op.operands if v.tensor and v.dtype is DOUBLE and _overflows(v.tensor)]:
        raise Declined(f"the constant {huge[0].name!r} is beyond float32")
    b.note("narrowed", f"{op.code} {op.label!r} computes in float32 instead of float64")
    return FLOAT


def _overflows(tensor: Tensor) -> bool:
    return any((np.isfinite(block) & (np.abs(block) > FLOAT.bounds[1])).any() for block in tensor.blocks())


def _first_proved(op: Op, variable: str, options: list[DType], b: Builder) -> DType | None:
    reasons = []
    for dtype in options:
        try:
            with b.tentatively():
                prove_retyping(op, variable, dtype, b, rounds_back=True)
        except Declined as declined:
            half = dtype is FLOAT16 and bound_values(op)[variable][0][0].dtype is FLOAT
            reasons.append(
                Declined("float16 would round it", "try --fp16") if half else declined.with_traceback(None)
            )
        else:
            return dtype
    if reasons:
        raise reasons.pop(0)  # or it would stay in a cycle with this frame
    return None


@rule(mends=(Cause.DTYPE, Cause.OP), within=1)
def change_dtype(op: Op, b: Builder) -> Sequence[Value | None] | None:
    """Do the op in a legal type that is proved to hold its values."""
    return _retype(op, b, last_resort=False)


@rule(mends=(Cause.DTYPE, Cause.OP), last_resort=2, within=4)
def narrow_double(op: Op, b: Builder) -> Sequence[Value | None] | None:
    """As a last resort, compute the model's own float64 in float32."""
    narrowed = _retype(op, b, last_resort=True) if DOUBLE in retypable_variables(op).values() else None
    if narrowed and b.chose_double(op):
        raise Declined("a lowering chose float64 here because float32 would round")
    return narrowed


@rule(mends=(Cause.DTYPE, Cause.OP), last_resort=2, within=1)
def widen_half(op: Op, b: Builder) -> Sequence[Value | None] | None:
    """As a last resort, take an op on half precision apart in float32."""
    halves = any(each.is_float and each.bits < 32 for each in retypable_variables(op).values())
    return _retype(op, b, last_resort=True) if halves else None


@rule("Cast", mends=Cause.DTYPE)
def truncate_in_float(op: Op, b: Builder) -> Value | None:
    """Drop the fraction first, so that the integer is only a bridge."""
    x, dtype = op.input, op.output.dtype
    if not (x.dtype.is_float and dtype.is_integer) or b.range(x).integral:
        return None
    if b.handler is None or b.handler.is_dtype_supported("Add", "A", dtype):
        return None
    if b.range(x).may_be_nan or not b.range(x).within(*dtype.bounds):
        raise Declined(f"{x.name!r} is {b.range(x)}, which may not fit {dtype}", b.range_hint(x))
    return b.cast(truncated(b, x), dtype)


@rule("Cast", mends=Cause.DTYPE)
def route_cast(op: Op, b: Builder) -> Value | None:
    """Pass through legal pairs, by types that lose nothing which the last would keep."""
    x, dtype = op.input, op.output.dtype
    if b.handler is None or x.dtype not in PLAIN or dtype not in PLAIN:
        return None

    def harmless(step: DType) -> bool:
        wraps_alike = x.dtype.is_integer and step.is_integer and dtype.is_integer and step.bits >= dtype.bits
        keeps_zero = step.is_float or not (x.dtype.is_float and dtype.is_float)
        # Out of range, a Cast from float is undefined where one from an integer wraps.
        ends_alike = dtype.is_float or dtype is BOOL or step.is_float <= x.dtype.is_float or b.fits(x, dtype)
        truncates_alike = x.dtype.is_float and dtype.is_integer and step.is_integer
        truncates_alike = truncates_alike and (step.holds(dtype) or b.range(x).within(*step.bounds))
        return wraps_alike or truncates_alike or (b.fits(x, step) and keeps_zero and ends_alike)

    routes = b.target.routes(x.dtype, dtype)
    for route in routes:
        if route and all(map(harmless, route)):
            for step in (*route, dtype):
                x = b.op("Cast", x, to=step)
            return x
    if routes:
        raise Declined(f"every route of legal Casts could change {x.name!r}", b.range_hint(x))
    return None


@rule("Cast(x)", mends=(Cause.DTYPE, Cause.OP), last_resort=True)
def cast_as_lookup(op: Op, x: Value, b: Builder) -> Value | None:
    """For a target that reads an integer type only as indices: look each of its few values up."""
    if x.dtype not in (INT32, INT64) or op.output.dtype not in PLAIN:
        return None
    found = b.range(x)
    low, high = min(int(found.low), 0), max(int(found.high), 0)
    if high - low >= _MAX_LOOKUP:
        raise Declined(f"{x.name!r} is {found}, too many values for a table", b.range_hint(x))
    from_both_ends = np.array([*range(high + 1), *range(low, 0)])
    table = b.constant(from_both_ends.astype(op.output.dtype.numpy))
    looked_up = b.op("Gather", table, x)
    if any((each.role, each.cause) == ("data", Cause.LAYOUT) for each in b.refusals_of(looked_up)):
        # As the rows of an embedding, which may be all that the target looks up.
        return b.reshape(
            b.op("Gather", b.reshape(table, (len(from_both_ends), 1)), b.unreshaped(x)), op.output.shape
        )
    return looked_up
