"""A stand-in for a backend that computes in float16, whatever the model's types say."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from onnxlower.backend import EXECUTORS, Capabilities, OnnxRuntime, Runner, opened
from onnxlower.ir import Module, Op, Trait, Value

from .bounds.instrument import Instrumenter, is_setting, without_calls


class _Halved(Instrumenter):
    """Rounds every float that an op reads or makes, constants too. Settings and the scales of quantizers stay."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.rounded = set(self.weights)

    def operand(self, op: Op, slot: int, value: Value) -> Value:
        scale = slot and (op.has(Trait.QUANTIZES) or op.has(Trait.UNPACKS))
        return (
            value if is_setting(op, slot) or scale or value in self.rounded else self.rounded_to_half(value)
        )

    def result(self, op: Op, own: Value, value: Value) -> Value:
        if own in self.weights:
            return value
        self.rounded.add(own)
        return self.rounded_to_half(value)


def halved(module: Module) -> Module:
    return _Halved(without_calls(module)).made()


@dataclass(frozen=True)
class HalfBackend(OnnxRuntime):
    name: str = "float16"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(half_precision=True, on_the_cpu=True)

    def opened(self, module: Module, stack: ExitStack) -> Runner:
        return opened(halved(module), OnnxRuntime(), stack)


EXECUTORS[HalfBackend.name] = HalfBackend()
