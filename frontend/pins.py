"""Fixes what the model leaves open: the dimensions of inputs, or their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxlower.ir import (
    STRING,
    Dim,
    DType,
    InputError,
    Symbolic,
    Tensor,
    TensorType,
    Type,
    contradict,
    dim_named,
    is_static,
    map_dims,
    protos,
    static,
    unknown_name,
)


def pinned_inputs(
    inputs: Sequence[onnx.ValueInfoProto],
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
) -> tuple[dict[str, Type | None], dict[str, int]]:
    """The type of each input, and the size of each named dimension that is now fixed. Fixed dimensions stay."""
    types = {info.name: protos.read_type(info.type, dim_named) for info in inputs}
    names = {
        dim.symbols[0]
        for each in types.values()
        if isinstance(each, TensorType)
        for dim in each.shape or ()
        if isinstance(dim, Symbolic) and not dim.anonymous
    }
    sizes = {}
    for name, size in dims.items():
        if name not in names:
            raise unknown_name("dimension", name, names)
        sizes[name] = _size(size, f"dimension {name!r}")
    for name, shape in shapes.items():
        if name not in types:
            raise unknown_name("input", name, types)
        wanted = tuple(_size(size, f"the shape of {name!r}") for size in shape)
        types[name] = _pin(name, types[name], wanted, sizes)

    def fixed(dim: Dim) -> Dim:
        return sizes.get(dim.symbols[0], dim) if isinstance(dim, Symbolic) else dim

    return {name: map_dims(each, fixed) for name, each in types.items()}, sizes


def _size(size: object, where: str) -> int:
    if not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
        raise InputError(f"{where} needs sizes that are whole numbers from 0, not {size!r}")
    return int(size)


def _pin(name: str, type_: Type | None, shape: tuple[int, ...], sizes: dict[str, int]) -> Type:
    if not isinstance(type_, TensorType):
        raise InputError(f"input {name!r} is not a tensor, so it has no shape to pin")
    if type_.shape is not None and len(type_.shape) != len(shape):
        raise InputError(f"input {name!r} is {type_}, of rank {len(type_.shape)}, not {len(shape)}")
    for dim, size in zip(type_.shape or (), shape, strict=False):
        if isinstance(dim, Symbolic) and sizes.setdefault(dim.symbols[0], size) != size:
            other = sizes[dim.symbols[0]]
            raise InputError(f"dimension '{dim}' is pinned to both {other} and {size} (in {name!r})")
    pairs = zip(type_.shape or shape, shape, strict=True)
    return TensorType(type_.dtype, tuple(dim if isinstance(dim, int) else size for dim, size in pairs))


def fixed_inputs(types: Mapping[str, Type | None], values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each value as a constant of its input's type. One number fills the input, if that has a shape."""
    fixed = {}
    for name, given in values.items():
        if name not in types:
            raise unknown_name("input", name, types)
        if not isinstance(type_ := types[name], TensorType):
            raise InputError(f"input {name!r} is not a tensor, so it cannot be fixed")
        try:
            array = np.asarray(given)
            with np.errstate(all="ignore"):
                converted = array.astype(type_.dtype.numpy)
        except (ValueError, TypeError, OverflowError):
            raise InputError(f"the value for {name!r} is not an array of {type_.dtype}") from None
        numeric = array.dtype.kind in "biuf" or type_.dtype is STRING
        if not numeric or not _holds(type_.dtype, array, converted):
            raise InputError(f"input {name!r} is {type_}, which does not hold the value that it is given")
        if not array.ndim and type_.shape:
            if not is_static(type_.shape):
                raise InputError(
                    f"input {name!r} is {type_}, so one number cannot fill it; pin its shape too"
                )
            converted = np.broadcast_to(converted, static(type_.shape))
        if contradict(type_, TensorType(type_.dtype, converted.shape)):
            raise InputError(
                f"input {name!r} is {type_}, but its value has the shape {list(converted.shape)}"
            )
        fixed[name] = Tensor.of(converted, type_.dtype)
    return fixed


def _holds(dtype: DType, given: NDArray[Any], converted: NDArray[Any]) -> bool:
    """A float may round, but not to infinity, NaN or zero."""
    if not dtype.is_float:
        return np.array_equal(converted, given)
    kept = converted.astype(np.float64)
    return np.array_equal(np.isfinite(kept), np.isfinite(given)) and bool(kept.any() or not given.any())
