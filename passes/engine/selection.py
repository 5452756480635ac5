"""Instruction selection: a legal op gives way to legal ops that cost the target less."""

from __future__ import annotations

from onnxlower.backend import Cause, Costs, Refusal
from onnxlower.ir import Module, Op, Trait, is_bridge

from .attempts import Rewrite
from .builder import Builder
from .context import Run
from .derivations import Solution
from .driver import rewrite
from .graph_editor import Site
from .legaliser import Search
from .legality import Legality
from .rule_sets import RuleSet

_GAIN = 0.75  # of the cost; a smaller saving is within the error of the measurements
_MAX_OPS = 12  # an unrolled form may run a little faster, but takes long to load


def select(module: Module, run: Run, legality: Legality, rules: RuleSet, cleanup: RuleSet) -> Module:
    """`rules` are those that would take the op apart if the target lacked it."""
    handler = legality.handler or Costs()

    def is_dear(op: Op) -> bool:
        # The choice of layouts has weighed the bridges, and a recurrence has only its unrolled form.
        return not is_bridge(op) and not op.has(Trait.RECURRENT) and handler.is_dear(op)

    if not legality.handler or not any(map(is_dear, module.graph.walk())):
        return module
    offered = rules.where(lambda each: bool(each.codes) and not each.last_resort)
    search = _Selection(run, legality, RuleSet(), offered, (), is_dear, borrow=False)
    return rewrite(module, run, cleanup, lowering=True, guard=legality.allows, fallback=search)


class _Selection(Search):
    def takes_up(self, node: Site) -> bool:
        return self.wanted(node.op) and not self.legality.refuses(node, self.run)

    def legalise(self, op: Op, b: Builder) -> Rewrite | None:
        self.b = b
        found = self.answered(op, [Refusal(Cause.OP)])
        if not isinstance(found, Solution) or found.rewrite.assumptions_used:
            return None  # what works as it is must not come to rest on a grant
        gains = self.cost(found.rewrite) < _GAIN * self.costs.cost(op)
        return found.rewrite if gains and len(found.rewrite.ops) <= _MAX_OPS else None
