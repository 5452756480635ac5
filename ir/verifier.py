"""Checks that a module keeps the rules of the IR."""

from __future__ import annotations

from .errors import InputError
from .graph import Graph, Op, Value
from .infer import infer
from .module import Module
from .schemas import Dialect
from .types import TensorType, contradict


def verify(module: Module) -> None:
    """Raise InputError, naming the op, if the module is not well-formed, typed SSA."""
    _verify_graph(module.graph, module.dialect, set(), set())


def _verify_graph(graph: Graph, dialect: Dialect, outer: set[Value], defined: set[Value]) -> None:
    visible = set(outer)

    def define(value: Value) -> None:
        if value in defined or value.tensor is not None:
            raise InputError(f"value {value.name!r} is defined twice")
        defined.add(value)
        visible.add(value)

    def require(value: Value, reader: str) -> None:
        if value.tensor is None and value not in visible:
            raise InputError(f"{reader} reads {value.name!r} where it is not defined")
        if value.tensor and value.type != TensorType(value.tensor.dtype, value.tensor.shape):
            raise InputError(f"constant {value.name!r} does not have the type of its data")

    for value in graph.inputs:
        define(value)
    for op in graph.ops:
        for value in op.operands:
            require(value, f"{op.code} {op.label!r}")
        for nested in op.attrs.graphs:
            _verify_graph(nested, dialect, visible, defined)
        try:
            _verify_types(op, dialect)
        except InputError as error:
            raise InputError(f"{op.code} {op.label!r} is invalid: {error}") from None
        for value in op.results:
            define(value)
    if len(graph.ports) != len(graph.outputs):
        raise InputError(f"graph {graph.name!r} does not have one name for each output")
    for value in graph.outputs:
        require(value, f"graph {graph.name!r}")


def _verify_types(op: Op, dialect: Dialect) -> None:
    kind = op.kind
    if kind.standard and dialect.kind(kind.type, kind.domain) is not kind:
        raise InputError(f"its schema version {kind.version} is not that of the module's opset")
    inferred = infer(kind, op.inputs, op.attrs, len(op.outputs), dialect).results
    for value, (type_, _) in zip(op.outputs, inferred, strict=True):
        if value is not None and contradict(value.type, type_):
            raise InputError(f"its result {value.name!r} is typed {value.type}, but is {type_}")
