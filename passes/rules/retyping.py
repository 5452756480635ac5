"""Does one op in another element type, with Casts as bridges."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from onnxlower.ir import (
    BOOL,
    DOUBLE,
    INT32,
    PLAIN,
    Declined,
    DType,
    Op,
    Trait,
    Value,
    axis_of,
    element_dtype,
    intervals,
    is_static,
    ops,
    type_string,
)

from ..analysis.type_groups import bound_values
from ..engine import Builder


def selects(op: Op) -> bool:
    """Whether the results are elements of the operands, or depend only on their order."""
    return op.has(Trait.SELECTS) or ops.indexing.scatter_selects(op)


def is_index(op: Op, variable: str) -> bool:
    indexing = op.has(Trait.GATHERS) or op.has(Trait.SCATTERS)
    return indexing and op.kind.operand(1).variable == variable


def prove_retyping(op: Op, variable: str, dtype: DType, b: Builder, rounds_back: bool) -> None:
    """Decline unless the op gives the same numbers with `dtype` for one of its type variables.

    `rounds_back` says that each result is cast back at once, rather than staying in `dtype`.
    """
    operands, results = bound_values(op)[variable]
    source = operands[0].dtype
    formal = next(each for each in op.kind.operands if each.variable == variable)
    if type_string(dtype) not in formal.allowed:
        raise Declined(f"{op.code} does not take {dtype} in opset {b.opset}")
    if source not in PLAIN and not (source.is_integer and selects(op)):
        raise Declined(f"{source} has no exact Cast")
    if is_index(op, variable):
        _prove_indices(op, operands, dtype, b)
    elif source.is_float and dtype.holds(source):
        if not _rounds_alike(op, source, b, rounds_back):
            b.rounds()
    elif op.has(Trait.COMPARES) and dtype.is_float and not source.is_float:
        _prove_order(operands, dtype, b)
    elif op.code == "Clip" and len(operands) == 3 and dtype.is_float and not source.is_float:
        b.require_fit(dtype, *operands[1:])  # rounding moves no integer across a bound that is exact
    elif source.is_float and not dtype.is_float:
        raise Declined(f"{source} is not carried in an integer")
    else:
        _prove_whole(op, operands, results, dtype, b, rounds_back)


def _prove_indices(op: Op, operands: list[Value], dtype: DType, b: Builder) -> None:
    sizes = op.input.shape if op.code.endswith("ND") else [op.input.shape[axis_of(op)]]
    if not all(isinstance(size, int) and size - 1 <= dtype.bounds[1] for size in sizes):
        b.require_fit(dtype, *operands)


def _rounds_alike(op: Op, source: DType, b: Builder, rounds_back: bool) -> bool:
    """Whether it gives the same in a wider float."""
    exact = selects(op) or op.has(Trait.EXACT) or op.attr("fmod")
    # In a float of twice the precision and rounded back, such an op is still correctly rounded.
    return bool(exact or (rounds_back and op.has(Trait.CORRECTLY_ROUNDED)) or _stays_whole(op, source, b))


def _stays_whole(op: Op, dtype: DType, b: Builder) -> bool:
    whole = op.has(Trait.WHOLE) and all(b.range(each).fits(dtype) for each in op.operands)
    return whole and b.ideal(op).fits(dtype)


def _prove_order(operands: list[Value], dtype: DType, b: Builder) -> None:
    """Rounding keeps any integer on its side of a constant strictly inside the exact range."""
    low, high = b.precision(dtype).exact_bounds
    if not any(each.tensor and b.bounds(each).within(low + 1, high - 1) for each in operands):
        b.require_fit(dtype, *operands)


def _is_bitwise(op: Op) -> bool:
    return op.has(Trait.MODULAR) and op.has(Trait.EXACT) and op.has(Trait.BROADCASTS)


def _prove_whole(
    op: Op, operands: list[Value], results: list[Value], dtype: DType, b: Builder, rounds_back: bool
) -> None:
    source = operands[0].dtype
    if rounds_back and op.has(Trait.MODULAR) and dtype.is_integer and dtype.holds(source):
        return
    bitwise = dtype.is_integer and _is_bitwise(op)
    if not (selects(op) or bitwise or (op.has(Trait.WHOLE) and source is not BOOL)):
        raise Declined(f"{op.code} means something else in {dtype}")
    if dtype.is_float and op.code == "Mod" and not op.attr("fmod") and op.kind.version < 28:
        raise Declined("Mod needs integers in this opset")
    b.require_fit(dtype, *operands)
    if op.has(Trait.REDUCES) and op.has(Trait.SELECTS) and 0 in op.input.shape:
        raise Declined("the extreme of nothing depends on the type")
    if results and not selects(op) and not bitwise:
        _prove_result_fits(op, results[0], source, dtype, b)


def _prove_result_fits(op: Op, result: Value, source: DType, dtype: DType, b: Builder) -> None:
    ideal = b.ideal(op)
    b.relies_on(ideal)
    if op.code == "Div" and dtype.is_float and not source.is_float:
        # Strictly inside, a quotient cannot round up to the next integer.
        ideal = intervals.whole(-b.range(op.input).magnitude - 1, b.range(op.input).magnitude + 1)
        wraps = (
            source.is_integer
            and b.range(op.input).low == source.bounds[0] < 0
            and b.range(op.operands[1]).low < 0
        )
    else:
        wraps = not ideal.within(*source.exact_bounds)
    if wraps or not (ideal.integral and ideal.within(*b.precision(dtype).exact_bounds)):
        what = f"may wrap around in {source}" if wraps else f"may not fit {b.precision(dtype)}"
        raise Declined(f"{result.name!r} {what}", b.range_hint(result))
    if dtype is DOUBLE and _stands_for_int32(op, b) and not ideal.within(*INT32.bounds):
        raise Declined("onnxruntime merges the Casts back through int64, and then does not wrap around")


def _stands_for_int32(op: Op, b: Builder) -> bool:
    """Whether the op is one on int32 that was widened."""
    widened = op.origin is not None and "change_dtype" in op.origin.rules
    root = b.subject or op
    return widened and any(element_dtype(each.type) is INT32 for each in root.results)


def retyped(
    op: Op,
    b: Builder,
    dtypes: Mapping[str, DType],
    enter: Callable[[Value, DType], Value] | None = None,
) -> list[Value | None]:
    """The op with other types for some type variables, between Casts. It proves nothing."""
    inputs = []
    for slot, value in enumerate(op.inputs):
        dtype = dtypes.get(op.kind.operand(slot).variable)
        inputs.append((enter or _entering(b))(value, dtype) if value and dtype else value)
    if op.code == "Clip" and op.kind.version >= 11:
        inputs = _with_own_bounds(op, inputs, b)
    results: list[Value | None] = []
    for old, new in zip(op.outputs, b.like(op, *inputs), strict=True):
        if old is None or old.type is None or new.type == old.type:
            results.append(old and new)
        elif op.code == "Div" and new.dtype.is_float and not old.dtype.is_float:
            results.append(b.carries(truncated(b, new), old))
        elif old.dtype.is_float or (op.has(Trait.MODULAR) and not b.ideal(op).within(*old.dtype.bounds)):
            results.append(b.cast(new, old.dtype))  # this Cast rounds or wraps
        else:
            results.append(b.carries(new, old))
    return results


def _with_own_bounds(clip: Op, inputs: list[Value | None], b: Builder) -> list[Value | None]:
    """An omitted bound is the end of the type, so in a wider float an infinity would be clipped to another number."""
    x, *bounds = [*inputs, None, None][:3]
    source = clip.input.dtype
    if x is None or not source.is_float or x.dtype.bits <= source.bits:
        return inputs
    found = b.range(clip.input)
    for side, (reached, end) in enumerate(zip((found.low, found.high), source.bounds, strict=True)):
        if bounds[side] is None and math.isinf(reached):
            bounds[side] = b.constant(end, x.dtype)
    return [x, *bounds] if bounds[1] else [x, bounds[0]]


def _entering(b: Builder) -> Callable[[Value, DType], Value]:
    return lambda value, dtype: carrier_of(b, value, dtype)


def carrier_of(b: Builder, value: Value, dtype: DType, inside: Collection[Value] = ()) -> Value:
    """`value` as `dtype`, for an op whose result is cast back. So a carried integer zero may be -0.0."""
    viewed = value.known_shape is not None and is_static(value.shape) and not inside
    bridge = b.producer(b.unreshaped(value) if viewed else value, "Cast")
    if bridge and bridge.input.type and bridge.input.dtype is dtype:
        if value in inside or (not value.dtype.is_float and b.fits(bridge.input, value.dtype)):
            return bridge.input if bridge.output is value else b.reshape(bridge.input, value.shape)
    return b.cast(value, dtype)


def truncated(b: Builder, x: Value) -> Value:
    """Rounded toward zero."""
    found = b.range(x)
    if found.integral:
        return x
    if found.low >= 0:
        return b.op("Floor", x)
    # floor(max(x, 0)) - floor(max(-x, 0)) never gives -0.0.
    return b.sub(b.op("Floor", b.op("Max", x, 0)), b.op("Floor", b.op("Max", b.op("Neg", x), 0)))
