"""Copies of graphs and of function bodies, and the rules that put a body in a call's place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxlower.backend import Cause
from onnxlower.frontend import expand
from onnxlower.ir import Declined, Graph, IllTyped, InputError, Op, Trait, Value, require

from ..engine import CALL, Builder, is_stale, rule
from .precision import is_half, widened
from .versions import in_this_opset, softmax_on_the_last_axis

Results = Sequence[Value | None]


class _Copier:
    def __init__(self, b: Builder, values: dict[Value, Value]) -> None:
        self.b, self.values, self.depth = b, values, 0

    def of(self, value: Value) -> Value:
        return self.values.get(value, value)

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            copy = op.rewired([v and self.of(v) for v in op.inputs], None, op.attrs.with_graphs(self._graph))
            for old, new in zip(op.outputs, [*self._results(copy), *[None] * len(op.outputs)], strict=False):
                require(
                    old is None or new is not None,
                    f"a result of {op.code} has no form in opset {self.b.opset}",
                )
                if old is not None and new is not None:
                    self.values[old] = new

    def _results(self, op: Op) -> Results:
        b = self.b
        if is_stale(op, b.dialect):
            try:
                return in_this_opset(op, b)
            except Declined:
                if op.has(Trait.SOFTMAX):  # the one change of meaning that every exporter's files cross
                    return [softmax_on_the_last_axis.function(op, b)]  # type: ignore[list-item]
                # In the legaliser the op gets a turn of its own, unless it is hidden in a nested graph.
                if not b.is_legalising or self.depth:
                    raise
        kind = op.kind if op.kind.standard else b.dialect.kind(op.kind.type, op.kind.domain, op.kind.overload)
        try:
            return b.emit(kind, op.inputs, op.attrs, len(op.outputs))
        except IllTyped:
            if not self.depth:
                raise
            # The model may never take this branch, so it stays as it was.
            b.include(copy := op.rewired(op.inputs, [value and replace(value) for value in op.outputs]))
            return copy.outputs

    def _graph(self, graph: Graph) -> Graph:
        inputs = tuple(replace(value) for value in graph.inputs)
        self.values.update(zip(graph.inputs, inputs, strict=True))
        self.depth += 1
        try:
            with self.b.apart() as ops:
                self.ops(graph.ops)
        finally:
            self.depth -= 1
        return replace(graph, inputs=inputs, ops=tuple(ops), outputs=tuple(map(self.of, graph.outputs)))


def replayed(graph: Graph, arguments: Sequence[Value], b: Builder) -> list[Value]:
    """Add a copy of a graph's ops on these arguments, and return its outputs."""
    copier = _Copier(b, dict(zip(graph.inputs, arguments, strict=True)))
    copier.ops(graph.ops)
    return list(map(copier.of, graph.outputs))


def inlined(op: Op, b: Builder) -> Results:
    """Add the body of a local or standard function."""
    try:
        ops, results = expand(op, b.dialect)
    except InputError as error:
        raise Declined(f"its function body is invalid: {error}") from None
    b.faithful = op.kind.function is not None  # the model's own function is part of the model
    copier = _Copier(b, {})
    copier.ops(ops)
    return [value and copier.of(value) for value in results]


@rule(CALL, mends=Cause, last_resort=True)
def expand_call(op: Op, b: Builder) -> Results:
    """Replace a call by the body that the model gives its function."""
    return inlined(op, b)


# Many of the standard's bodies only say what an op means: Softplus's overflows and LayerNormalization's cancels.
@rule(Trait.SOUND_BODY, mends=Cause, last_resort=True, rounds=True, within=8)
def expand_function(op: Op, b: Builder) -> Results:
    """Replace an op by the standard's body for it, where that is known to be as accurate as the op."""
    if all(0 in (value.known_shape or ()) for value in op.results):
        raise Declined("its results are empty, for which a body may have a branch that is not valid")
    halves = [value for value in op.operands if op.has(Trait.CONTRACTS) and is_half(b, value)]
    wide = {value: widened(b, value) for value in halves}  # the body would store sums that the op never does
    if all(new is old for old, new in wide.items()):
        return inlined(op, b)
    with b.apart() as made:
        b.like(op, *(value and wide.get(value, value) for value in op.inputs))
    call = made[-1]
    present = [old and new for old, new in zip(op.outputs, call.outputs, strict=True)]
    results = inlined(call.rewired(call.inputs, present), b)
    return [old and new and b.cast(new, old.dtype) for old, new in zip(op.outputs, results, strict=False)]
