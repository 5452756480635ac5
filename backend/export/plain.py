"""Data as JSON can hold it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from onnxlower.ir import DType, Tensor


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
