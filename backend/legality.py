"""What a backend accepts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from onnxlower.ir import (
    NEWEST_OPSET,
    Dialect,
    DType,
    Graph,
    Op,
    Shape,
    TensorType,
    Trait,
    Value,
    element_dtype,
    is_parameter,
    is_static,
)

from .refusals import Cause, Refusal, Span, dtype_refusal

# Looking further back would make a long chain of views cost its length squared.
_MAX_FOLDED_CHAIN = 8


class Surroundings(Protocol):
    """What a handler may ask about the graph around an op."""

    @property
    def dialect(self) -> Dialect: ...

    @property
    def activation_bits(self) -> Collection[int]:
        """The widths of the integers of at most 16 bits that the model is fed or computes from its inputs."""

    def producer(self, value: Value) -> Op | None: ...

    def is_read(self, value: Value) -> bool:
        """Whether an op reads it, or it is an output."""

    def bounds(self, value: Value) -> tuple[float, float]:
        """Proved bounds of the elements."""


class Remembering:
    """Surroundings in which a handler may keep its verdicts. They last for one pipeline, so a handler may change between two."""

    @property
    def memo(self) -> dict[Hashable, Any]:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Layout:
    """Limits on the shape of every computed tensor."""

    min_rank: int = 0
    max_rank: int | None = None
    # "one": the first dimension is 1. "batch": rewrites leave that axis to the batch.
    leading: Literal["free", "one", "batch"] = "free"
    max_dim: int | None = None
    max_batch: int | None = None
    vector_dtypes: frozenset[DType] = frozenset()  # these may also have rank 1

    def refusal(self, role: str, shape: Shape, dtype: DType | None = None) -> Refusal | None:
        def refused(why: str, limit: Span, axis: int | None = None) -> Refusal:
            return Refusal(Cause.LAYOUT, f"{role} has {why}", role=role, axis=axis, limit=limit)

        if not (len(shape) == 1 and dtype in self.vector_dtypes):
            if len(shape) < self.min_rank:
                return refused(f"rank {len(shape)}, below {self.min_rank}", self.ranks)
            if len(shape) > self.ranks[1]:
                return refused(f"rank {len(shape)}, above {self.max_rank}", self.ranks)
            if self.leading == "one" and shape and shape[0] != 1:
                return refused("a batch above 1", (1, 1), 0)
        if self.max_batch and shape and isinstance(shape[0], int) and shape[0] > self.max_batch:
            return refused(f"a batch above {self.max_batch}", (0, self.max_batch), 0)
        for axis, dim in enumerate(shape):
            if self.max_dim and isinstance(dim, int) and dim > self.max_dim:
                return refused(f"a dimension above {self.max_dim}", (0, self.max_dim), axis)
        return None

    @property
    def ranks(self) -> Span:
        return self.min_rank, math.inf if self.max_rank is None else self.max_rank


class Limits:
    """Everything is denied until a subclass allows it."""

    layout = Layout()
    opsets = (1, NEWEST_OPSET)
    static_shapes = False
    open_dimensions = False  # whether, even so, a size may be open if the rank is known
    mixed_precision = True  # whether a float16 model may keep some ops in float32
    empty_tensors = False  # whether a static shape may have a 0 in it
    constant_outputs = True  # whether an output may be an initializer, rather than made by a node
    # Whether its converter knows a recurrence only with the ops that merge its directions, as PyTorch writes them.
    merges_directions = False
    bare_outputs = True  # whether an output may be an input, at most reshaped
    misreads_defaults = True  # so that some are better written out
    sparse_initializers = False  # whether it reads them
    max_ir_version: int | None = None
    half_precision = False  # whether it computes float32 with about the digits of float16
    fuses = True  # whether to move the opset so as to fuse LayerNormalization and GELU
    adapters: frozenset[str] = frozenset()  # ops that are free at the model's edges
    folded_ops: frozenset[str] = frozenset()  # ops that the backend folds if they read constants

    def is_dtype_supported(self, op: str, role: str, dtype: DType) -> bool:
        """Whether some form of `op` takes `dtype` for an operand or result, named as in its schema."""
        return False

    def is_cast_supported(self, source: DType, destination: DType) -> bool:
        supported = self.is_dtype_supported
        return supported("Cast", "input", source) and supported("Cast", "output", destination)

    def supported_dtypes(self, op: str, role: str) -> list[DType]:
        return [dtype for dtype in DType if self.is_dtype_supported(op, role, dtype)]

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        """Everything that is wrong with an op. Nothing, if the backend takes it."""
        data = [(role, v) for role, v in roles(op) if not (v.tensor and is_parameter(op, role))]
        if not any(self.supported_dtypes(op.code, role) for role, _ in data):
            yield Refusal(Cause.OP)
        else:
            for role, value in data:
                dtype = value.type.dtype if isinstance(value.type, TensorType) else None
                if dtype is None or not self.is_dtype_supported(op.code, role, dtype):
                    yield dtype_refusal(op, role, value, self.supported_dtypes(op.code, role))
        for role, value in data:
            yield from self.shape_refusals(role, value, self.is_constant(value, around))

    def shape_refusals(self, role: str, value: Value, constant: bool) -> Iterator[Refusal]:
        shape = value.known_shape
        if constant:
            if shape and self.layout.max_rank is not None and len(shape) > self.layout.max_rank:
                yield Refusal(
                    Cause.LAYOUT,
                    f"{role} has rank {len(shape)}, above {self.layout.max_rank}",
                    role=role,
                    limit=(0, self.layout.max_rank),
                )
        elif self.static_shapes and (shape is None or not (self.open_dimensions or is_static(shape))):
            yield Refusal(Cause.DYNAMIC, f"the shape of {role} is not static", role=role)
        elif self.static_shapes and not self.empty_tensors and shape and 0 in shape:
            yield Refusal(Cause.FORM, f"{role} is empty", role=role)
        elif shape is not None and (found := self.layout.refusal(role, shape, value.dtype)):
            yield found

    def is_constant(self, value: Value, around: Surroundings) -> bool:
        """Whether the backend knows the value when it builds the model."""
        steps = 0
        while value.tensor is None:
            op = around.producer(value) if self.folded_ops else None
            if op is None or op.kind.code not in self.folded_ops or (steps := steps + 1) == _MAX_FOLDED_CHAIN:
                return False
            if not all(parameter.tensor for parameter in op.operands[1:]):
                return False
            value = op.input
        return True


def roles(op: Op) -> list[tuple[str, Value]]:
    """The operands and results that are present, each with its name in the schema."""
    kind = op.kind
    found = [(kind.operand(slot).role, v) for slot, v in enumerate(op.inputs) if v is not None]
    return found + [(kind.result(slot).role, v) for slot, v in enumerate(op.outputs) if v is not None]


def activation_bits(graph: Graph) -> frozenset[int]:
    varying = {value for each in graph.graphs() for value in each.inputs}
    for op in graph.walk():
        if op.has(Trait.RANDOM) or not varying.isdisjoint(op.reads):
            varying.update(op.results)
    dtypes = filter(None, {element_dtype(value.type) for value in varying})
    return frozenset(each.bits for each in dtypes if each.is_integer and each.bits <= 16)


def form_of(op: Op, is_constant: Callable[[Value], bool]) -> Hashable:
    """Equal for ops that differ only in which values they read, and in the elements of large constants."""
    key: list[Hashable] = [op.kind, op.attrs.key]
    for value in op.inputs:
        if value is None:
            key.append(None)
        elif value.tensor is None:
            key += (value.type, value.content, is_constant(value))
        else:
            small = value.content is None and value.tensor.size <= (1 if op.has(Trait.BROADCASTS) else 8)
            key += (value.type, value.tensor.to_bytes() if small else value.content, None)
    for value in op.outputs:
        key.append(value and value.type)
    return tuple(key)
