"""A strongly typed float16 model behind a float32 interface."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxlower.ir import (
    FLOAT,
    FLOAT16,
    OPAQUE,
    PLAIN,
    Array,
    Counting,
    DType,
    InputError,
    Module,
    Op,
    Precision,
    Tensor,
    Trait,
    Value,
    element_dtype,
    type_string,
)

from ..analysis.overflow import overflowing_ops
from ..analysis.type_groups import bound_values, why_fixed
from ..engine import Builder, RuleSet, Run, rewrite, rule
from ..rules.retyping import retyped
from ..rules.simplify import BRIDGES

_LARGEST = FLOAT16.bounds[1]
_SMALLEST, _SMALLEST_NORMAL = 2.0**-24, 2.0**-14


def saturated(array: Array, dtype: DType) -> Array:
    """Finite values stay finite. An infinity stays one."""
    return np.where(np.isinf(array), array, np.clip(array, -_LARGEST, _LARGEST)).astype(dtype.numpy)


def _narrowed(constant: Value, b: Builder) -> Value:
    tensor, found = constant.tensor, b.bounds(constant)
    assert tensor is not None
    if _SMALLEST_NORMAL <= found.magnitude <= _LARGEST:
        return b.transaction.constants.interned(Value.constant(tensor.cast(FLOAT16), constant.name))
    if any((np.isfinite(block) & (np.abs(block) > _LARGEST)).any() for block in tensor.blocks()):
        b.note("saturated", f"constant {constant.name!r}, {found}, was saturated to ±{_LARGEST:g}")
    if 0 < found.magnitude < _SMALLEST_NORMAL:  # an epsilon must not vanish
        array = tensor.array()
        tensor = Tensor.of(
            np.where(array == 0, array, np.copysign(np.maximum(np.abs(array), _SMALLEST), array)), FLOAT
        )
    return b.transaction.constants.interned(Value.constant(tensor.cast(FLOAT16, saturated), constant.name))


def _is_exact_in_half(op: Op, run: Run) -> bool:
    floats = [value for value in (*op.operands, *op.results) if element_dtype(value.type) is FLOAT]
    on_whole_numbers = op.has(Trait.EXACT) or op.has(Trait.CONVERTS) or op.has(Trait.WHOLE)
    return on_whole_numbers and all(run.ranges[value].fits(FLOAT16) for value in floats)


def _filled(ops: Sequence[Op], kept: set[Op]) -> set[Value]:
    """What stays float32 and may hold a mask's fill, which has to saturate where it enters float16."""
    found: set[Value] = set()
    for op in (op for op in ops if op in kept):
        fills = any(isinstance(v.scalar, float) and _LARGEST < abs(v.scalar) < math.inf for v in op.operands)
        if fills or not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def to_fp16(module: Module, run: Run, lossless: bool = False) -> Module:
    """Compute in float16, but for indices and what would overflow. With `lossless`, only where that is exact."""
    if run.grants.exact:
        raise InputError("float16 changes rounding, which --exact forbids")
    run.compute_in(Precision.of(run.handler), module)
    run.focus(module)
    ops = list(module.graph.walk())
    kept = {op for op in ops if not _is_exact_in_half(op, run)} if lossless else _kept(module, ops, run)
    filled = _filled(ops, kept)
    chosen = {
        op.results[0]: dtypes
        for op in ops
        if op not in kept and op.results and (dtypes := dict.fromkeys(_half_variables(op, run), FLOAT16))
    }

    @rule()
    def compute_in_half(op: Op, b: Builder) -> Sequence[Value | None] | None:
        """Do an op in float16."""
        if not op.results or (dtypes := chosen.pop(op.results[0], None)) is None:
            return None
        b.narrows()
        b.faithful = True
        made = retyped(op, b, dtypes, lambda v, _: _entering(_clipped(v, b) if v in filled else v, b))
        for old, new in zip(op.outputs, made, strict=True):
            if lossless and old and new and (bridge := b.producer(new, "Cast")):
                b.vouch(bridge.input, b.bounds(old))
        return made

    if not chosen:
        return module
    module = rewrite(module, run, RuleSet(compute_in_half), fold_and_cse=False, lowering=True, once=True)
    if not lossless:
        run.adopt(module)
    return rewrite(module, run, BRIDGES, lowering=True)


def _kept(module: Module, ops: Sequence[Op], run: Run) -> set[Op]:
    counting = Counting(module, Counting(run.original))
    kept = {op for op in counting.ops if not _is_exact_in_half(op, run)}
    for op, (reason, certain) in overflowing_ops(module, ops, counting, run.ranges).items():
        if op not in kept:
            stays = certain or run.precision.mixed
            where = "it stays float32" if stays else "the target has no float32 to keep it in"
            run.note("overflow", f"{op.code} {op.label!r}: it, or what it reads, {reason}; {where}")
            if stays:
                kept.add(op)
    return kept


def _half_variables(op: Op, run: Run) -> list[str]:
    return [
        variable
        for variable, (operands, _) in bound_values(op).items()
        if operands and element_dtype(operands[0].type) is FLOAT
        if (_is_taken_apart(op, run) or not why_fixed(op, variable)) and _has_half_form(op, variable, run)
    ]


def _is_taken_apart(op: Op, run: Run) -> bool:
    """Such a fused op of another domain is narrowed too, so that its parts are."""
    fused = (
        "." in op.code
        and op.definition is not OPAQUE
        and not op.has(Trait.DECIDES)
        and not op.has(Trait.QUANTIZES)
    )
    return (
        fused
        and run.handler is not None
        and not run.handler.supported_dtypes(op.code, op.kind.operand(0).role)
    )


def _has_half_form(op: Op, variable: str, run: Run) -> bool:
    formal = next(each for each in op.kind.operands if each.variable == variable)
    if type_string(FLOAT16) not in formal.allowed or op.has(Trait.RANDOM) or op.code == "Range":
        return False
    handler = run.handler
    takes = handler and [
        handler.is_dtype_supported(op.code, formal.role, dtype) for dtype in (FLOAT, FLOAT16)
    ]
    return takes != [True, False]


def _clipped(value: Value, b: Builder) -> Value:
    return value if b.range(value).magnitude <= _LARGEST else b.op("Clip", value, min=-_LARGEST, max=_LARGEST)


def _entering(value: Value, b: Builder) -> Value:
    if value.tensor is not None:
        return _narrowed(value, b)
    source = b.producer(value, "Cast", "ConstantOfShape")
    if source and source.code == "ConstantOfShape":
        fill = _narrowed(Value.constant(source.attr("value") or Tensor.of([0], FLOAT), value.name), b)
        return b.op("ConstantOfShape", source.input, value=fill.tensor)
    if source and source.input.type and source.input.dtype in PLAIN:
        return b.cast(source.input, FLOAT16)
    return b.cast(value, FLOAT16)
