"""Follows the elements of small tensors through the ops with which a model computes its shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from ..definition import Trait
from ..dims import static
from ..dtypes import BOOL, PLAIN
from ..errors import Declined
from ..folding import computed, may_round
from ..graph import CONTENT_LIMIT, Op, Value
from ..ops.reductions import reduced_axes
from ..parameters import parameter_operand
from ..payloads import Array
from ..predicates import has_static_shape
from ..shapes.sizes import Size
from ..shapes.solver import Solver


@dataclass(frozen=True)
class Call:
    """An elementwise op that is outside the algebra, such as one on floats."""

    key: tuple[object, ...]
    op: Op = field(compare=False)

    def __call__(self, *arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            typed = [
                each.astype(like.dtype.numpy) for each, like in zip(arrays, self.op.operands, strict=True)
            ]
        return computed(self.op, typed)[0]


def is_small(value: Value) -> bool:
    return (
        has_static_shape(value) and value.dtype in PLAIN and math.prod(static(value.shape)) <= CONTENT_LIMIT
    )


def of_constant(value: Value) -> Array:
    assert value.tensor is not None
    array = value.tensor.array()
    return (array.astype(np.int64) if value.dtype is BOOL else array).astype(object)


def _absolute(s: Solver, a: Size) -> Size:
    return s.greatest(a, -a)


def _truncated(s: Solver, a: Size, b: Size) -> Size:
    size = s.quotient(_absolute(s, a), _absolute(s, b))
    return s.select(s.less(a * b, 0), -size, size)


def _floored(s: Solver, a: Size, b: Size) -> Size:
    return s.quotient(s.select(s.less(b, 0), -a, a), _absolute(s, b))


_EXACT: dict[str, Callable[..., Size]] = {
    "Add": lambda s, a, b: a + b,
    "Sub": lambda s, a, b: a - b,
    "Mul": lambda s, a, b: a * b,
    "Neg": lambda s, a: -a,
    "Abs": _absolute,
    "Div": _truncated,
    "Min": lambda s, *all: reduce(s.least, all),
    "Max": lambda s, *all: reduce(s.greatest, all),
    "Equal": Solver.equal,
    "Less": Solver.less,
    "Greater": lambda s, a, b: s.less(b, a),
    "LessOrEqual": lambda s, a, b: s.less(a, b + 1),
    "GreaterOrEqual": lambda s, a, b: s.less(b, a + 1),
    "Not": lambda s, a: 1 - a,
    "And": Solver.least,
    "Or": Solver.greatest,
    "Xor": lambda s, a, b: 1 - s.equal(a, b),
    "Where": Solver.select,
}
_REDUCED = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def _on_integers(op: Op) -> Callable[..., Size] | None:
    if op.code == "Cast":
        return lambda s, a: 1 - s.equal(a, 0) if op.output.dtype is BOOL and op.input.dtype is not BOOL else a
    if op.code == "Mod":
        return lambda s, a, b: a - b * (_truncated if op.attr("fmod") else _floored)(s, a, b)
    if op.code == "Clip":
        picks = [
            _EXACT[code] for name, code in (("min", "Max"), ("max", "Min")) if parameter_operand(op, name)
        ]
        return lambda s, a, *ends: reduce(
            lambda x, pair: pair[0](s, x, pair[1]), zip(picks, ends, strict=True), a
        )
    return _EXACT.get(op.code)


def _moves(op: Op) -> bool:
    return op.has(Trait.MOVES_DATA) and not op.has(Trait.ELEMENTWISE) and op.definition.fold is not None


def is_followed(op: Op, through_floats: bool) -> bool:
    values = (*op.operands, *op.results)
    if not op.kind.standard or not all(map(is_small, values)):
        return False
    if _moves(op):
        return all(value.tensor is not None for value in op.operands[len(_data_of(op)) :])
    if any(value.dtype.is_float for value in values):
        plain = op.has(Trait.ELEMENTWISE) and op.code != "Clip" and op.definition.fold is not None
        return through_floats and plain and not may_round(op)
    if op.code in _REDUCED:
        return 0 not in op.input.shape and all(value.tensor is not None for value in op.operands[1:])
    return _on_integers(op) is not None


def _data_of(op: Op) -> list[Value]:
    return op.operands if op.code == "Concat" else op.operands[:1]


def followed(op: Op, operands: Sequence[Array | None], solver: Solver) -> list[Array] | None:
    """The entries of each result. None if the op would fail, or an integer may wrap."""
    try:
        results = _results(op, operands, solver)
    except (Declined, IndexError, ValueError):
        return None
    for value, entries in zip(op.results, results, strict=True):
        low, high = value.dtype.bounds
        if value.dtype.is_integer and any(solver.low(e) < low or solver.high(e) > high for e in entries.flat):
            return None
    return results


def _results(op: Op, operands: Sequence[Array | None], solver: Solver) -> list[Array]:
    given = [each for each in operands if each is not None]
    if _moves(op):
        assert op.definition.fold is not None
        others = [v.tensor.array() if v and v.tensor else None for v in op.inputs[len(_data_of(op)) :]]
        moved = op.definition.fold(op, *given[: len(_data_of(op))], *others)
        return [np.asarray(each, object) for each in (moved if isinstance(moved, list) else [moved])]
    if op.code in _REDUCED:
        combine, total = np.frompyfunc(lambda a, b: _EXACT[_REDUCED[op.code]](solver, a, b), 2, 1), given[0]
        for axis in reduced_axes(op):
            total = combine.reduce(total, axis, keepdims=True)
        return [total.reshape(static(op.output.shape))]
    function = _called(op) if any(v.dtype.is_float for v in (*op.operands, op.output)) else _on_integers(op)
    assert function is not None
    return [np.asarray(np.frompyfunc(lambda *row: function(solver, *row), len(given), 1)(*given), object)]


def _called(op: Op) -> Callable[..., Any]:
    call = Call((op.kind, op.attrs.key, *(value.dtype for value in op.operands)), op)

    def apply(solver: Solver, *arguments: Size) -> Any:
        if not solver.domain(*arguments) and not all(isinstance(each, int | float) for each in arguments):
            raise Declined("its variables have too many values to try")
        return solver.applied(op.code, call, *arguments, whole=not op.output.dtype.is_float)

    return apply
