"""What a lowering proved of the values that a target asks about, stored in the result for `check` to read.

The result's own ops often no longer show it. No rewrite relies on it, since the file may have been edited.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import STRING, FrozenMap, Graph, InputError, Module, Op, Tensor, Value, flag, live

from .naming import exported_names

METADATA_KEY = "onnxlower.facts"
FORMAT_VERSION = 1
_SMALL = 64
Bounds = tuple[float, float]


def _outline(module: Module) -> str:
    """A digest of the ops and of their small constants, so that facts do not outlive the graph that they are about."""
    digest = hashlib.sha256()
    names = exported_names(module.graph)
    for op in (op for op in module.graph.walk() if op.code != "Identity"):
        small = [
            v.tensor.to_bytes() if v.tensor and v.tensor.size <= _SMALL else "" if v.tensor else names[v]
            for v in op.operands
        ]
        digest.update(repr((op.code, small)).encode())
    return digest.hexdigest()[:16]


def _cone(module: Module, values: Iterable[Value]) -> list[Op]:
    """The ops on which the bounds of these values may rest."""
    wanted = set(values)
    ends = [
        v
        for op in module.graph.ops
        if any(not wanted.isdisjoint(each.results) for each in op.walk())
        for v in op.results
    ]
    return [each for op in live(module.graph.ops, ends) for each in op.walk()]


def _digest(module: Module, values: Iterable[Value]) -> str:
    """Of all that the bounds rest on: the types of the inputs, and every setting and weight before them."""
    digest = hashlib.sha256(repr([(module.opset, v.name, str(v.type)) for v in module.graph.inputs]).encode())
    for op in (op for op in _cone(module, values) if op.code != "Identity"):
        settings = sorted(
            (name, item) for name, item in op.attrs.items() if not isinstance(item, Graph | Tensor)
        )
        digest.update(repr((op.code, [(name, _spelt(item)) for name, item in settings])).encode())
        stored = (*(v.tensor for v in op.operands), *op.attrs.values())
        for tensor in (each for each in stored if isinstance(each, Tensor) and each.dtype is not STRING):
            # A checksum keeps up with the disk, and this guards against edits rather than forgery.
            checksum = reduce(lambda total, piece: zlib.crc32(piece, total), tensor.pieces(), 0)
            digest.update(repr((str(tensor.dtype), tensor.shape, checksum)).encode())
    return digest.hexdigest()[:16]


def _spelt(setting: object) -> str:
    """As it is after a round trip through a file, which keeps floats in 32 bits."""
    if isinstance(setting, tuple | list):
        return ",".join(map(_spelt, setting))
    return str(
        np.float32(setting)
        if isinstance(setting, float)
        else int(setting)
        if isinstance(setting, int)
        else setting
    )


def _is_same_model(facts: Mapping[str, Any], module: Module, values: Iterable[Value]) -> bool:
    if "digest" in facts:
        return bool(facts["digest"] == _digest(module, values))
    # The outline alone leaves large constants out.
    return not any(v.tensor and v.tensor.size > _SMALL for op in _cone(module, values) for v in op.operands)


def with_facts(module: Module, bounds: Mapping[Value, Bounds]) -> Module:
    """The module with these bounds, and the grants that they rest on, in its metadata."""
    metadata = {key: text for key, text in module.metadata.items() if key != METADATA_KEY}
    grants = module.grants
    if bounds or grants.ranges or grants.assumptions:
        names = exported_names(module.graph) if bounds else {}
        facts = {
            "format": FORMAT_VERSION,
            "ranges": {name: list(map(str, ends)) for name, ends in grants.ranges.items()},
            "assume": sorted(grants.assumptions),
            "bounds": {names[value]: list(map(str, ends)) for value, ends in bounds.items()},
        }
        metadata[METADATA_KEY] = json.dumps(
            facts | ({"graph": _outline(module), "digest": _digest(module, bounds)} if bounds else {})
        )
    return module if metadata == dict(module.metadata) else replace(module, metadata=FrozenMap(metadata))


class StoredFacts(NamedTuple):
    bounds: dict[Value, Bounds]
    grants: list[str]  # as they are spelt on the command line


def stored_facts(module: Module) -> StoredFacts:
    """Nothing, if the model is no longer the one that they were proved of, or the user grants a wider range."""
    if METADATA_KEY not in module.metadata:
        return StoredFacts({}, [])
    try:
        facts = json.loads(module.metadata[METADATA_KEY])
        if facts["format"] != FORMAT_VERSION:
            raise InputError(
                f"the metadata entry {METADATA_KEY!r} has format {facts['format']}; upgrade onnxlower"
            )
        named = {name: (float(low), float(high)) for name, (low, high) in facts["bounds"].items()}
        ranges = {name: (float(low), float(high)) for name, (low, high) in facts["ranges"].items()}
        grants = [flag("--range", f"{name}={low}:{high}") for name, (low, high) in facts["ranges"].items()]
        grants += [f"--assume {each}" for each in facts["assume"]]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged") from None
    given = module.grants.ranges.items()
    wider = any(
        name in ranges and not ranges[name][0] <= low <= high <= ranges[name][1]
        for name, (low, high) in given
    )
    if wider or not named or facts.get("graph") != _outline(module):
        return StoredFacts({}, [])
    names = exported_names(module.graph).items()
    bounds = {v: named[name] for v, name in names if isinstance(v, Value) and name in named}
    return StoredFacts(bounds, grants) if _is_same_model(facts, module, bounds) else StoredFacts({}, [])
