"""What a lowering proved of the values that a target asks about, stored in the result for `check` to read.

The result's own ops often no longer show it. No rewrite relies on it, since the file may have been edited.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxlower.ir import FrozenMap, InputError, Module, Value

from .naming import exported_names

METADATA_KEY = "onnxlower.facts"
FORMAT_VERSION = 1
Bounds = tuple[float, float]


def _outline(module: Module) -> str:
    """A digest of the ops and of their small constants, so that facts do not outlive the graph that they are about."""
    digest = hashlib.sha256()
    names = exported_names(module.graph)
    for op in (op for op in module.graph.walk() if op.code != "Identity"):
        small = [
            v.tensor.to_bytes() if v.tensor and v.tensor.size <= 64 else "" if v.tensor else names[v]
            for v in op.operands
        ]
        digest.update(repr((op.code, small)).encode())
    return digest.hexdigest()[:16]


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
        metadata[METADATA_KEY] = json.dumps(facts | ({"graph": _outline(module)} if bounds else {}))
    return module if metadata == dict(module.metadata) else replace(module, metadata=FrozenMap(metadata))


class StoredFacts(NamedTuple):
    bounds: dict[Value, Bounds]
    grants: list[str]  # as they are spelt on the command line


def stored_facts(module: Module) -> StoredFacts:
    """Nothing, if the graph is no longer the one that they were proved for."""
    if METADATA_KEY not in module.metadata:
        return StoredFacts({}, [])
    try:
        facts = json.loads(module.metadata[METADATA_KEY])
        if facts["format"] != FORMAT_VERSION:
            raise InputError(
                f"the metadata entry {METADATA_KEY!r} has format {facts['format']}; upgrade onnxlower"
            )
        named = {name: (float(low), float(high)) for name, (low, high) in facts["bounds"].items()}
        grants = [f"--range {name}={low}:{high}" for name, (low, high) in facts["ranges"].items()]
        grants += [f"--assume {each}" for each in facts["assume"]]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged") from None
    if not named or facts.get("graph") != _outline(module):
        return StoredFacts({}, [])
    names = exported_names(module.graph).items()
    return StoredFacts(
        {v: named[name] for v, name in names if isinstance(v, Value) and name in named}, grants
    )
