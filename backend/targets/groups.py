"""Limits on an op that reads from DequantizeLinear. A backend runs the two as one op on integers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnxlower.ir import DType, Op, Trait, product

from ..legality import Surroundings
from ..refusals import Cause, Refusal


@dataclass(frozen=True, slots=True)
class Groups:
    # By op code: the integers that its first operands may have together, if all of them are quantized.
    steps: Mapping[str, frozenset[tuple[DType, ...]]] = field(default_factory=dict)
    per_axis_alone: bool = True  # whether an op on floats may read weights with a scale for each slice

    def refusals(self, op: Op, around: Surroundings) -> Iterator[Refusal]:
        sources = [_dequantizer(around.producer(value) if value else None) for value in op.inputs]
        if not any(sources):
            return
        if allowed := self.steps.get(op.code):
            count = len(next(iter(allowed)))
            given = tuple(each.input.dtype for each in sources[:count] if each)
            if len(given) == count and given not in allowed:
                message = f"it is not taken between quantizers of {' and '.join(map(str, given))}"
                yield Refusal(Cause.FORM, message, role=op.kind.operand(count - 1).role, attribute="group")
        if not self.per_axis_alone and all(each.input.tensor for each in sources if each):
            for slot, each in enumerate(sources):
                if each and product(each.operands[1].shape) != 1:
                    message = "only a quantized op takes weights with a scale for each slice"
                    yield Refusal(Cause.FORM, message, role=op.kind.operand(slot).role, attribute="group")


def _dequantizer(op: Op | None) -> Op | None:
    return op if op and op.has(Trait.QUANTIZES) and op.output.dtype.is_float else None
