"""Evaluates ops on constants with numpy, wherever the standard leaves no doubt of the result.

`onnx.reference` is not used because it is wrong for some old opsets, nor onnxruntime, which is wrong
for some int64 arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .definition import Trait
from .dims import static
from .dtypes import PLAIN
from .errors import Declined, InputError, require
from .graph import Op
from .payloads import Array, Sparse
from .tensor import Tensor

MAX_FOLDED_ELEMENTS = 1 << 26


def is_foldable(op: Op) -> bool:
    definition = op.definition
    return bool(definition.fold or definition.view) and op.kind.function is None


def may_round(op: Op) -> bool:
    """Whether two correct implementations may give different bits."""
    if op.has(Trait.EXACT) or op.has(Trait.CORRECTLY_ROUNDED):
        return False
    return any(value.dtype.is_float for value in (*op.operands, *op.results))


def evaluate(op: Op) -> Sequence[Tensor] | None:
    """The results of an op whose operands are all constants, or None if it has to be left."""
    tensors = [value.tensor if value else None for value in op.inputs]
    if None in op.outputs or any(t and isinstance(t.payload, Sparse) for t in tensors):
        return None
    try:
        shapes = [static(value.shape) for value in op.results]
        if op.definition.view is not None and tensors[0] is not None:
            return [op.definition.view(op, tensors[0])]
        if max(map(math.prod, shapes)) > MAX_FOLDED_ELEMENTS:
            return None
        arrays = [tensor.array() if tensor else None for tensor in tensors]
        if np.any(undefined_elements(op, arrays)):
            return None
        results = computed(op, arrays)
        if [array.shape for array in results] != shapes:
            return None
        return [Tensor.of(array, value.dtype) for array, value in zip(results, op.results, strict=True)]
    except (Declined, ValueError, IndexError, OverflowError):  # it would fail at run time too
        return None
    finally:
        for tensor in filter(None, tensors):
            tensor.payload.release()


def undefined_elements(op: Op, arrays: Sequence[Array | None]) -> Array:
    """A mask of the result's elements that runtimes need not agree on. It may have to be broadcast."""
    with np.errstate(all="ignore"):
        mask = np.asarray(op.definition.undefined(op, *arrays) if op.definition.undefined else False)
        if op.has(Trait.OPEN_ON_NAN):
            for value, array in zip(op.inputs, arrays, strict=True):
                if value is not None and array is not None and value.dtype.is_float:
                    mask = mask | (np.isnan(array) if op.has(Trait.ELEMENTWISE) else np.isnan(array).any())
    return mask


def computed(op: Op, arrays: Sequence[Array | None]) -> list[Array]:
    """The results on these operands, each rounded once to its dtype."""
    fold = op.definition.fold
    if fold is None:
        raise Declined(f"{op.code} has no meaning in numpy")
    if op.kind.standard and not op.has(Trait.MOVES_DATA):
        plain = all(value.dtype in PLAIN or value.dtype.is_integer for value in (*op.operands, *op.results))
        require(plain, "its types are not plain numbers")
        # Runtimes accumulate in more than half precision, and so must this.
        if may_round(op):
            arrays = [
                a.astype(np.float64) if v and a is not None and v.dtype.is_float else a
                for v, a in zip(op.inputs, arrays, strict=True)
            ]
    with np.errstate(all="ignore"):
        found = fold(op, *arrays)
        several = isinstance(found, list) or (isinstance(found, tuple) and len(op.outputs) > 1)
        results = list(found) if several else [found]
        if len(results) < len(op.outputs):
            raise InputError(f"the meaning of {op.code} gave {len(results)} of {len(op.outputs)} results")
        return [
            np.asarray(array).astype(value.dtype.numpy, copy=False)
            for array, value in zip(results, op.outputs, strict=False)
            if value is not None
        ]
