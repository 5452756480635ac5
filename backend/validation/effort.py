"""How much running a model takes, which decides how often it is run."""

from __future__ import annotations

from onnxlower.ir import Module

from ..costs import Costs

# In bytes moved: some milliseconds.
_HEAVY = 2e7


def has_open_loop(module: Module) -> bool:
    """Whether values decide how often a body runs."""
    loops = (op for op in module.graph.walk() if op.code == "Loop")
    return any(
        not (count := op.optional(0)) or count.tensor is None or count.scalar > 1 << 16 for op in loops
    )


def is_heavy(module: Module) -> bool:
    return sum(map(Costs().cost, module.graph.walk())) > _HEAVY
