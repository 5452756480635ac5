"""Perturbed copies of a model: the same ops, with something put before or after each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

from onnxlower.ir import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    FLOAT16,
    Declined,
    DType,
    Graph,
    GraphBuilder,
    Module,
    Op,
    TensorType,
    Value,
    element_dtype,
    has_static_shape,
    is_parameter,
    is_static,
    static,
)

_FLOATS = (FLOAT, FLOAT16, BFLOAT16, DOUBLE)
_LARGE_WEIGHT = 1 << 22  # elements
# A perturbed model has one more input, of numbers from 0 to 1. Its length is a prime, so that no axis lines up with it.
NOISE, NOISE_LENGTH = "onnxlower noise", 8191


def can_take_noise(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype in _FLOATS


def half_results(module: Module) -> int:
    return sum(element_dtype(value.type) is FLOAT16 for op in module.graph.walk() for value in op.results)


def with_each_op(module: Module, change: Callable[[Op], Iterator[Op]]) -> Module:
    def convert(graph: Graph) -> Graph:
        inner = (
            op.rewired(op.inputs, None, op.attrs.with_graphs(convert)) if op.attrs.graphs else op
            for op in graph.ops
        )
        return replace(graph, ops=tuple(each for op in inner for each in change(op)))

    return module.with_graph(convert(module.graph))


def without_calls(module: Module) -> Module:
    """The module with the bodies of its functions in place, so that their ops can be perturbed too."""
    b = GraphBuilder(module.dialect)

    def inlined(op: Op) -> Iterator[Op]:
        if op.kind.function is None:
            yield op
            return
        try:
            ops, results = op.kind.function.expanded(op, module.dialect)
            pairs = [(old, new) for old, new in zip(op.outputs, results, strict=False) if old and new]
            b.ops = []
            for _, new in pairs:
                b.op("Identity", new)
        except Declined:
            yield op
            return
        copies = [copy.rewired(copy.inputs, [old]) for copy, (old, _) in zip(b.ops, pairs, strict=True)]
        yield from (each for inner in ops for each in inlined(inner))
        yield from copies

    return with_each_op(module, inlined) if module.dialect.functions else module


def _large_weights(module: Module) -> set[Value]:
    """With what is made of them alone. Each copy that rounding them made would take much memory."""
    found = {value for value in module.graph.captures if value.tensor and value.tensor.size >= _LARGE_WEIGHT}
    for op in module.graph.ops:
        if not found.isdisjoint(op.operands) and all(value.tensor or value in found for value in op.operands):
            found.update(op.results)
    return found


class Instrumenter(GraphBuilder):
    """A subclass says what happens to the float operands and results of each op."""

    def __init__(self, module: Module, seed: int = 0) -> None:
        super().__init__(module.dialect)
        self.original, self.rng = module, Random(seed)
        self.changes = 0
        self.weights = _large_weights(module)
        self._noise = Value(NOISE, TensorType(FLOAT, (NOISE_LENGTH,)))
        self._tables: dict[tuple[DType, float, float], Value] = {}
        self._prelude: list[Op] = []

    def operand(self, op: Op, slot: int, value: Value) -> Value:
        return value

    def result(self, op: Op, own: Value, value: Value) -> Value:
        """`own` is the result as the original has it, and `value` as the perturbed model's op makes it."""
        return value

    def made(self) -> Module:
        module = with_each_op(with_each_op(self.original, self._extended), self._with_true_shape)
        inputs = (*module.graph.inputs, *([self._noise] if self._tables else []))
        graph = replace(module.graph, inputs=inputs, ops=(*self._prelude, *module.graph.ops))
        return replace(module, graph=graph, dialect=self.dialect)

    def _extended(self, op: Op) -> Iterator[Op]:
        self.ops, inputs, outputs = [], list(op.inputs), list(op.outputs)
        changed: dict[Value, Value] = {}  # x - x has to stay 0
        for slot, value in enumerate(op.inputs):
            if value is not None and can_take_noise(value):
                inputs[slot] = changed.get(value) or self.operand(op, slot, value)
                changed |= {value: new} if (new := inputs[slot]) is not None and new is not value else {}
        before, self.ops = self.ops, []
        for slot, value in enumerate(op.outputs):
            if value is not None and can_take_noise(value):
                inner = replace(value)
                if self.result(op, value, inner) is not inner:
                    outputs[slot], self.ops[-1] = inner, self.ops[-1].rewired(self.ops[-1].inputs, [value])
        self.changes += bool(before or self.ops)
        yield from [*before, op.rewired(inputs, outputs), *self.ops]

    def _with_true_shape(self, op: Op) -> Iterator[Op]:
        """For a pool that rounds up, onnxruntime may infer a window more than it computes. No noise would fit that."""
        if not op.attrs.get("ceil_mode") or not has_static_shape(op.output) or 0 in op.output.shape:
            yield op
            return
        self.ops, inner = [], replace(op.output)
        self.op("Reshape", inner, shape=inner.shape)
        yield op.rewired(op.inputs, [inner, *op.outputs[1:]])
        yield self.ops[-1].rewired(self.ops[-1].inputs, [op.output])

    def as_type(self, value: Value, dtype: int) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def widened(self, value: Value) -> Value:
        return self.as_type(value, DOUBLE if value.dtype is DOUBLE else FLOAT)

    def stored(self, half: Value) -> Value:
        """onnxruntime drops the Casts between float16 ops, but not across a sequence."""
        return self.op("SequenceAt", self.op("SequenceConstruct", half), 0)

    def rounded_to_half(self, value: Value) -> Value:
        """In its own type. Opsets before 11 have no sequences."""
        half = self.as_type(value, FLOAT16)
        return self.as_type(self.stored(half) if self.opset >= 11 else half, value.dtype)

    def uniform(self, like: Value, low: float, high: float) -> Value:
        """Noise of the same type and shape. The runtime's own generator is slow, and has no kernel in late opsets."""
        if (key := (like.dtype, low, high)) not in self._tables:
            outer, self.ops = self.ops, self._prelude
            self._tables[key] = self.add(self.mul(self.as_type(self._noise, like.dtype), high - low), low)
            self.ops = outer
        table, start = self._tables[key], self.rng.randrange(NOISE_LENGTH)
        if like.known_shape is not None and is_static(like.shape):
            if not (end := start + math.prod(static(like.shape))) > start:
                return like
            tiled = (
                table if end <= NOISE_LENGTH else self.op("Tile", table, repeats=[end // NOISE_LENGTH + 1])
            )
            return self.op("Reshape", self.op("Slice", tiled, starts=[start], ends=[end]), shape=like.shape)
        if self.opset < 14:  # Reshape cannot take a size that may be 0
            seed = float(self.rng.randrange(1, 1 << 24))
            unit = self.op("RandomUniformLike", like, seed=seed, dtype=like.dtype)
            return self.add(self.mul(unit, high - low), low)
        ends = self.add(self.op("Size", like), [start])
        tiled = self.op("Tile", table, self.add(self.div(ends, NOISE_LENGTH), 1))
        return self.op(
            "Reshape", self.op("Slice", tiled, starts=[start], ends=ends), self.op("Shape", like), allowzero=1
        )


class _Stored(Instrumenter):
    def result(self, op: Op, own: Value, value: Value) -> Value:
        return self.stored(value) if value.dtype is FLOAT16 and own not in self.weights else value


def rounding_each_op(module: Module) -> Module:
    """The module with each float16 result rounded, as on a device. onnxruntime keeps float32 between ops."""
    return _Stored(module).made()


def is_setting(op: Op, slot: int) -> bool:
    """Whether the operand is a parameter or a size, and so is no data."""
    return is_parameter(op, op.kind.operand(slot).role) or slot in op.kind.shaping_slots
