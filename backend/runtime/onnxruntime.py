"""onnxruntime as an executor."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.ir import DType, Module, Raw, Tensor

from .deadline import RUN_OPTIONS
from .executor import Capabilities, ExecutionError, Feed, Runner
from .importing import onnxruntime
from .mapping import mapped

CPU = "CPUExecutionProvider"
_SMALL_BYTES = 1 << 16  # a thread pool costs more than such a model


@contextmanager
def reported(unsupported: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # runtimes raise many classes with no common base
        lacking = (
            "NOT_IMPLEMENTED",
            "official released onnx opset",
            "Unsupported model IR version",
            "is not a registered",
            "not support",
        )
        message = (
            "it ran out of memory" if isinstance(error, MemoryError) else str(error) or type(error).__name__
        )
        raise ExecutionError(message, unsupported or any(s in message for s in lacking)) from error


@dataclass(frozen=True)
class OnnxRuntime:
    name: str = "onnxruntime"
    optimise: bool = False
    provider: str = CPU
    pooled: bool = True  # whether freed tensors are kept for the next run
    threads: int = 0  # one for each core, unless the model is small

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(on_the_cpu=self.provider == CPU, is_onnxruntime=True)

    def open(self, model: Path | bytes) -> Runner:
        session = self._session(model, small=isinstance(model, bytes) and len(model) < _SMALL_BYTES)
        return lambda feed: _run_session(session, feed)

    def open_mapped(self, model: Path | Module) -> Runner | None:
        """Load a model without copying its weights, if that can be done."""
        plain = not self.optimise and self.provider == CPU
        if not plain or (found := mapped(model)) is None:
            return None
        session = self._session(found.model, small=False)
        weights = {name: tensor.array() for name, tensor in found.weights.items()}
        return lambda feed: _run_session(session, {**feed, **weights})

    def _session(self, model: Path | bytes, small: bool) -> Any:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, self.threads or int(small)
        options.enable_cpu_mem_arena = self.pooled and not small  # many of these may be open at once
        options.add_session_config_entry("session.use_env_allocators", str(int(self.pooled and small)))
        options.enable_mem_pattern = False  # the second run would take all its memory anew
        # Sessions take turns, and the idle one's threads would spin on the cores that the other needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with reported():
            source = str(model) if isinstance(model, Path) else model
            return runtime.InferenceSession(source, options, [self.provider], enable_fallback=False)


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


def _run_session(session: Any, feed: Feed) -> list[Any]:
    spelt = [each.type for each in session.get_outputs() if each.type.startswith("tensor(")]
    dtypes = [DType.parse(each).numpy for each in spelt]
    dtypes += [item.dtype for item in feed.values() if isinstance(item, np.ndarray)]
    with reported():
        if all(map(_is_native, dtypes)):
            return list(session.run(None, dict(feed), RUN_OPTIONS.get()))
    # numpy lacks these types, and the runtime's own conversions fail or give wrong values.
    with reported(unsupported=True):
        values = {name: _to_runtime(array) for name, array in feed.items()}
        return [
            _from_runtime(value) for value in session.run_with_ort_values(None, values, RUN_OPTIONS.get())
        ]


def _to_runtime(array: Any) -> Any:
    tensor = Tensor.of(array)
    value = onnxruntime().OrtValue.ortvalue_from_shape_and_type(list(tensor.shape), int(tensor.dtype))
    data = tensor.to_bytes()
    ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
    return value


def _from_runtime(value: Any) -> Any:
    dtype, shape = DType(value.element_type()), tuple(value.shape())
    if _is_native(dtype.numpy):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return Tensor(dtype, shape, Raw(dtype, int(np.prod(shape)), data)).array()
