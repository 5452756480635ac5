"""The standard's interface of a backend, so that its test suite runs through the lowering."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from .api import lower
from .backend import BackendHandler, Executor, Target, execute, get_executor, get_target
from .frontend import load
from .ir import Module, TensorType, shape_operands


class _Prepared(base.BackendRep):
    """It lowers once it sees a feed, since that gives the shapes, and the inputs that are parameters."""

    def __init__(
        self, model: onnx.ModelProto, handler: BackendHandler, executor: Executor, options: Mapping[str, Any]
    ) -> None:
        self.model, self.handler, self.executor, self.options = model, handler, executor, options
        self.graph = load(model).graph
        self.parameters = {value.name for op in self.graph.walk() for value in shape_operands(op)}
        self.lowered: dict[str, Module] = {}

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        feed = (
            dict(inputs)
            if isinstance(inputs, Mapping)
            else self._named([inputs] if isinstance(inputs, np.ndarray) else inputs)
        )
        static = self.handler.static_shapes
        tensors = [
            v.name for v in self.graph.inputs if static and v.name in feed and isinstance(v.type, TensorType)
        ]
        fix = {name: np.asarray(feed[name]) for name in tensors if name in self.parameters}
        shapes = {name: np.shape(feed[name]) for name in tensors if name not in fix}
        if (key := repr((shapes, {name: each.tolist() for name, each in fix.items()}))) not in self.lowered:
            result = lower(load(self.model, shapes, fix=fix), self.handler, **self.options)
            if left := result.report.illegal:
                from unittest import SkipTest

                raise SkipTest(f"{self.handler.name} refuses {left[0].op}: {left[0].reasons[0]}")
            self.lowered[key] = result.module
        outputs = execute(
            self.lowered[key], {name: feed[name] for name in feed if name not in fix}, self.executor
        )
        return base.namedtupledict("Outputs", outputs.names)(*outputs)

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        needed = [value for value in self.graph.inputs if value not in self.graph.defaults]
        values = needed if len(inputs) == len(needed) else self.graph.inputs
        return {value.name: each for value, each in zip(values, inputs, strict=True)}


def onnx_backend(
    target: Target, executor: str | Executor = "onnxruntime", **options: Any
) -> type[base.Backend]:
    """A class for `onnx.backend.test.BackendTest`. It lowers with the `options` of `lower`, and runs on `executor`.

    A model that stays illegal raises `unittest.SkipTest`, so a failure is always a wrong result or a refusal of the executor.
    """
    handler, runner = get_target(target), get_executor(executor)

    class Lowering(base.Backend):
        @classmethod
        def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> base.BackendRep:
            return _Prepared(model, handler, runner, options)

        @classmethod
        def supports_device(cls, device: str) -> bool:
            return device == "CPU"

    return Lowering
