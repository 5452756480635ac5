"""Data as JSON can hold it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from onnxlower.ir import DType, Tensor


def plain(item: Any, stored: Callable[[Tensor | bytes], Mapping[str, Any]] = lambda _: {}) -> Any:
    """Dataclasses as the lists and objects of JSON, which has no words for NaN and infinity.

    `stored` says where a payload is.
    """
    if isinstance(item, Tensor):
        return {"dtype": str(item.dtype), "shape": list(item.shape), "bytes": item.nbytes, **stored(item)}
    if isinstance(item, DType) or (isinstance(item, float) and not math.isfinite(item)):
        return str(item)
    if is_dataclass(item):
        return {each.name: plain(getattr(item, each.name), stored) for each in fields(item)}
    if isinstance(item, Mapping):
        return {key: plain(each, stored) for key, each in item.items()}
    if isinstance(item, bytes):
        return {"bytes": len(item), **stored(item)}
    return [plain(each, stored) for each in item] if isinstance(item, tuple | list) else item
