"""Ways to run a model."""

from __future__ import annotations

import ctypes
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from onnxlower.ir import DType, Module, Raw, Tensor, Trait, unknown_name

from ..export.exporter import to_proto
from ..export.writer import save
from .deadline import RUN_OPTIONS
from .importing import onnxruntime
from .interface import ExecutionError, Executor, Feed, Runner
from .mapping import mapped
from .outside import outside_executor
from .own_ops import has_own_ops, in_pieces, reference_ops
from .qnn import Simulator
from .vendors import VENDORS

_IN_MEMORY_BYTES = 1 << 24
_MAPPED_BYTES = 1 << 22
_CPU = "CPUExecutionProvider"


@contextmanager
def _reported(unsupported: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # runtimes raise many classes with no common base
        lacking = (
            "NOT_IMPLEMENTED",
            "official released onnx opset",
            "Unsupported model IR version",
            "is not a registered",
        )
        message = (
            "it ran out of memory" if isinstance(error, MemoryError) else str(error) or type(error).__name__
        )
        raise ExecutionError(message, unsupported or any(s in message for s in lacking)) from error


@dataclass(frozen=True)
class OnnxRuntime:
    name: str = "onnxruntime"
    optimise: bool = False
    provider: str = _CPU
    threads: int = 0  # one for each core

    def open(self, model: Path | bytes) -> Runner:
        # A thread pool costs more than a small model.
        session = self._session(
            model, 1 if isinstance(model, bytes) and len(model) < 1 << 16 else self.threads
        )
        return lambda feed: _run_session(session, feed)

    def open_mapped(self, model: Path | Module, also: Sequence[str] = ()) -> Runner | None:
        """Load a model without copying its weights, if that can be done. It then gives the values in `also` too."""
        plain = not self.optimise and self.provider == _CPU
        if not plain or (found := mapped(model, also)) is None:
            return None
        session = self._session(found.model, self.threads)
        weights = {name: tensor.array() for name, tensor in found.weights.items()}
        return lambda feed: _run_session(session, {**feed, **weights})

    def _session(self, model: Path | bytes, threads: int) -> Any:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.enable_mem_pattern = False  # the second run would take all its memory anew
        # Sessions take turns, and the idle one's threads would spin on the cores that the other needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _reported():
            source = str(model) if isinstance(model, Path) else model
            return runtime.InferenceSession(source, options, [self.provider], enable_fallback=False)


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


def _run_session(session: Any, feed: Feed) -> list[Any]:
    spelt = [each.type for each in session.get_outputs() if each.type.startswith("tensor(")]
    dtypes = [DType.parse(each).numpy for each in spelt]
    dtypes += [item.dtype for item in feed.values() if isinstance(item, np.ndarray)]
    with _reported():
        if all(map(_is_native, dtypes)):
            return list(session.run(None, dict(feed), RUN_OPTIONS.get()))
    # numpy lacks these types, and the runtime's own conversions fail or give wrong values.
    with _reported(unsupported=True):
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


@dataclass(frozen=True)
class Reference:
    name: str = "reference"

    def open(self, model: Path | bytes) -> Runner:
        from onnx.reference import ReferenceEvaluator

        with _reported(unsupported=True):
            proto = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
            evaluator = ReferenceEvaluator(proto, new_ops=reference_ops(proto))
        optional = [each.type.optional_type.elem_type.HasField("tensor_type") for each in proto.graph.output]

        def evaluate(feed: Feed) -> list[Any]:
            with _reported(unsupported=True), warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                results = evaluator.run(None, dict(feed))
            # It wraps an optional value in a list, as onnxruntime does not.
            pairs = zip(results, optional, strict=True)
            return [
                each[0] if wrapped and isinstance(each, list) and len(each) == 1 else each
                for each, wrapped in pairs
            ]

        return evaluate


# onnx.reference gives some forms of these another result than the standard does, or fails on them.
_MISEVALUATED = {
    "ConvTranspose",
    "Loop",
    "LpPool",
    "MaxPool",
    "OptionalGetElement",
    "QLinearConv",
    "ReduceSumSquare",
}


def misevaluated(module: Module) -> str | None:
    """An op of the module on which `onnx.reference` is not to be believed."""
    for op in module.graph.walk():
        old = op.kind.version < (
            13 if op.has(Trait.SOFTMAX) else 14 if op.code == "BatchNormalization" else 0
        )
        open_clip = op.code == "Clip" and len(op.operands) < 3
        overhang = op.code == "AveragePool" and op.attr("ceil_mode")
        if op.code in _MISEVALUATED or old or open_clip or overhang or op.has(Trait.RECURRENT):
            return op.code
    return None


EXECUTORS: dict[str, Executor] = {
    each.name: each for each in (OnnxRuntime(), OnnxRuntime("onnxruntime-optimised", True), Reference())
}


def get_executor(executor: str | Executor) -> Executor:
    """An executor by name: a built-in one, `FILE.py:FUNCTION`, `module:function`, or a provider of onnxruntime."""
    if not isinstance(executor, str):
        return executor
    if executor in EXECUTORS:
        return EXECUTORS[executor]
    if executor == "qnn":
        return Simulator()
    if found := outside_executor(executor):
        return found
    providers = onnxruntime().get_available_providers()
    if executor not in providers:
        raise unknown_name("executor", executor, [*EXECUTORS, *VENDORS, *providers])
    return OnnxRuntime(executor, provider=executor)


def stored_bytes(module: Module) -> int:
    graph = module.graph
    tensors = [*(value.tensor for value in graph.captures if value.tensor), *graph.defaults.values()]
    return sum(tensor.nbytes for tensor in tensors)


@contextmanager
def serialised(module: Module) -> Iterator[Path | bytes]:
    """The module as bytes if it is small, else as a temporary file."""
    if stored_bytes(module) < _IN_MEMORY_BYTES:
        yield to_proto(module).SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(module, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


@dataclass(frozen=True)
class Chain(OnnxRuntime):
    """Runs a module as its parts, one after the other, each in onnxruntime or on a backend."""

    parts: Sequence[tuple[Module, Executor | None]] = ()
    half_precision: bool = False
    approximates: bool = False

    @staticmethod
    def of(parts: Sequence[tuple[Module, Executor | None]]) -> Chain:
        backend = next((each for _, each in parts if each), EXECUTORS["onnxruntime"])
        half, rough = (getattr(backend, name, False) for name in ("half_precision", "approximates"))
        return Chain(backend.name, parts=parts, half_precision=half, approximates=rough)

    def opened(self, whole: Module, stack: ExitStack) -> Runner:
        runners = [opened(part, each or EXECUTORS["onnxruntime"], stack) for part, each in self.parts]

        def run(feed: Feed) -> list[Any]:
            values = dict(feed)
            for (part, _), runner in zip(self.parts, runners, strict=True):
                results = runner({v.name: values[v.name] for v in part.graph.inputs if v.name in values})
                values |= zip((port.name for port in part.graph.ports), results, strict=True)
            return [values[port.name] for port in whole.graph.ports]

        return run


def opened(module: Module, executor: Executor, stack: ExitStack, file: Path | None = None) -> Runner:
    """A function that runs the module, for as long as the stack is open. A `file` that holds it is used instead."""
    if own_way := getattr(executor, "opened", None):  # it needs the module, and not only its bytes
        return cast(Runner, own_way(module, stack))

    def load(part: Module, chosen: Executor = executor, source: Path | None = None) -> Runner:
        worth_mapping = isinstance(chosen, OnnxRuntime) and stored_bytes(part) >= _MAPPED_BYTES
        if worth_mapping and (runner := cast(OnnxRuntime, chosen).open_mapped(source or part)):
            return runner
        return chosen.open(source or stack.enter_context(serialised(part)))

    if has_own_ops(module):
        return in_pieces(module, load, lambda part: load(part, EXECUTORS["reference"]))
    return load(module, source=file)


class Outputs(list[Any]):
    """A model's results in order. They can also be read by name, as `outputs["logits"]`."""

    def __init__(self, names: Sequence[str], results: Sequence[Any]) -> None:
        super().__init__(results)
        self.names = tuple(names)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(str(unknown_name("output", key, self.names)))
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)

    def keys(self) -> tuple[str, ...]:
        return self.names

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self, strict=True)


def execute(module: Module, feed: Feed, executor: str | Executor = "onnxruntime") -> Outputs:
    """The outputs of a module for one feed: a list that can also be read by name."""
    with ExitStack() as stack:
        results = opened(module, get_executor(executor), stack)(feed)
    return Outputs([port.name for port in module.graph.ports], results)
