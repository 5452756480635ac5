"""Runs an elementwise rewrite in numpy on every value of a small type, or across the range of a large one.

Each op of the result is rounded correctly, so what is measured against float64 is the formula's own error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ...ir import (
    BOOL,
    DOUBLE,
    FINITE,
    NO_SIGNED_ZEROS,
    PLAIN,
    Array,
    DType,
    Module,
    Op,
    Trait,
    Value,
    computed,
    element_dtype,
    undefined_elements,
)

_COUNT = 1 << 16
_MAX_CONSTANT = 16
_EDGES = (0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, math.inf, -math.inf, math.nan)


class Sweep(NamedTuple):
    values: int
    steps: float  # the largest error, in ULPs; infinite if a result is simply wrong
    where: str


def can_sweep(*modules: Module) -> bool:
    ops = [op for module in modules for op in module.graph.ops]
    values = [value for op in ops for value in (*op.operands, *op.results)]
    return (
        len(modules[0].graph.inputs) > 0
        and all(op.has(Trait.ELEMENTWISE) and op.definition.fold and len(op.outputs) == 1 for op in ops)
        and all(element_dtype(v.type) in PLAIN - {DOUBLE} and v.known_shape is not None for v in values)
        and all(value.tensor.size in range(1, _MAX_CONSTANT + 1) for value in values if value.tensor)
        and all(value in values for value in modules[0].graph.inputs)
    )


def _every(dtype: DType, bounds: tuple[float, float] | None, rng: np.random.Generator) -> Array:
    """All values of a type of up to 16 bits. Of a wider one, as many from every magnitude."""
    low, high = bounds or dtype.bounds
    if dtype is BOOL:
        found = np.array([False, True])
    elif dtype.bits <= 16:
        found = np.arange(1 << dtype.bits).astype(f"u{dtype.bits // 8}").view(dtype.numpy)
    elif dtype.is_float:
        found = (
            ((np.arange(_COUNT) << 16) + rng.integers(0, _COUNT, _COUNT)).astype(np.uint32).view(dtype.numpy)
        )
    else:
        bits = rng.integers(0, 1 << 64, _COUNT, np.uint64).astype(dtype.numpy)
        found = bits >> rng.integers(0, dtype.bits, _COUNT).astype(dtype.numpy)
    found = np.concatenate([_edges(dtype, low, high), found])
    return found[(found >= low) & (found <= high)] if bounds else found


def _edges(dtype: DType, low: float, high: float) -> Array:
    if dtype.is_float:
        return np.array([*_EDGES, low, high]).astype(dtype.numpy)
    return np.array(
        [each for each in (0, 1, -1, 2, -2, int(low), int(high)) if low <= each <= high], dtype.numpy
    )


def _inputs(module: Module, rng: np.random.Generator) -> dict[Value, Array]:
    inputs = module.graph.inputs
    columns = [_every(value.dtype, module.grants.ranges.get(value.name), rng) for value in inputs]
    if math.prod(map(len, columns)) > 2 * _COUNT:
        corners = [
            np.array(each)
            for each in zip(*product(*(column[: len(_EDGES) + 2] for column in columns[:3])), strict=True)
        ]
        corners += [np.resize(column, len(corners[0])) for column in columns[3:]]
        # Values in the same order are equal or near, and shuffled ones are far apart.
        columns = [
            np.concatenate(
                [corner, np.resize(column, _COUNT)[::4], np.resize(rng.permutation(column), _COUNT)]
            )
            for corner, column in zip(corners, columns, strict=True)
        ]
    else:
        columns = [each.ravel() for each in np.meshgrid(*columns)]
    rank = max((value.rank for op in module.graph.ops for value in op.operands if value.tensor), default=0)
    return {value: column.reshape(-1, *[1] * rank) for value, column in zip(inputs, columns, strict=True)}


def _arrays(op: Op, known: Mapping[Value, Array]) -> list[Array | None]:
    rank = next(iter(known.values())).ndim
    arrays = [None if v is None else v.tensor.array() if v.tensor else known[v] for v in op.inputs]
    return [
        each if each is None or each.ndim < rank or each.size > 1 else each.reshape(()) for each in arrays
    ]


def _run(module: Module, inputs: Mapping[Value, Array], exactly: bool = False) -> dict[Value, Array]:
    known = dict(inputs)
    for op in module.graph.ops:
        arrays = _arrays(op, known)
        if exactly and op.output.dtype.is_float and op.definition.fold and not op.has(Trait.CONVERTS):
            wide = [a.astype(np.float64) if a is not None and a.dtype.kind == "f" else a for a in arrays]
            known[op.output] = np.asarray(op.definition.fold(op, *wide), np.float64)
        else:
            known[op.output] = computed(op, arrays)[0]
    return known | {value: value.tensor.array() for value in module.graph.outputs if value.tensor}


def _open(module: Module, known: Mapping[Value, Array], exact: Mapping[Value, Array]) -> Array:
    """Where the standard leaves the original's result open, or the inputs break a grant."""
    found = np.zeros((), bool)
    for op in module.graph.ops:
        found = found | undefined_elements(op, _arrays(op, known))
        for value in (each for each in op.operands if each.dtype.is_float):
            array = value.tensor.array() if value.tensor else known[value]
            if op.has(Trait.OPEN_ON_INFINITY) or (FINITE in module.grants.assumptions and not value.tensor):
                found = found | ~np.isfinite(array)
            if op.has(Trait.OPEN_ON_INFINITY) and len(op.operands) > 1:  # a partial sum may overflow
                found = found | (np.abs(array) > value.dtype.bounds[1] / len(op.operands))
            if value in exact and value not in module.graph.inputs:  # an overflow on the way
                found = found | (np.isinf(array) & np.isfinite(exact[value]))
        if FINITE in module.grants.assumptions and op.output.dtype.is_float:
            found = found | ~np.isfinite(known[op.output])
        if NO_SIGNED_ZEROS in module.grants.assumptions and op.output.dtype.is_float:
            found = found | np.isinf(known[op.output])
    return found


