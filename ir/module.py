"""A whole model, and what the user has granted about it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from .equality import same_graphs
from .errors import InputError, unknown_name
from .frozen import FrozenMap
from .graph import Graph, Op, Value
from .printer import format_graph, format_html
from .reads import Read
from .schemas import Dialect
from .types import element_dtype

if TYPE_CHECKING:
    import networkx as nx

FINITE, NO_SIGNED_ZEROS, NONEMPTY = "finite", "no-signed-zeros", "nonempty"
ASSUMPTIONS = (FINITE, NO_SIGNED_ZEROS, NONEMPTY)
# The precision that a user can give up: float32 held in float16, float64 in float32, and 16-bit quantizers left out.
HALF, SINGLE, UNQUANTIZED = "float16", "float32", "unquantized"
IO_METADATA = "onnxlower.io"  # the key of the steps that feed a model whose adapters were removed
PADDING_METADATA = "onnxlower.padding"  # the key of what tells how to pad and crop
EXCEEDED = "bounds.exceeded"  # the output of a padded model that says whether a grant is false
HALF_THROUGHOUT = "float16 throughout"  # of a backend, which spares neither counts nor float64


@dataclass(frozen=True, slots=True)
class Grants:
    """Facts that rewrites may rely on, and whether they may change rounding."""

    ranges: FrozenMap[str, tuple[float, float]] = field(default_factory=FrozenMap)
    assumptions: frozenset[str] = frozenset()
    exact: bool = False
    precision: frozenset[str] = frozenset()  # what was given up by the choice of a pass or a target


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Module:
    """An immutable model. A pass makes a new one that shares all it did not touch."""

    graph: Graph
    dialect: Dialect
    ir_version: int = 0  # 0: the lowest that the opsets need
    metadata: FrozenMap[str, str] = field(default_factory=FrozenMap)
    grants: Grants = field(default_factory=Grants)
    source: Path | None = None
    notes: bytes = b""  # a serialised ModelProto with the fields that no pass reads
    files: tuple[Read, ...] = ()  # those that it was read from, which are not overwritten while it lives

    @property
    def opset(self) -> int:
        return self.dialect.opset

    def with_graph(self, graph: Graph) -> Module:
        return self if graph is self.graph else replace(self, graph=graph)

    def granting(
        self,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        assume: Iterable[str] = (),
        exact: bool = False,
    ) -> Module:
        """The module with bounds on its inputs, assumptions, or a ban on changed rounding."""
        facts = frozenset([assume] if isinstance(assume, str) else assume)
        if unknown := facts.difference(ASSUMPTIONS):
            raise unknown_name("assumption", min(unknown), ASSUMPTIONS)
        bounds = {name: self._checked(name, *each) for name, each in (ranges or {}).items()}
        old = self.grants
        new = Grants(
            FrozenMap(old.ranges | bounds), old.assumptions | facts, old.exact or exact, old.precision
        )
        return self if new == old else replace(self, grants=new)

    def _checked(self, name: str, low: float, high: float) -> tuple[float, float]:
        dtypes = {value.name: element_dtype(value.type) for value in self.graph.inputs}
        if name not in dtypes:
            raise unknown_name("input", name, dtypes)
        dtype = dtypes[name]
        if dtype is not None and not dtype.is_float and low <= high:
            least, most = dtype.bounds
            if math.isinf(most):
                raise InputError(f"input {name!r} is {dtype}, which has no range")
            if low <= most and high >= least:
                low, high = math.ceil(max(low, least)), math.floor(min(high, most))
            else:
                raise InputError(f"the range {low}:{high} of {name!r} is outside {dtype}")
        if not low <= high:
            raise InputError(f"the range {low}:{high} of {name!r} is empty")
        return low, high

    def same_as(self, other: Module) -> bool:
        """Structural equality: the same interface and computation, whatever the inner names and order."""
        mine, theirs = self.dialect, other.dialect
        bodies = [{key: each.serialised for key, each in d.functions.items()} for d in (mine, theirs)]
        return (
            mine.opsets == theirs.opsets and bodies[0] == bodies[1] and same_graphs(self.graph, other.graph)
        )

    def to_networkx(self) -> nx.MultiDiGraph[Op | Value]:
        """Ops and inputs of the main graph as nodes. Each edge has the `value` that flows along it."""
        import networkx as nx

        result: nx.MultiDiGraph[Op | Value] = nx.MultiDiGraph()
        result.add_nodes_from(self.graph.inputs, op="input")
        for op in self.graph.ops:
            result.add_node(op, op=op.code, name=op.label)
            for value in op.reads:
                if value.tensor is None:
                    result.add_edge(self.graph.producer(value) or value, op, value=value)
        return result

    def op_counts(self) -> Counter[str]:
        """How many ops of each type there are, at any depth."""
        return Counter(op.code for op in self.graph.walk())

    def __str__(self) -> str:
        opsets = ", ".join(f"{d or 'ai.onnx'} {v}" for d, v in self.dialect.opsets.items())
        functions = [f"function {f.domain}.{f.name}" for f in self.dialect.functions.values()]
        return "\n".join([f"opsets: {opsets}", *functions, format_graph(self.graph)])

    def __repr__(self) -> str:
        return f"<module {self.graph.name!r}: {self.op_counts().total()} ops, opset {self.opset}>"

    def _repr_html_(self) -> str:
        return format_html(repr(self), self.op_counts(), str(self))


def giving_up(module: Module, precision: Iterable[str]) -> Module:
    grants = replace(module.grants, precision=module.grants.precision.union(precision))
    return module if grants == module.grants else replace(module, grants=grants)


class HasModule(Protocol):
    """What stands for its `module` where one is wanted, as a Result does."""

    @property
    def module(self) -> Module: ...


def module_of(given: Module | HasModule) -> Module:
    if not isinstance(module := getattr(given, "module", given), Module):
        raise InputError(f"a Module or a Result is needed, not {type(given).__name__}; see onnxlower.load")
    return module
