"""Moves that nest: control flow with captures, local functions and sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from ...frontend import local_function
from ...ir import BOOL, FLOAT, INT64, Attributes, Declined, Graph, Port, TensorType, Value
from .draft import Draft, move


def _nested(g: Draft, inputs: Sequence[Value], fill: Callable[[], Sequence[Value]]) -> Graph:
    if g.depth > 1:
        raise Declined("deep enough")
    outer, pool = g.b.ops, list(g.pool)
    g.b.ops, g.depth = [], g.depth + 1
    try:
        outputs = tuple(fill())
        return Graph(tuple(inputs), tuple(g.b.ops), outputs, tuple(Port("result") for _ in outputs))
    finally:
        g.b.ops, g.pool, g.depth = outer, pool, g.depth - 1


def _like(g: Draft, x: Value) -> Value:
    """A new value of the same type, which may depend on anything in sight."""
    g.pool.append(x)
    made = [value for value in g.grow(g.between(0, 1)) if value.type == x.type]
    other = made[-1] if made else g.constant(x.dtype, x.shape[g.between(0, x.rank) :])
    return g.b.op(g.one_of("Add", "Sub", "Mul"), x, other) if g.chance(0.8) else x


@move(3)
def branch(g: Draft) -> Value:
    x = g.pick([FLOAT, FLOAT, INT64])
    condition = g.constant(BOOL, ()) if g.chance(0.3) else g.input(BOOL, ())
    first, second = (_nested(g, [], lambda: [_like(g, x)]) for _ in range(2))
    return g.b.op("If", condition, then_branch=first, else_branch=second)


@move(2)
def loop(g: Draft) -> list[Value]:
    x = g.pick([FLOAT])
    counter, going, state = (
        Value("i", TensorType(INT64, ())),
        Value("going", TensorType(BOOL, ())),
        Value("state", x.type),
    )

    def fill() -> list[Value]:
        after = g.b.add(_like(g, state), g.cast(counter, FLOAT))
        return [going, after, g.b.op("Neg", after)]

    trips = g.b.constant(g.between(1, 3), INT64) if g.chance(0.7) else g.input(INT64, (), (1, 3))
    return g.b.multi("Loop", 2, trips, np.True_, x, body=_nested(g, [counter, going, state], fill))


@move()
def scan(g: Draft) -> list[Value]:
    x = g.pick([FLOAT], range(1, 5))
    if 0 in x.shape:
        raise Declined("there is nothing to scan")
    row, state = (Value(name, TensorType(FLOAT, x.shape[1:])) for name in ("row", "state"))
    body = _nested(g, [state, row], lambda: [total := g.b.add(state, _like(g, row)), g.b.op("Abs", total)])
    start = g.b.op("ReduceMax", x, axes=[0], keepdims=0)
    return g.b.multi(
        "Scan", 2, start, x, body=body, num_scan_inputs=1, scan_input_directions=[g.between(0, 1)]
    )


@move()
def call(g: Draft) -> Value:
    text = f"""<domain: "local", opset_import: ["" : {g.b.opset}]>
        Leak <slope> (x, y) => (z) {{ s = Sub(x, y) z = LeakyRelu<alpha: float = @slope>(s) }}"""
    x = g.pick([FLOAT])
    if g.depth:
        raise Declined("onnxruntime does not inline into every nested graph")
    g.b.dialect = g.b.dialect.with_function(local_function(onnx.parser.parse_function(text)))
    return g.b.emit(
        g.b.dialect.kind("Leak", "local"), [x, g.partner(x)], Attributes({"slope": g.one_of(0.25, 2.0)})
    )[0]


@move()
def sequence(g: Draft) -> Value:
    x, b = g.pick([FLOAT, INT64], range(1, 5)), g.b
    if 0 in x.shape:
        raise Declined("the sequence would be empty")
    held = (
        b.op("SplitToSequence", x, axis=g.axis(x.rank))
        if g.chance(0.5)
        else b.op("SequenceConstruct", x, b.op("Neg", x))
    )
    part = (
        b.op("SequenceAt", held, np.int64(g.one_of(0, -1)))
        if g.chance(0.5)
        else b.op("ConcatFromSequence", held, axis=0)
    )
    return b.op("Reshape", part, shape=[-1])
