"""A graph in a form that can be executed, with every name resolved."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from onnxlower.ir import DType, Tensor

from ..export.plain import plain
from ..routing import CompileClass

FORMAT_VERSION = 1
Dims = tuple[int | str | None, ...]  # a name for a symbolic dimension, None for an unknown one


class Source(StrEnum):
    """Where an operand of a plan comes from."""

    ABSENT = "absent"
    INTERMEDIATE = "intermediate"  # made by a node, or a formal input of a body
    INITIALIZER = "initializer"
    INPUT = "input"


@dataclass(frozen=True, slots=True)
class Operand:
    """`position` is among the plan's inputs. `dtype` is None for anything but a tensor."""

    name: str
    source: Source
    position: int | None = None
    shape_const: bool = False
    dtype: DType | None = None
    shape: Dims | None = None


@dataclass(frozen=True, slots=True)
class Result:
    """`position` is among the outputs of its own graph, and `last_use` an index into its nodes."""

    name: str
    dtype: DType | None = None
    shape: Dims | None = None
    external: bool = False  # an output of the whole plan
    position: int | None = None
    last_use: int | None = None  # None for an output, which outlives the graph


@dataclass(frozen=True, slots=True)
class Attribute:
    """`type` is ONNX's name for it, in lower case: `int`, `floats`, `tensor` and so on."""

    type: str
    value: Any


@dataclass(frozen=True, slots=True)
class Node:
    op: str
    domain: str
    version: int
    name: str
    attributes: Mapping[str, Attribute]  # with the schema's defaults
    inputs: tuple[Operand, ...]
    outputs: tuple[Result, ...]
    subgraphs: tuple[Subgraph, ...]
    compile_class: CompileClass
    legal: bool
    releases: tuple[str, ...]  # the intermediates that nothing reads after this node
    overload: str = ""


@dataclass(frozen=True, slots=True)
class Subgraph:
    attribute: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    nodes: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """A module to execute. Names are unique across nested graphs, so one table of values serves."""

    target: str
    opsets: Mapping[str, int]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    output_names: tuple[str, ...]
    nodes: tuple[Node, ...]
    initializers: Mapping[str, Tensor]
    defaults: Mapping[str, Tensor]  # of inputs that may be left out
    shape_inputs: tuple[int, ...]  # the positions of inputs whose values decide shapes
    has_control_flow: bool
    has_compile_barrier: bool
    has_float64: bool
    requires_cpu_stream: bool
    routes: Mapping[str, bool]
    peak_bytes: int | None  # of intermediates and outputs; None unless all shapes are static

    def to_json(self) -> str:
        """The plan without payloads, in the format that `docs/writing-a-backend.md` describes."""
        return json.dumps({"format": FORMAT_VERSION, **plain(self)}, indent=1, allow_nan=False)
