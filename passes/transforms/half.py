"""A strongly typed float16 model behind a float32 interface."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxlower.ir import (
    FLOAT,
    FLOAT16,
    PLAIN,
    Array,
    Counting,
    DType,
    InputError,
    Module,
    Op,
    Tensor,
    Trait,
    Value,
    element_dtype,
    having,
    type_string,
)

from ..analysis.type_groups import bound_values, type_groups, why_fixed
from ..engine import Builder, RuleSet, Run, rewrite, rule
from ..rules.facts import DELICATE
from ..rules.retyping import retyped
from ..rules.simplify import BRIDGES

_LARGEST = FLOAT16.bounds[1]
_SMALLEST, _SMALLEST_NORMAL = 2.0**-24, 2.0**-14
_HEAVY = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", *having(Trait.RECURRENT)})
_SUMS = frozenset({"ReduceSum", "ReduceMean", "GlobalAveragePool", "CumSum"})
_LIGHT = having(Trait.ELEMENTWISE) | having(Trait.REARRANGES) | _SUMS | {"Concat", "ReduceMax", "ReduceMin"}


def saturated(array: Array, dtype: DType) -> Array:
    """Finite values stay finite. An infinity stays one."""
    return np.where(np.isinf(array), array, np.clip(array, -_LARGEST, _LARGEST)).astype(dtype.numpy)


def _narrowed(constant: Value, b: Builder) -> Value:
    tensor, found = constant.tensor, b.space.ranges[constant]
    assert tensor is not None
    if _SMALLEST_NORMAL <= found.magnitude <= _LARGEST:
        return b.space.constants.canonical(Value.constant(tensor.cast(FLOAT16), constant.name))
    if any((np.isfinite(block) & (np.abs(block) > _LARGEST)).any() for block in tensor.blocks()):
        b.note("saturated", f"constant {constant.name!r}, {found}, was saturated to ±{_LARGEST:g}")
    if 0 < found.magnitude < _SMALLEST_NORMAL:  # an epsilon must not vanish
        array = tensor.array()
        tensor = Tensor.of(
            np.where(array == 0, array, np.copysign(np.maximum(np.abs(array), _SMALLEST), array)), FLOAT
        )
    return b.space.constants.canonical(Value.constant(tensor.cast(FLOAT16, saturated), constant.name))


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


def _overflowing_ops(module: Module, ops: Sequence[Op], counting: Counting, run: Run) -> dict[Op, str]:
    """Ops whose results may pass float16's largest value though their operands do not, and what follows them."""
    summed = {op.input: op for op in ops if op.code in _SUMS}
    for op in reversed(ops):
        if op.code in having(Trait.RESHAPES) | {"Transpose"} and op.output in summed:
            summed[op.input] = summed[op.output]
    large = {v: "is bounded beyond float16" for v in module.graph.inputs if v.name in module.grants.ranges}
    large = {
        v: why
        for v, why in large.items()
        if element_dtype(v.type) is FLOAT and run.ranges[v].magnitude > _LARGEST
    }
    kept: dict[Op, str] = {}
    for op in ops:
        if (
            op.code in _HEAVY
            or op.code == "Cast"
            or not op.results
            or element_dtype(op.results[0].type) is not FLOAT
        ):
            continue
        reason = next((large[v] for v in op.operands if v in large), None) or _starts_overflow(
            op, summed, counting, run
        )
        if reason is not None:
            kept[op] = reason
            shrinks = op.code not in _LIGHT or op.code in (
                "Sqrt",
                "Log",
                "Div",
                "Reciprocal",
                "Tanh",
                "Sigmoid",
            )
            if not shrinks and run.ranges[op.results[0]].magnitude > _LARGEST:
                large.update(dict.fromkeys(op.results, reason))
    return kept


def _starts_overflow(op: Op, summed: Mapping[Value, Op], counting: Counting, run: Run) -> str | None:
    factor = (
        next((abs(v.scalar) for v in op.operands if v.scalar), None) if op.code in ("Mul", "Div") else None
    )
    mask = op.code == "Mul" and any(map(counting.is_mask, op.operands))
    if factor and not mask and not _SMALLEST_NORMAL <= factor <= _LARGEST and np.isfinite(factor):
        return f"scales by {factor:g}"
    squares = (op.code == "Pow" and op.operands[1].scalar == 2) or (
        op.code == "Mul" and len(set(op.inputs)) == 1
    )
    if (squares or op.code == "Exp") and op.output in summed:
        total = summed[op.output]
        terms = total.definition.terms(total) if total.definition.terms and total.input.known_shape else None
        fits = isinstance(terms, int) and run.ranges[op.output].magnitude * terms <= _LARGEST
        return None if fits else "feeds a sum and may overflow"
    if op.code in ("ReduceSumSquare", "ReduceL2"):
        return "squares its operand and may overflow"
    if op.code in ("Mul", "Pow", "Exp", "Add", "Sub", "ReduceSum") and run.grants.ranges:
        fits = all(run.ranges[v].magnitude <= _LARGEST for v in op.operands)
        return "may overflow" if fits and run.ranges[op.output].magnitude > _LARGEST else None
    return None


def to_fp16(module: Module, run: Run) -> Module:
    """Compute in float16, but for indices, and for what would overflow where the target allows."""
    if run.grants.exact:
        raise InputError("float16 changes rounding, which --exact forbids")
    ops = list(module.graph.walk())
    counting = Counting(module)
    delicate = {op for op in ops if op.origin and not DELICATE.isdisjoint(op.origin.rules)}
    kept = {op for op in counting.ops | delicate if not _is_exact_in_half(op, run)}
    mixed = run.handler is None or run.handler.mixed_precision
    for op, reason in _overflowing_ops(module, ops, counting, run).items():
        if op not in kept:
            where = "it stays float32" if mixed else "the target has no float32 to keep it in"
            run.note("overflow", f"{op.code} {op.label!r}: it, or what it reads, {reason}; {where}")
            kept.update([op] * mixed)
    filled = _filled(ops, kept)
    chosen: dict[Value, dict[str, DType]] = {}
    for group in type_groups(module.graph, lambda dtype: dtype is FLOAT):
        for op, variable in group.members:
            if op not in kept and _has_half_form(op, variable, run):
                chosen[op.results[0]] = {
                    v: FLOAT16 for v in _float_variables(op) if _has_half_form(op, v, run)
                }

    @rule(rounds=True)
    def compute_in_half(op: Op, b: Builder) -> Sequence[Value | None] | None:
        """Do an op in float16."""
        if not op.results or (dtypes := chosen.pop(op.results[0], None)) is None:
            return None
        b.faithful = True
        return retyped(
            op, b, dtypes, lambda value, _: _entering(_clipped(value, b) if value in filled else value, b)
        )

    module = rewrite(module, run, RuleSet(compute_in_half), tidy=False, lowering=True, once=True)
    run.adopt(module)
    return rewrite(module, run, BRIDGES, lowering=True)


def _float_variables(op: Op) -> list[str]:
    bound = bound_values(op).items()
    return [
        v
        for v, (operands, _) in bound
        if operands and element_dtype(operands[0].type) is FLOAT and not why_fixed(op, v)
    ]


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
