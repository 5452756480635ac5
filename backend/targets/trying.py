"""Asks onnxruntime about one op, by loading and running a model that has nothing else."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

import numpy as np

from onnxlower.ir import (
    STRING,
    Dialect,
    Graph,
    Module,
    Op,
    Port,
    Symbolic,
    TensorType,
    Value,
    has_static_shape,
    is_static,
)

from ..runtime.execution import EXECUTORS, opened
from ..runtime.executor import ExecutionError, Feed

_SIZES, _MAX_SIZES = (2, 16, 1), 8  # for each open dimension; then those of the other operands
_LARGE_CONSTANT = 1 << 12
_MAX_ELEMENTS = 1 << 24


def failure_of(op: Op, dialect: Dialect) -> str:
    """What the runtime says if it cannot load the op, or cannot run it on valid operands. Else nothing."""
    if op.attrs.graphs or any(value.type is None for value in (*op.operands, *op.results)):
        return ""  # the ops of a nested graph are asked about one by one
    kept = (value for value in op.operands if value.tensor and value.tensor.size <= _LARGE_CONSTANT)
    fed = dict.fromkeys(op.operands).keys() - kept
    module = _alone(op, fed, dialect)
    with ExitStack() as stack:
        try:
            run = opened(module, EXECUTORS["onnxruntime"], stack)
        except ExecutionError as error:
            return str(error)
        if any(op.optional(slot) in fed for slot in op.kind.shaping_slots):
            return ""  # no valid value can be guessed
        failures = []
        for feed in _feeds(module):
            try:
                run(feed)
                return ""
            except ExecutionError as error:
                failures.append((feed, str(error)))
        if all(has_static_shape(value) and value.dtype.is_float for value in fed):
            return failures[0][1] if failures else ""
        return _confirmed(module, failures, stack)


def _alone(op: Op, fed: Collection[Value], dialect: Dialect) -> Module:
    inputs = {
        value: Value(f"input{slot}", value.type) for slot, value in enumerate(op.operands) if value in fed
    }
    alone = op.rewired([value and inputs.get(value, value) for value in op.inputs])
    ports = tuple(Port(f"output{slot}") for slot in range(len(op.results)))
    return Module(Graph(tuple(inputs.values()), (alone,), tuple(op.results), ports, "trial"), dialect)


def _confirmed(module: Module, failures: list[tuple[Feed, str]], stack: ExitStack) -> str:
    """Guessed sizes and indices may be invalid. Then the message varies, or another runtime fails too."""
    if len({message for _, message in failures}) == 1:
        for feed, message in failures:
            with suppress(ExecutionError):
                if opened(module, EXECUTORS["reference"], stack)(feed):
                    return message
    return ""


def _feeds(module: Module) -> Iterator[Feed]:
    inputs = module.graph.inputs
    if not all(
        isinstance(v.type, TensorType) and v.known_shape is not None and v.dtype is not STRING for v in inputs
    ):
        return
    given = [
        dim for value in module.graph.ops[0].operands for dim in value.shape if isinstance(dim, int) and dim
    ]
    for size in list(dict.fromkeys([*_SIZES, *given]))[
        : 1 if all(is_static(v.shape) for v in inputs) else _MAX_SIZES
    ]:
        shapes = [
            [d.coefficient * size ** len(d.symbols) if isinstance(d, Symbolic) else d for d in v.shape]
            for v in inputs
        ]
        if max(map(math.prod, shapes), default=0) <= _MAX_ELEMENTS:
            for fill in (1, 0):
                yield {
                    v.name: np.full(shape, fill).astype(v.dtype.numpy)
                    for v, shape in zip(inputs, shapes, strict=True)
                }