def swept(before: Module, after: Module, rounds: bool, floor: float, seed: int) -> Sweep:
    """A step is the spacing of floats at the result, or at `floor`, plus what one step of an input moves it."""
    with np.errstate(all="ignore"):
        inputs = _inputs(before, np.random.default_rng(seed))
        known, exact = _run(before, inputs), _run(before, inputs, exactly=True)
        rewritten = _run(after, dict(zip(after.graph.inputs, inputs.values(), strict=True)))
        ignored, worst = _open(before, known, exact), Sweep(len(next(iter(inputs.values()))), 0.0, "")
        # Runtimes differ in which zero an extreme gives.
        ops = (*before.graph.ops, *after.graph.ops)
        signed = (
            not rounds
            and NO_SIGNED_ZEROS not in before.grants.assumptions
            and not any(op.has(Trait.OPEN_ON_NAN) for op in ops)
        )
        for old, new in zip(before.graph.outputs, after.graph.outputs, strict=True):
            want, got = known[old], rewritten[new]
            same = (want == got) | ((want != want) & (got != got))
            steps: Array = np.where(same, 0, np.inf)
            if signed and old.dtype.is_float:
                steps = np.where((want == 0) & (np.signbit(want) != np.signbit(got)), np.inf, steps)
            if rounds and old.dtype.is_float:
                steps = np.fmin(steps, _error(before, inputs, old, (exact[old], want), got, floor))
            steps, *shown = np.broadcast_arrays(np.where(ignored, 0, steps), want, got, *inputs.values())
            if steps.max() > worst.steps:
                expected, actual, *given = (each.flat[steps.argmax()] for each in shown)
                where = f"for {', '.join(map(str, given))} it gives {actual}, not {expected}"
                worst = worst._replace(steps=float(steps.max()), where=where)
    return worst


def _error(
    module: Module,
    inputs: Mapping[Value, Array],
    output: Value,
    truths: tuple[Array, Array],
    got: Array,
    floor: float,
) -> Array:
    """From the exact result, or from the original's own if that is nearer."""
    dtype = output.dtype
    # An overflow is the step after the largest float.
    beyond = dtype.bounds[1] * (1 + dtype.epsilon)
    target, rounded, actual = (np.clip(each.astype(np.float64), -beyond, beyond) for each in (*truths, got))
    error = (
        np.abs(actual - target)
        if len(module.graph.ops) == 1
        else np.fmin(np.abs(actual - target), np.abs(actual - rounded))
    )
    step = np.maximum(np.abs(target), floor) * dtype.epsilon
    known = _run(module, inputs, exactly=True)
    for op in (op for op in module.graph.ops if op.has(Trait.COMMUTATIVE) and len(op.operands) > 2):
        terms = (np.abs(each, dtype=np.float64) for each in _arrays(op, known) if each is not None)
        step = step + np.nan_to_num(sum(terms)) * dtype.epsilon  # a sum has the error of its terms
    for op in (op for op in module.graph.ops if op.has(Trait.PERIODIC)):
        # One step of a large angle passes whole turns, so that a second evaluation tells nothing.
        step = step + np.nan_to_num(
            np.abs(known[op.input], dtype=np.float64) * dtype.epsilon * (np.abs(known[op.input]) > 8)
        )
    for value in (each for each in inputs if each.dtype.is_float):
        moved = _run(
            module,
            {**inputs, value: inputs[value].astype(np.float64) * (1 - value.dtype.epsilon)},
            exactly=True,
        )
        step = step + np.nan_to_num(np.abs(np.clip(moved[output], -beyond, beyond) - target))
    flushed = np.finfo(dtype.numpy).smallest_normal  # hardware may flush what is smaller
    return np.asarray(np.maximum(error - flushed, 0) / np.maximum(step, 1e-300))
