"""Values in the place of those that nothing can compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxlower.ir import DType, Symbolic, TensorType, Type, Value, element_dtype

from ..inputs.values import Drawer


def drawn(type_: Type | None, operands: Mapping[Value, Any], seed: Sequence[int]) -> Any:
    """Whatever is not known of its type is taken from the operands. Raises ExecutionError if that tells nothing."""
    arrays = {value: each for value, each in operands.items() if isinstance(each, np.ndarray)}
    sizes: dict[Symbolic, int] = defaultdict(lambda: 1)
    for value, array in arrays.items():
        dims = zip(value.known_shape or (), array.shape, strict=False)
        sizes |= {dim: size for dim, size in dims if isinstance(dim, Symbolic)}
    if arrays and (type_ is None or (isinstance(type_, TensorType) and type_.shape is None)):
        first = next(iter(arrays.values()))
        type_ = TensorType(element_dtype(type_) or DType.of(first.dtype), first.shape)
    return Drawer(np.random.default_rng(seed), "plain", sizes, True, ()).value(type_, None)
