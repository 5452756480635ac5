"""Element types, and the values that each can hold."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from .errors import InputError, unknown_name


class DType(IntEnum):
    """An ONNX element type, with the standard's numbers."""

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    def __str__(self) -> str:
        return {"FLOAT": "float32", "DOUBLE": "float64"}.get(self.name, self.name.lower())

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @staticmethod
    def parse(text: str) -> DType:
        """Read a name as people write it: float32, FLOAT, fp32, f32, tensor(float)."""
        key = text.strip().lower().removeprefix("tensor(").removesuffix(")")
        if key not in _SPELLINGS:
            raise unknown_name("dtype", text, map(str, DType))
        return _SPELLINGS[key]

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        """The element type of a numpy array."""
        return _from_numpy(dtype)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _to_numpy(self)

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def is_integer(self) -> bool:
        return self in _INTEGERS

    @property
    def bits(self) -> int:
        """Stored width. Narrow types are packed in a file, though numpy gives each a byte."""
        return _bits(self)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and greatest finite value."""
        return _bounds(self)

    @property
    def exact_bounds(self) -> tuple[float, float]:
        """The widest interval in which the type holds every integer."""
        if not self.is_float:
            return self.bounds
        limit = min(2 ** (_finfo(self).nmant + 1), self.bounds[1])
        return -limit, limit

    @property
    def epsilon(self) -> float:
        return float(_finfo(self).eps) if self.is_float else 0.0

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is also a value of this type."""
        if self is other:
            return True
        if self not in PLAIN or (other not in PLAIN and not other.is_integer):
            return False
        if other.is_float:
            wider = self.bounds[1] >= other.bounds[1]
            return self.is_float and wider and self.epsilon <= other.epsilon
        (low, high), (other_low, other_high) = self.exact_bounds, other.bounds
        return low <= other_low and other_high <= high


FLOAT, FLOAT16, BFLOAT16, DOUBLE = DType.FLOAT, DType.FLOAT16, DType.BFLOAT16, DType.DOUBLE
INT8, INT16, INT32, INT64 = DType.INT8, DType.INT16, DType.INT32, DType.INT64
UINT8, UINT16, BOOL, STRING = DType.UINT8, DType.UINT16, DType.BOOL, DType.STRING

_FLOATS = frozenset(each for each in DType if "FLOAT" in each.name or each is DOUBLE)
_INTEGERS = frozenset(each for each in DType if "INT" in each.name)
_PACKED_BITS = {
    **dict.fromkeys([DType.INT2, DType.UINT2], 2),
    **dict.fromkeys([DType.INT4, DType.UINT4, DType.FLOAT4E2M1], 4),
    **dict.fromkeys([DType.FLOAT6E2M3, DType.FLOAT6E3M2], 6),
}
_ML_NAMES = {
    DType.FLOAT8E4M3FN: "float8_e4m3fn",
    DType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    DType.FLOAT8E5M2: "float8_e5m2",
    DType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    DType.FLOAT8E8M0: "float8_e8m0fnu",
    DType.FLOAT4E2M1: "float4_e2m1fn",
    DType.FLOAT6E2M3: "float6_e2m3fn",
    DType.FLOAT6E3M2: "float6_e3m2fn",
}
# Types whose Casts and arithmetic follow the ordinary rules: no saturation, packing or text.
PLAIN = frozenset({FLOAT, FLOAT16, BFLOAT16, DOUBLE, BOOL, *(_INTEGERS - set(_PACKED_BITS))})

_SPELLINGS = {spelling: each for each in DType for spelling in (str(each), each.name.lower())}
_SPELLINGS |= {
    str(each).replace(long, short): each
    for each in DType
    for long, short in (("float", "f"), ("float", "fp"), ("uint", "u"), ("int", "i"))
}
_SPELLINGS |= {"half": FLOAT16, "boolean": BOOL}


@cache
def _to_numpy(dtype: DType) -> np.dtype[Any]:
    """Before 1.19, onnx has stand-ins for the types that numpy lacks, so it is not asked."""
    return np.dtype(
        object
        if dtype is STRING
        else getattr(ml_dtypes, name := _ML_NAMES.get(dtype, str(dtype)), None) or name
    )


@cache
def _bits(dtype: DType) -> int:
    return _PACKED_BITS.get(dtype) or 8 * dtype.numpy.itemsize


@cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    for each in DType:
        if each.numpy == (object if dtype.kind in "SU" else dtype.newbyteorder("=")):
            return each
    raise InputError(f"ONNX has no type for numpy's {dtype}")


@cache
def _finfo(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)


@cache
def _bounds(dtype: DType) -> tuple[float, float]:
    if dtype is BOOL:
        return 0, 1
    if dtype.is_integer:
        info: Any = ml_dtypes.iinfo(dtype.numpy)
        return int(info.min), int(info.max)
    if dtype.is_float:
        return float(_finfo(dtype).min), float(_finfo(dtype).max)
    return -np.inf, np.inf
