"""How a backend runs a model that it accepts: in what order, and by which of its ways."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxlower.ir import Graph, Op, StrEnum

from .export.adapters import edge_adapters
from .export.exporter import Priority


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


class Routing:
    static_shapes: bool
    adapters: frozenset[str]
    adapts_scalars = True
    adapts_shared_inputs = True
    has_fallback = False  # whether the host can run the nodes that the backend refuses

    def is_adapter(self, op: Op) -> bool:
        """Whether the op is free if it stands at one of the model's edges."""
        return op.kind.code in self.adapters and (self.adapts_scalars or op.input.known_shape != ())

    def edges(self, graph: Graph) -> tuple[set[Op], set[Op]]:
        """The adapters that are free: those behind the inputs, and those before the outputs."""
        return edge_adapters(graph, self.is_adapter, self.adapts_shared_inputs)

    def priority(self, graph: Graph) -> Priority | None:
        """The order to export in. Adapters go to the ends, so that the backend's ops are one run."""
        if not self.adapters:
            return None
        entering, leaving = self.edges(graph)
        return lambda op: (op in entering) - (op in leaving)

    def compile_class(self, op: Op) -> CompileClass:
        return CompileClass.PER_SHAPE if self.static_shapes else CompileClass.ANY_SHAPE

    def is_compile_barrier(self, op: Op) -> bool:
        return False

    def routes(self, traits: Traits) -> Mapping[str, bool]:
        """The backend's ways to run a model, and whether each is open to one with these traits."""
        return {}

    def requires_cpu_stream(self, traits: Traits) -> bool:
        return False
