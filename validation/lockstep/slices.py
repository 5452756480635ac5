"""Runs a few ops of a model by themselves. Where layers repeat, they share one session."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import onnx

from onnxlower.backend import (
    ExecutionError,
    Executor,
    Feed,
    OnnxRuntime,
    Runner,
    capabilities,
    has_own_ops,
    opened,
    to_proto,
)
from onnxlower.ir import (
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT32,
    UINT8,
    Dialect,
    DType,
    FrozenMap,
    Module,
    Op,
    Segment,
    Tensor,
    Trait,
    Value,
)

from ..bounds.instrument import is_setting

_FED_DTYPES = (FLOAT, FLOAT16, DOUBLE, INT8, UINT8, INT32)  # of weights that the runtime reads in place
_SHARED_BYTES = 1 << 12  # a session that holds a larger constant serves one slice
_MAX_SESSIONS = 512
_HUGE = 1 << 23  # elements
_ONE_HUGE_AT_A_TIME = Lock()


class Unloadable(ExecutionError):
    """The runtime cannot run these ops, whatever their operands hold."""


@dataclass(frozen=True)
class _Form:
    key: tuple[Hashable, ...]  # equal for slices that differ only in their `weights` and `held` constants
    weights: tuple[Value, ...]
    held: tuple[Value, ...]
    shareable: bool


@dataclass(frozen=True, eq=False)
class Slice:
    """The ops that compute `makes` from `reads`."""

    module: Module  # that they are from
    ops: tuple[Op, ...]
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]

    @staticmethod
    def of(module: Module) -> Slice:
        return Slice(module, module.graph.ops, module.graph.inputs, module.graph.outputs)

    @cached_property
    def segment(self) -> Segment:
        return Segment.cut(self.module, self.ops, self.reads, self.makes)

    @cached_property
    def is_huge(self) -> bool:
        """Whether it unpacks weights that take much memory."""
        constants = (value.tensor for op in self.ops for value in op.operands if value.tensor)
        return any(each.size >= _HUGE and each.dtype.bits <= 8 for each in constants)

    def feed(self, operands: Sequence[Any]) -> dict[str, Any]:
        """For the module of its `segment`."""
        return self.segment.feed(dict(zip(self.reads, operands, strict=True)))

    @cached_property
    def form(self) -> _Form:
        numbers: dict[Value | None, Hashable] = {None: None} | {v: i for i, v in enumerate(self.reads)}
        weights, held, key, shareable = list[Value](), list[Value](), list[Hashable](), True
        for op in self.ops:
            shareable &= not (op.attrs.graphs or op.has(Trait.RANDOM) or op.kind.function)
            for slot, value in enumerate([*op.inputs, *op.reads] if op.attrs.graphs else op.inputs):
                if value not in numbers and value is not None and value.tensor is not None:
                    numbers[value] = _constant_key(op, slot, value, weights, held)
                key.append(numbers[value])
            key.append((op.kind.code, op.kind.version, op.attrs.key, tuple(map(bool, op.outputs))))
            for value in op.results:
                numbers.setdefault(value, len(numbers))
        key += (numbers.get(value, value) for value in self.makes)
        return _Form(tuple(key), tuple(weights), tuple(held), shareable and not held)

    def is_like(self, other: Slice) -> bool:
        """Whether it has the same ops and constants, and so gives the same for the same operands."""
        mine, theirs = self.form, other.form
        if mine.key != theirs.key or any(op.kind.function for op in self.ops):
            return False
        pairs = zip((*mine.weights, *mine.held), (*theirs.weights, *theirs.held), strict=True)
        return all(one.tensor and two.tensor and one.tensor.same_bits(two.tensor) for one, two in pairs)


def _constant_key(op: Op, slot: int, value: Value, weights: list[Value], held: list[Value]) -> Hashable:
    """The runtime's own operators pack their constants, and may misread them otherwise."""
    assert value.tensor is not None
    if op.kind.standard and not op.attrs.graphs and value.dtype in _FED_DTYPES and not is_setting(op, slot):
        weights.append(value)
        return "weight", len(weights)
    if value.tensor.nbytes > _SHARED_BYTES:
        held.append(value)
        return "held", len(held)
    return value.dtype, value.tensor.shape, value.tensor.to_bytes()


