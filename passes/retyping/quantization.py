"""Quantize and Dequantize pairs: kept around the ops that lowering adds, or removed on request."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxlower.ir import INT16, UINT16, Array, Module, Op, Value, axis_of, families

from ..layout.elementwise import quantized_axis
from ..layout.views import axis_after
from ..rewriting import Builder, RuleSet, Run, rewrite, rule

_MOVES = families.RESHAPES | {"Transpose", "Split", "Slice"}


@rule("QuantizeLinear -> DequantizeLinear", rounds=True)
def strip_16_bit_pair(quantize: Op, dequantize: Op, b: Builder) -> Value | None:
    """Leave out a 16-bit pair. Values beyond its range are no longer clipped."""
    same = quantize.inputs[1:] == dequantize.inputs[1:] and quantized_axis(quantize) == quantized_axis(
        dequantize
    )
    wide = quantize.output.dtype in (INT16, UINT16) and quantize.input.dtype is dequantize.output.dtype
    return quantize.input if same and wide else None


@rule("DequantizeLinear")
def dequantize_weights(op: Op, b: Builder) -> Value | None:
    """Store a constant as floats instead of integers and scales."""
    if any(each.tensor is None for each in op.operands):
        return None
    steps, scale, *zero = (each.tensor.array().astype(np.float64) for each in op.operands if each.tensor)

    def spread(per_axis: Array) -> Any:
        if block := op.attr("block_size"):
            axis = axis_of(op)
            return np.take(per_axis, np.arange(steps.shape[axis]) // block, axis)
        return per_axis.reshape(
            [-1 if per_axis.size > 1 and a == axis_of(op) else 1 for a in range(steps.ndim)]
        )

    centred = (steps - spread(zero[0]) if zero else steps).astype(np.float32)
    return b.constant(centred * spread(scale).astype(np.float32), op.output.dtype)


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
        for step in chain if axis is not None else ():
            axis = axis_after(step, axis or 0)
        settings = {} if axis is None else {"axis": axis}
        scaling = earlier.inputs[1:]
        return [
            b.op("DequantizeLinear", b.op("QuantizeLinear", each, *scaling, **settings), *scaling, **settings)
            if again
            else each
            for each, again in zip(b.like(op, *op.inputs), wanted, strict=True)
        ]

    return rewrite(module, run, RuleSet(repeat_quantization), tidy=False, sweeps=1)
