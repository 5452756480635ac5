"""A graph in a form that can be executed, with every name resolved."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from onnxlower.ir import STRING, DType, InputError, StrEnum, Tensor, file_digest

from ..export.destinations import write_with_data
from ..export.plain import plain
from ..routing import CompileClass

FORMAT_VERSION = 1
_DATA_ALIGNMENT = 64
Dims = tuple[int | str | None, ...]  # a name for a symbolic dimension, None for an unknown one


class Source(StrEnum):
    """Where an operand of a plan comes from."""

    ABSENT = "absent"
    INTERMEDIATE = "intermediate"  # made by a node, or a formal input of a body
    INITIALIZER = "initializer"
    INPUT = "input"


@dataclass(frozen=True, slots=True)
class Operand:
    """What a plan's node reads. `position` is among the plan's inputs. `dtype` is None for anything but a tensor."""

    name: str
    source: Source
    position: int | None = None
    shape_const: bool = False
    dtype: DType | None = None
    shape: Dims | None = None
    offset: int | None = None  # in the arena, if a node makes it


@dataclass(frozen=True, slots=True)
class NodeResult:
    """What a plan's node makes. `position` is among the outputs of its own graph, and `last_use` an index into its nodes."""

    name: str
    dtype: DType | None = None
    shape: Dims | None = None
    external: bool = False  # an output of the whole plan
    position: int | None = None
    last_use: int | None = None  # None for an output, which outlives the graph
    offset: int | None = None  # in the arena


@dataclass(frozen=True, slots=True)
class Attribute:
    """A setting of a plan's node. `type` is ONNX's name for it, in lower case: `int`, `floats`, `tensor` and so on."""

    type: str
    value: Any


@dataclass(frozen=True, slots=True)
class Node:
    """One op of a plan."""

    op: str
    domain: str
    version: int
    name: str
    attributes: Mapping[str, Attribute]  # with the schema's defaults
    inputs: tuple[Operand, ...]
    outputs: tuple[NodeResult, ...]
    subgraphs: tuple[Subgraph, ...]
    compile_class: CompileClass
    legal: bool
    releases: tuple[str, ...]  # the intermediates that nothing reads after this node
    overload: str = ""


@dataclass(frozen=True, slots=True)
class Subgraph:
    """The body or branch that a node holds in this `attribute`."""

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
    arena_bytes: int | None = None  # of one block that holds each result at its `offset`

    def to_json(self) -> str:
        """The plan without payloads, in the format that `docs/writing-a-backend.md` describes."""
        return json.dumps({"format": FORMAT_VERSION, **plain(self)}, indent=1, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON, and beside it a `.bin` file with the value of each constant at its `offset`.

        Returns that file. It gets a name of its own if the usual one is taken by a file that is no plan's.
        """
        path, digest = Path(path), hashlib.sha256()
        document: dict[str, Any] = {"format": FORMAT_VERSION}

        def write_data(file: BinaryIO) -> None:
            def stored(item: Tensor | bytes) -> dict[str, Any]:
                if isinstance(item, Tensor) and item.dtype is STRING:
                    return {"strings": [_text(each) for each in item.array().ravel().tolist()]}
                padding = bytes(-file.tell() % _DATA_ALIGNMENT)
                offset = file.tell() + len(padding)
                for part in (padding, item.to_bytes() if isinstance(item, Tensor) else item):
                    file.write(part)
                    digest.update(part)
                return {"offset": offset}

            document.update(plain(self, stored))
            document["data"] = {"file": "", "bytes": file.tell(), "sha256": digest.hexdigest()}

        def head_for(name: str) -> bytes:
            document["data"]["file"] = name
            return json.dumps(document, indent=1, allow_nan=False).encode()

        write_with_data(path, write_data, head_for, data_file(path), _own_data)
        return path.with_name(document["data"]["file"])


def _own_data(plan: Path) -> list[Path]:
    """The data file of the plan that is there now, if it is named after it and still has its contents."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads(plan.read_bytes())["data"]
        data = plan.with_name(about["file"])
        if (
            re.fullmatch(rf"{re.escape(plan.stem)}(\.[0-9a-f]{{8}})?\.bin", data.name)
            and not data.is_symlink()
        ):
            return [data] if file_digest(data, "sha256") == about["sha256"] else []
    return []


def data_file(plan: Path) -> Path:
    if not plan.name or plan.suffix.lower() == ".bin":
        raise InputError(f"cannot write {plan}: a plan is FILE.json, and its data FILE.bin")
    return plan.with_suffix(".bin")


def _text(item: str | bytes) -> str:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item
