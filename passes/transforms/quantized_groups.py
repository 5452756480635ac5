"""Keeps Quantize and Dequantize pairs around the ops that lowering adds."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import Module, Op, Trait, Value, having, quantized_axis

from ..engine import Builder, Legality, RuleSet, Run, rewrite, rule
from ..rules.layout.views import axis_after
from ..rules.quantization import lacks_fast_quantizer

_MOVES = having(Trait.RESHAPES) | {"Transpose", "Split", "Slice"}


def regroup_quantized(module: Module, run: Run) -> Module:
    """Where lowering put a Reshape or Transpose behind a DequantizeLinear, repeat the pair after it.

    Quantizing again with the same scale is exact, and each op keeps a DequantizeLinear of its own.
    """
    graph = module.graph
    if not any(op.code == "QuantizeLinear" for op in graph.ops):
        return module
    pending = {
        value
        for op in graph.ops
        if op.code in _MOVES and op.origin
        for value in op.results
        if any(use.op and use.op.code not in _MOVES | {"QuantizeLinear"} for use in graph.uses(value))
    }

    @rule(*_MOVES)
    def repeat_quantization(op: Op, b: Builder) -> list[Value] | None:
        """Keep the DequantizeLinear, op, QuantizeLinear groups whole."""
        if pending.isdisjoint(op.results):
            return None
        wanted = [value in pending for value in op.results]
        pending.difference_update(op.results)
        chain = [op]
        while (earlier := b.producer(chain[0].input)) and earlier.code in _MOVES:
            chain.insert(0, earlier)
        if (
            earlier is None
            or earlier.code != "DequantizeLinear"
            or earlier.input.tensor
            or len(earlier.operands) < 3
        ):
            return None
        axis = quantized_axis(earlier)
        if axis is not None:
            for step in chain:
                axis = axis_after(step, axis or 0)
        settings = {} if axis is None else {"axis": axis}
        scaling = earlier.inputs[1:]
        made = [
            b.op("DequantizeLinear", b.op("QuantizeLinear", each, *scaling, **settings), *scaling, **settings)
            if again
            else each
            for each, again in zip(b.like(op, *op.inputs), wanted, strict=True)
        ]
        slow = (each for each in b.ops if each.code == "QuantizeLinear" and lacks_fast_quantizer(b, each))
        return None if any(slow) else made

    guard = Legality(
        run.handler, frozenset({Cause.FORM})
    ).allows  # a target may refuse a quantizer after some ops
    return rewrite(module, run, RuleSet(repeat_quantization), fold_and_cse=False, guard=guard, once=True)