class Sessions:
    """An executor for slices. Its sessions know no sizes, so nothing that was inferred is taken on trust.

    `stored` has weights as a file holds them, which is quicker to read than to compute them again.
    """

    def __init__(self, executor: Executor, stored: Mapping[Value, Tensor] | None = None) -> None:
        self.executor, self.name, self.capabilities = executor, executor.name, capabilities(executor)
        self._stored = stored or {}
        self._sessions: dict[Hashable, Runner | Unloadable] = {}

    def open(self, model: Path | bytes) -> Runner:
        return self.executor.open(model)

    def opened(self, module: Module, stack: ExitStack) -> Runner:
        part, own = Slice.of(module), dict[Hashable, Runner | Unloadable]()
        defaults = {value.name: tensor for value, tensor in module.graph.defaults.items()}

        def run(feed: Feed) -> list[Any]:
            operands = [feed[v.name] if v.name in feed else defaults[v.name].array() for v in part.reads]
            return self.run(part, operands, own)

        return run

    def run(
        self, part: Slice, operands: Sequence[Any], own: dict[Hashable, Runner | Unloadable] | None = None
    ) -> list[Any]:
        """Raises Unloadable, or another ExecutionError for these operands. `own` keeps what cannot be shared."""
        if not part.ops:
            known = dict(zip(part.reads, operands, strict=True))
            return [value.tensor.array() if value.tensor else known[value] for value in part.makes]
        weights = [tensor for value in part.form.weights if (tensor := self._stored.get(value, value.tensor))]
        arrays = [*operands, *(tensor.array() for tensor in weights)]
        try:
            with _ONE_HUGE_AT_A_TIME if part.is_huge else nullcontext():
                kept = None if part.is_huge else self._sessions if part.form.shareable else own
                results = self._runner(part, arrays, kept)(
                    {f"read {place}": each for place, each in enumerate(arrays)}
                )
        except ExecutionError as error:
            raise (Unloadable(str(error), True) if error.unsupported else error) from None
        finally:
            for tensor in (*weights, *filter(None, (value.tensor for value in part.form.held))):
                tensor.payload.release()
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    def _runner(
        self, part: Slice, arrays: Sequence[Any], kept: dict[Hashable, Runner | Unloadable] | None
    ) -> Runner:
        kept, reads = {} if kept is None else kept, (*part.reads, *part.form.weights)
        types = tuple(_type_of(*pair) for pair in zip(reads, arrays, strict=True))
        if (found := kept.get(key := (part.form.key, types))) is None:
            try:
                found = self._loaded(_bare(part, reads), arrays, part.is_huge)
            except ExecutionError as error:
                found = Unloadable(str(error), error.unsupported)
            if len(kept) >= _MAX_SESSIONS:
                kept.clear()
            kept[key] = found
        if isinstance(found, Unloadable):
            raise found
        return found

    def _loaded(self, module: Module, arrays: Sequence[Any], huge: bool) -> Runner:
        if has_own_ops(module):
            return opened(module, self.executor, ExitStack())
        proto = to_proto(module)
        proto.graph.ClearField("value_info")
        for output in proto.graph.output:
            output.ClearField("type")
        for formal, array in zip(proto.graph.input, arrays, strict=True):
            if _is_tensor(array, formal):
                sizes = [None] * array.ndim
                formal.type.CopyFrom(onnx.helper.make_tensor_type_proto(DType.of(array.dtype), sizes))
        executor = self.executor
        if huge and isinstance(executor, OnnxRuntime):
            executor = replace(executor, pooled=False)
        return executor.open(proto.SerializeToString())


def _is_tensor(array: Any, formal: onnx.ValueInfoProto) -> bool:
    return isinstance(array, np.ndarray) and not formal.type.HasField("optional_type")


def _type_of(value: Value, array: Any) -> Any:
    return (array.dtype, array.ndim, type(value.type)) if isinstance(array, np.ndarray) else value.type


def _bare(part: Slice, reads: Sequence[Value]) -> Module:
    """With nothing of the model that the ops do not need."""
    dialect = part.module.dialect
    if dialect.functions and not any(each.kind.function for op in part.ops for each in op.walk()):
        dialect = Dialect(dialect.opsets)
    module = Module(replace(part.module.graph, inputs=(), defaults=FrozenMap()), dialect)
    return Segment.cut(module, part.ops, reads, part.makes).module


def inputs_of(module: Module, feed: Feed) -> dict[Value, Any]:
    graph = module.graph
    left = {value: tensor for value, tensor in graph.defaults.items() if value.name not in feed}
    return {value: left[value].array() if value in left else feed.get(value.name) for value in graph.inputs}
