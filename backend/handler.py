"""The only thing that passes know of a backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol

from onnxlower.ir import (
    NEWEST_OPSET,
    Dialect,
    DType,
    Graph,
    Module,
    Op,
    Shape,
    TensorType,
    Value,
    families,
    is_static,
)

from .adapters import edge_adapters
from .exporter import Priority

# Looking further back would make a long chain of views cost its length squared.
_MAX_FOLDED_CHAIN = 8


class Cause(StrEnum):
    """What is wrong with an op. The legaliser picks its rules by this."""

    OP = "op"
    DTYPE = "dtype"
    FORM = "form"  # an attribute, or an operand that has to be constant or flat
    LAYOUT = "layout"  # rank, batch or the size of a dimension
    OPSET = "opset"
    DYNAMIC = "dynamic"


class Refusal(NamedTuple):
    """One objection to an op."""

    cause: Cause
    message: str


class CompileClass(StrEnum):
    """How a tracing backend can run an op."""

    ANY_SHAPE = "any_shape"
    PER_SHAPE = "per_shape"
    EAGER = "eager"


@dataclass(frozen=True, slots=True)
class Traits:
    """What a plan has found in a whole model, at any depth."""

    ops: frozenset[str]
    classes: frozenset[CompileClass]
    has_control_flow: bool
    has_compile_barrier: bool
    has_float64: bool
    has_data_dependent_shapes: bool


class Surroundings(Protocol):
    """What a handler may ask about the graph around an op."""

    @property
    def dialect(self) -> Dialect: ...

    def producer(self, value: Value) -> Op | None: ...

    def bounds(self, value: Value) -> tuple[float, float]:
        """Proved bounds of the elements."""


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

    def fault(self, shape: Shape, dtype: DType | None = None) -> str | None:
        """Why a computed tensor may not have this shape."""
        if not (len(shape) == 1 and dtype in self.vector_dtypes):
            if len(shape) < self.min_rank:
                return f"has rank {len(shape)}, below {self.min_rank}"
            if self.max_rank is not None and len(shape) > self.max_rank:
                return f"has rank {len(shape)}, above {self.max_rank}"
            if self.leading == "one" and shape and shape[0] != 1:
                return "has a batch above 1"
        if self.max_batch and shape and isinstance(shape[0], int) and shape[0] > self.max_batch:
            return f"has a batch above {self.max_batch}"
        if self.max_dim and any(isinstance(dim, int) and dim > self.max_dim for dim in shape):
            return f"has a dimension above {self.max_dim}"
        return None


class BackendHandler:
    """Says what a backend accepts. Everything is denied until a subclass allows it.

    The least that a subclass overrides is `is_dtype_supported`. Limits that span operands go in
    `refusals`.
    """

    name = "unnamed"
    description = ""
    checked = False  # against the real backend, rather than derived from documents
    provenance = ""
    layout = Layout()
    opsets = (1, NEWEST_OPSET)
    static_shapes = False
    has_fallback = False  # whether the host can run the nodes that the backend refuses
    mixed_precision = True  # whether a float16 model may keep some ops in float32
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
            yield Refusal(Cause.OP, "the op is not supported")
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
                yield Refusal(Cause.LAYOUT, f"{role} has rank {len(shape)}, above {self.layout.max_rank}")
        elif self.static_shapes and (shape is None or not is_static(shape)):
            yield Refusal(Cause.DYNAMIC, f"the shape of {role} is not static")
        elif self.static_shapes and shape and 0 in shape:
            yield Refusal(Cause.FORM, f"{role} is empty")
        elif shape is not None and (fault := self.layout.fault(shape, value.dtype)):
            yield Refusal(Cause.LAYOUT, f"{role} {fault}")

    def is_constant(self, value: Value, around: Surroundings) -> bool:
        """Whether the backend knows the value when it builds the model."""
        for _ in range(_MAX_FOLDED_CHAIN):
            if value.tensor is not None:
                return True
            op = around.producer(value)
            if op is None or op.code not in self.folded_ops or any(v.tensor is None for v in op.operands[1:]):
                return False
            value = op.input
        return False

    def priority(self, graph: Graph) -> Priority | None:
        """The order to export in. Adapters go to the ends, so that the backend's ops are one run."""
        if not self.adapters:
            return None
        entering, leaving = edge_adapters(graph, self.adapters)
        return lambda op: (op in entering) - (op in leaving)

    def cost(self, op: Op) -> float:
        """An estimate of run time, to choose between legal lowerings. The unit is a byte moved."""
        if op.code in families.RESHAPES:
            return 1.0
        work = sum(_bytes(value) for value in op.results)
        if op.code in ("Conv", "ConvTranspose", "MatMul", "Gemm") and op.output.known_shape:
            weights = op.operands[1].known_shape or (1,)
            depth = weights[1:] if op.code.startswith("Conv") else weights[-2:][:1]
            work *= 1 + _count(depth) / 16
        return 64.0 + work + sum(_bytes(value) for value in op.operands)

    def compile_class(self, op: Op) -> CompileClass:
        return CompileClass.PER_SHAPE if self.static_shapes else CompileClass.ANY_SHAPE

    def is_compile_barrier(self, op: Op) -> bool:
        return False

    def routes(self, traits: Traits) -> Mapping[str, bool]:
        """The backend's ways to run a model, and whether each is open to one with these traits."""
        return {}

    def requires_cpu_stream(self, traits: Traits) -> bool:
        return False

    def ask_backend(self, module: Module) -> list[str] | None:
        """The objections of the real compiler, or None if there is none to ask."""
        return None

    def describe(self) -> Iterator[str]:
        """Lines that list what the backend accepts."""
        yield "(the limits are code: see the handler's class)"


def _count(shape: Shape) -> float:
    count = 1.0
    for dim in shape:
        count *= dim if isinstance(dim, int) else 16 * dim.coefficient
    return count


def _bytes(value: Value) -> float:
    shape = value.known_shape
    return 0.0 if shape is None else _count(shape) * value.dtype.bits / 8


def roles(op: Op) -> list[tuple[str, Value]]:
    """The operands and results that are present, each with its name in the schema."""
    kind = op.kind
    found = [(kind.operand(slot).role, v) for slot, v in enumerate(op.inputs) if v is not None]
    return found + [(kind.result(slot).role, v) for slot, v in enumerate(op.outputs) if v is not None]


_PARAMETER_ROLES = frozenset(
    "shape axes axis split pads starts ends steps repeats K k roi scales sizes depth".split()
)


def is_parameter(op: Op, role: str) -> bool:
    """Whether an operand configures the op, as shapes and axes do, rather than being its data."""
    if op.code == "ConstantOfShape":
        return role == "input"
    return role in _PARAMETER_ROLES and op.kind.standard and op.code != "Shape"


def dtype_refusal(op: Op, role: str, value: Value, allowed: Iterable[DType]) -> Refusal:
    given = value.type.dtype if isinstance(value.type, TensorType) else value.type or "an unknown type"
    listed = ", ".join(map(str, allowed)) or "nothing"
    return Refusal(Cause.DTYPE, f"{op.kind.type} does not take {given} as {role}; it takes {listed}")
