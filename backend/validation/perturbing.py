"""Variants of a model or its inputs that differ only as rounding could make them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.ir import DOUBLE, FLOAT, FLOAT16, Graph, GraphBuilder, Module, Op, TensorType, Trait, Value

from ..runtime.interface import Feed


def _is_exact(op: Op) -> bool:
    """Whether every implementation gives the same bits. An extreme may differ in the sign of a zero."""
    return op.has(Trait.CORRECTLY_ROUNDED) or (op.has(Trait.EXACT) and not op.has(Trait.OPEN_ON_NAN))


def nudged(feed: Feed, seed: int, half: bool) -> Feed:
    """The feed with each float moved by one step, up or down."""
    rng = np.random.default_rng(seed)
    moved = dict(feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype in (np.float16, np.float32, np.float64):
            # Double may have been narrowed to float32, and float32 to float16.
            step = 2.0**-10 if half or array.dtype == np.float16 else 2.0**-23
            with np.errstate(all="ignore"):
                factor = 1 + step * rng.choice([-1.0, 1.0], array.shape)
                moved[name] = np.array(array * factor, array.dtype)
    return moved


def _after_each(module: Module, change: Callable[[Op, Value, GraphBuilder], Value | None]) -> Module:
    """The module with `change` applied to each float result, at any depth."""
    b = GraphBuilder(module.dialect)

    def extended(op: Op) -> Iterator[Op]:
        attrs, b.ops = op.attrs.with_graphs(convert), []
        outputs = list(op.outputs)
        for slot, value in enumerate(op.outputs):
            if value and isinstance(value.type, TensorType) and value.dtype in (FLOAT, FLOAT16, DOUBLE):
                if change(op, inner := replace(value), b):
                    outputs[slot], b.ops[-1] = inner, b.ops[-1].rewired(b.ops[-1].inputs, [value])
        yield from [op.rewired(op.inputs, outputs, attrs), *b.ops]

    def convert(graph: Graph) -> Graph:
        return replace(graph, ops=tuple(each for op in graph.ops for each in extended(op)))

    return module.with_graph(convert(module.graph))


def _stored(value: Value, b: GraphBuilder) -> Value:
    """onnxruntime drops the Casts between float16 ops, but not across a sequence."""
    return b.op("SequenceAt", b.op("SequenceConstruct", value), np.int64(0))


def rounding_each_op(module: Module) -> Module:
    """The module with each float16 result rounded, as on a device. onnxruntime keeps float32 between ops."""
    return _after_each(module, lambda _, value, b: _stored(value, b) if value.dtype is FLOAT16 else None)


def jittered(module: Module, seen: Mapping[Value, Any], seed: int) -> Module:
    """The module with the error that another correct implementation could have, added to each op."""
    rng = np.random.default_rng(seed)

    def peak(value: Value) -> float:
        array = np.abs(seen[value]) if value in seen and value.dtype.is_float else np.ones(1)
        return float(array[array < 1e30].max(initial=0))

    def jitter(op: Op, value: Value, b: GraphBuilder) -> Value | None:
        half = value.dtype is FLOAT16
        if _is_exact(op) and not half:
            return None
        dims = [size if isinstance(size, int) else 1 for size in value.known_shape or ()]
        signs = rng.choice([-1.0, 1.0], dims if np.prod(dims) <= 1 << 12 else dims[-1:])
        if op.has(Trait.EXACT) and not half:
            return b.add(value, signs * np.finfo(value.dtype.numpy).smallest_subnormal)
        step = FLOAT16.epsilon if half else 4 * FLOAT.epsilon
        scale = (
            0
            if _is_exact(op)
            else max(peak(op.results[0]), *(min(peak(each), 1) for each in op.operands[:1]), 0)
        )
        noise = step * signs * rng.uniform(0.1, 1)
        return b.add(b.mul(value, 1 + noise), scale * noise)

    return _after_each(module, jitter)
