"""A plan as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from onnxlower.ir import DType, Tensor

from .plans import Plan

FORMAT_VERSION = 1


def plan_to_json(plan: Plan) -> str:
    return json.dumps({"format": FORMAT_VERSION, **plain(plan)}, indent=1, allow_nan=False)


def plain(item: Any) -> Any:
    """Dataclasses as the lists and objects of JSON, which has no words for NaN and infinity."""
    if isinstance(item, Tensor):
        return {"dtype": str(item.dtype), "shape": list(item.shape), "bytes": item.nbytes}
    if isinstance(item, DType) or (isinstance(item, float) and not math.isfinite(item)):
        return str(item)
    if is_dataclass(item):
        return {each.name: plain(getattr(item, each.name)) for each in fields(item)}
    if isinstance(item, Mapping):
        return {key: plain(each) for key, each in item.items()}
    if isinstance(item, bytes):
        return {"bytes": len(item)}
    return [plain(each) for each in item] if isinstance(item, tuple | list) else item
