"""Takes out of a pair of models what would make them differ though both are right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxlower.ir import (
    INT8,
    UINT8,
    Attributes,
    Module,
    Op,
    Tensor,
    Trait,
    Value,
    draws_random,
    element_dtype,
)

from .bounds.instrument import with_each_op, without_calls
from .trace import drawn_values

# It lets onnxruntime round the operands of a product to 8 bits, which no lowering is asked to do.
ACCURACY_LEVEL = "accuracy_level"
# The slots of the weights of each product of bytes, with those of their zero points.
_WEIGHTS = {
    "MatMulInteger": {1: 3},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
    "com.microsoft.DynamicQuantizeLSTM": {1: 9, 2: 11},
    "com.microsoft.DynamicQuantizeMatMul": {1: 3},
    "com.microsoft.MatMulIntegerToFloat": {1: 5},
    "com.microsoft.QAttention": {1: 7},
    "com.microsoft.QGemm": {3: 5},
}
_FIRST_SEED = 7001  # unlike any that a person chooses


def _unseeded_draws(module: Module) -> list[Op]:
    ops = without_calls(module).graph.walk() if module.dialect.functions else module.graph.walk()
    return [op for op in ops if _lacks_a_seed(op)]


def _lacks_a_seed(op: Op) -> bool:
    return op.has(Trait.RANDOM) and draws_random(op) and "seed" not in op.attrs


def shared_seeds(original: Module, result: Module) -> tuple[dict[str, int], dict[str, int]]:
    """For each model, a seed by label. Random ops get the same if one came from the other, and else in order."""
    labels = dict.fromkeys(op.label for op in _unseeded_draws(original))
    mine = {label: seed for seed, label in enumerate(labels, _FIRST_SEED)}
    sources = {op.label: op.origin.node if op.origin else op.label for op in _unseeded_draws(result)}
    theirs = {label: mine[source] for label, source in sources.items() if source in mine}
    free = [seed for seed in mine.values() if seed not in theirs.values()]
    free += range(_FIRST_SEED + len(mine), _FIRST_SEED + len(mine) + len(sources))
    return mine, theirs | dict(zip([label for label in sources if label not in theirs], free, strict=False))


def comparable(module: Module, seeds: Mapping[str, int]) -> Module:
    """The module with these seeds, and with every product at full accuracy."""

    def changed(op: Op) -> Iterator[Op]:
        items: dict[str, Any] = {name: item for name, item in op.attrs.items() if name != ACCURACY_LEVEL}
        if op.label in seeds and _lacks_a_seed(op):
            items["seed"] = seeds[op.label] if op.code == "Dropout" else float(seeds[op.label])
        yield op if items.keys() == op.attrs.keys() else op.rewired(op.inputs, None, Attributes(items))

    if not seeds and not any(ACCURACY_LEVEL in op.attrs for op in module.graph.walk()):
        return module
    return with_each_op(without_calls(module) if seeds else module, changed)


def without_saturation(module: Module) -> Module:
    """With unsigned weights. On x86 without VNNI, onnxruntime adds products of uint8 and int8 in 16 bits, which saturate."""

    def changed(op: Op) -> Iterator[Op]:
        if not _may_saturate(op):
            yield op
            return
        inputs = dict(enumerate(op.inputs))
        for weights, zero in _WEIGHTS[op.code].items():
            inputs |= {slot: _unsigned(inputs.get(slot)) for slot in (weights, zero)}
        yield op.rewired([inputs.get(slot) for slot in range(max(inputs) + 1)])

    return with_each_op(module, changed) if any(map(_may_saturate, module.graph.walk())) else module


def _may_saturate(op: Op) -> bool:
    if op.code not in _WEIGHTS or element_dtype(op.input.type) is INT8:
        return False
    signed = [op.optional(slot) for pair in _WEIGHTS[op.code].items() for slot in pair]
    return all(each.tensor and each.dtype is INT8 for each in signed if each)


def _unsigned(value: Value | None) -> Value:
    tensor = value.tensor if value and value.tensor else Tensor.of(0, INT8)
    return Value.constant(tensor.cast(UINT8, lambda array, _: array.view(np.uint8) ^ 128))


def lent_draws(module: Module) -> set[Value]:
    """The values that depend on a draw which the model's file leaves to chance."""
    return drawn_values(
        module.graph, lambda op: _FIRST_SEED <= op.attr("seed", _FIRST_SEED) < 2 * _FIRST_SEED
    )
