"""The float32 ops that would overflow if they were narrowed to float16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxlower.ir import (
    FLOAT,
    FLOAT16,
    Counting,
    Module,
    Op,
    Ranges,
    Trait,
    Value,
    element_dtype,
    having,
    is_parameter,
    is_square,
    term_count,
)

LARGEST, SMALLEST_NORMAL = FLOAT16.bounds[1], 2.0**-14
_STANDS_FOR_INFINITY = 1e30
_HEAVY = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"})
_SUMS = frozenset({"ReduceSum", "ReduceMean", "GlobalAveragePool", "CumSum"})
_LIGHT = having(Trait.ELEMENTWISE) | having(Trait.REARRANGES) | _SUMS | {"Concat", "ReduceMax", "ReduceMin"}
_SHRINKING = frozenset({"Sqrt", "Log", "Div", "Reciprocal", "Tanh", "Sigmoid"})


class Overflow(NamedTuple):
    reason: str
    certain: bool = False  # a constant or a granted range says so, rather than the op's form alone


def overflowing_ops(
    module: Module, ops: Sequence[Op], counting: Counting, ranges: Ranges
) -> dict[Op, Overflow]:
    """Ops whose operands or results may pass float16's largest value, and what follows them."""
    summed, masked = _summed_and_masked(ops)
    large = _large_inputs(module, ranges)
    kept: dict[Op, Overflow] = {}
    for op in filter(_computes_in_single, ops):
        found = max(
            (large[v] for v in op.operands if v in large), key=lambda each: each.certain, default=None
        )
        if op.code in _HEAVY or op.has(Trait.RECURRENT):
            found = found if found and found.certain else None
        elif found is None and _is_single(op.results[0]):
            fills = op.results[0] in masked or (op.code == "Mul" and any(map(counting.is_mask, op.operands)))
            found = (None if fills else _from_constants(op, ranges)) or _from_form(op, summed, ranges, module)
        if found is not None:
            kept[op] = found
            passes_on = found.certain or (op.code in _LIGHT and op.code not in _SHRINKING)
            if passes_on and _may_be_large(op, ranges, found.certain):
                large.update(dict.fromkeys(filter(_is_single, op.results), found))
    return kept


def _computes_in_single(op: Op) -> bool:
    return op.code != "Cast" and any(map(_is_single, op.operands)) and bool(op.results)


def _summed_and_masked(ops: Sequence[Op]) -> tuple[dict[Value, Op], set[Value]]:
    """The sum that each value goes into, and the values that go into an op which takes masks."""
    summed = {op.input: op for op in ops if op.code in _SUMS}
    masked = {each for op in ops if op.has(Trait.TAKES_MASKS) for each in op.operands}
    for op in reversed(ops):
        if op.code in having(Trait.RESHAPES) | {"Transpose"} and op.output in summed:
            summed[op.input] = summed[op.output]
        if op.code in _LIGHT and not masked.isdisjoint(op.results):
            masked.update(op.operands)
    return summed, masked


def _large_inputs(module: Module, ranges: Ranges) -> dict[Value, Overflow]:
    return {
        value: Overflow("is bounded beyond float16", certain=True)
        for value in module.graph.inputs
        if value.name in module.grants.ranges and _is_single(value) and ranges[value].magnitude > LARGEST
    }


def _is_single(value: Value) -> bool:
    return element_dtype(value.type) is FLOAT


def _may_be_large(op: Op, ranges: Ranges, certain: bool) -> bool:
    """What has no bound at all is taken to be an ordinary activation again, once an op has shrunk it."""
    size = ranges[op.results[0]].magnitude
    bounded = size < FLOAT.bounds[1]
    return size > LARGEST and ((certain and bounded) or (op.code in _LIGHT and op.code not in _SHRINKING))


def _from_constants(op: Op, ranges: Ranges) -> Overflow | None:
    """A bound or a fill may saturate. A term, a factor or a statistic may not."""
    if op.has(Trait.EXACT):
        return None
    data = [v for slot, v in enumerate(op.inputs) if v and not is_parameter(op, op.kind.operand(slot).role)]
    for each in (each for each in data if each.tensor and _is_single(each)):
        size = ranges[each].magnitude
        if (
            op.code in ("Mul", "Div")
            and each.scalar
            and np.isfinite(size)
            and not SMALLEST_NORMAL <= size <= LARGEST
        ):
            return Overflow(f"scales by {size:g}", certain=size < _STANDS_FOR_INFINITY)
        if LARGEST < size < _STANDS_FOR_INFINITY:
            return Overflow(f"has a constant of {size:g}", certain=True)
    return None


def _from_form(op: Op, summed: Mapping[Value, Op], ranges: Ranges, module: Module) -> Overflow | None:
    if (is_square(op) or op.code == "Exp") and op.output in summed:
        total = summed[op.output]
        terms = term_count(total) if total.input.known_shape else None
        fits = isinstance(terms, int) and ranges[op.output].magnitude * terms <= LARGEST
        return None if fits else Overflow("feeds a sum and may overflow")
    if op.code in ("ReduceSumSquare", "ReduceL2"):
        return Overflow("squares its operand and may overflow")
    if op.code in ("Mul", "Pow", "Exp", "Add", "Sub", "ReduceSum") and module.grants.ranges:
        fits = all(ranges[v].magnitude <= LARGEST for v in op.operands)
        return Overflow("may overflow") if fits and ranges[op.output].magnitude > LARGEST else None
    return None
