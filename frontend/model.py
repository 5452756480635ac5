"""Imports a model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxlower.ir import (
    IO_METADATA,
    Dialect,
    FrozenMap,
    Graph,
    InputError,
    Module,
    NotText,
    Value,
    collector_paused,
    dim_named,
    require_text,
)

from .files import Weights, not_a_model, open_model
from .functions import read_functions
from .layouts import channels_last
from .pins import fixed_inputs, pinned_inputs
from .reader import Reader
from .resizing import with_sizes
from .sources import ModelSource, as_proto

_REMARKS = {"doc_string", "producer_name", "producer_version", "denotation"}
_HELD_BY_THE_IR = {"graph", "functions", "opset_import", "ir_version", "metadata_props"}


def load(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    mapped: bool = True,
    fix: Mapping[str, Any] | None = None,
    layouts: Mapping[str, str] | None = None,
    freeze_weights: bool = False,
) -> Module:
    """Import a `.onnx` or `.onnxtxt` file, a ModelProto or its bytes, an `onnx_ir` model, or what `torch.onnx.export` returns.

    `shapes` pins inputs, or changes what the model fixes, and `dims` pins named dimensions. `fix` gives inputs
    a value, which makes them constants. `freeze_weights` does so for each input with a default.
    `layouts` makes inputs and outputs channels-last.
    Weights stay in the file unless `mapped` is false, so it may be replaced or deleted, but not overwritten in place.
    """
    pins = shapes or {}, dims or {}, fix or {}, freeze_weights
    with collector_paused():
        if not isinstance(source, str | os.PathLike):
            module = _import(as_proto(source), Weights(None, None, mapped), *pins)
        else:
            path = Path(source)
            proto, weights = open_model(path, mapped)
            if not proto.HasField("graph"):
                assert weights.model_file is not None
                raise not_a_model(weights.model_file, "it has no graph")
            module = _import(proto, weights, *pins)
            module = replace(module, source=None if fix or freeze_weights else path.resolve())
        wanted = {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
        changed = {
            v.name: wanted[v.name]
            for v in module.graph.inputs
            if wanted.get(v.name, v.known_shape) != v.known_shape
        }
        if IO_METADATA in module.metadata and (changed or layouts or fix):
            raise InputError(
                f"this model's metadata entry {IO_METADATA!r} says how to feed it, which would no longer be true; "
                "change the interface of the model that it was compiled from"
            )
        module = with_sizes(module, changed) if changed else module
        return channels_last(module, layouts) if layouts else module


def _import(proto: onnx.ModelProto, *arguments: Any) -> Module:
    try:
        return _read(proto, *arguments)
    except (UnicodeError, TypeError, NotText):
        # to look at every string beforehand would take as long as reading does
        proto = deepcopy(proto)
        if not _decode_remarks(proto):
            raise
    return _read(proto, *arguments)


def _decode_remarks(message: Any) -> bool:
    """Whether some remark was not UTF-8. It is read as Latin-1, which loses no byte. A name has to be UTF-8."""
    found = False
    for field, item in message.ListFields():
        if (
            isinstance(item, bytes)
            and field.type == field.TYPE_STRING
            and (field.name in _REMARKS or isinstance(message, onnx.StringStringEntryProto))
        ):
            setattr(message, field.name, item.decode("latin-1"))
            found = True
        elif field.type == field.TYPE_STRING:
            require_text(*([item] if isinstance(item, str | bytes) else item))
        elif field.message_type:
            for each in [item] if hasattr(item, "ListFields") else item:
                found |= _decode_remarks(each)
    return found


def _opsets(proto: onnx.ModelProto) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for each in proto.opset_import:
        domain = "" if each.domain == "ai.onnx" else each.domain
        opsets[domain] = max(each.version, opsets.get(domain, 0))  # of two for one domain, the higher counts
    if not opsets and proto.ir_version >= 3:
        raise InputError("the model is truncated or not a valid ONNX model: it names no opset")
    require_text(*opsets)
    for each in (each for function in proto.functions for each in function.opset_import):
        opsets.setdefault("" if each.domain == "ai.onnx" else each.domain, each.version)  # for inlining
    for each in (
        *proto.opset_import,
        *(each for function in proto.functions for each in function.opset_import),
    ):
        if not 0 <= each.version < 1 << 31:
            raise InputError(f"there is no opset {each.version} of {each.domain or 'ai.onnx'!r}")
    return opsets


def _true_inputs(proto: onnx.ModelProto, freeze: bool) -> list[onnx.ValueInfoProto]:
    """Before IR version 4 every initializer had to be listed as an input, and was still a constant."""
    listed = {weight.name for weight in proto.graph.initializer} if proto.ir_version < 4 or freeze else ()
    return [info for info in proto.graph.input if info.name not in listed]


def _with_every_initializer(graph: Graph, proto: onnx.ModelProto, weights: Weights) -> Graph:
    """Training graphs refer to the initializers by name."""
    kept = {value.name for value in (*graph.captures, *graph.inputs)}
    unread = [Value.constant(weights(w), w.name) for w in proto.graph.initializer if w.name not in kept]
    return replace(graph, retained=(*graph.retained, *unread))


def _read(
    proto: onnx.ModelProto,
    weights: Weights,
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
    fix: Mapping[str, Any],
    freeze: bool,
) -> Module:
    opsets = _opsets(proto)
    for function in proto.functions:  # they are read only when they are called
        if _decode_remarks(deepcopy(function)):
            raise NotText("a function has a remark that is not UTF-8 text")
    dialect = Dialect(FrozenMap(opsets or {"": 1}), FrozenMap(read_functions(proto, weights)))
    for sparse in proto.graph.sparse_initializer:
        weights.embed(sparse.values)
        weights.embed(sparse.indices)
    inputs = _true_inputs(proto, freeze)
    fixed = fixed_inputs(pinned_inputs(inputs, shapes, dims)[0], fix) if fix else {}
    types, sizes = pinned_inputs(
        inputs, {**shapes, **{name: each.shape for name, each in fixed.items()}}, dims
    )
    reader = Reader(dialect, weights, lambda name: sizes[name] if name in sizes else dim_named(name))
    reader.pinned = bool(shapes or dims or fix)
    graph = reader.graph(proto.graph, types, fixed=fixed)
    if proto.training_info:
        graph = _with_every_initializer(graph, proto, weights)
    rest = {f.name: item for f, item in proto.ListFields() if f.name not in _HELD_BY_THE_IR}
    metadata = FrozenMap({entry.key: entry.value for entry in proto.metadata_props})
    require_text(*metadata, *metadata.values())
    notes = onnx.ModelProto(**rest).SerializeToString()
    return Module(graph, dialect, proto.ir_version, metadata, notes=notes, files=tuple(weights.reads))
