"""Takes out of a pair of models what would make them differ though both are right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnxlower.ir import Attributes, Module, Op, Trait, Value, draws_random

from .bounds.instrument import with_each_op, without_calls
from .trace import drawn_values

# It lets onnxruntime round the operands of a product to 8 bits, which no lowering is asked to do.
ACCURACY_LEVEL = "accuracy_level"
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


def lent_draws(module: Module) -> set[Value]:
    """The values that depend on a draw which the model's file leaves to chance."""
    return drawn_values(
        module.graph, lambda op: _FIRST_SEED <= op.attr("seed", _FIRST_SEED) < 2 * _FIRST_SEED
    )
