"""Constant data. Large tensors are views or recipes, and are made only as they are written."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .dtypes import STRING, DType
from .frozen import made_often
from .payloads import (
    Array,
    Converted,
    Dequantized,
    InFile,
    InMemory,
    Payload,
    Raw,
    Scaled,
    Sparse,
    Transposed,
)

# Up to this size a tensor is cheaper to compute at once than to describe.
SMALL_BYTES = 4096
# Each recipe calls the one below it, so a longer chain is carried out at once.
_MAX_RECIPES = 16


def plain_cast(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy)


@made_often
@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """An immutable array with an ONNX element type."""

    dtype: DType
    shape: tuple[int, ...]
    payload: Payload

    @staticmethod
    def of(data: Any, dtype: DType | None = None) -> Tensor:
        """A tensor with a copy of `data`: a number, nested lists or an array."""
        array = np.array(data, dtype.numpy if dtype else None, order="C")
        if array.dtype.kind in "SU":
            array = array.astype(object)
        array.flags.writeable = False
        return Tensor(dtype or DType.of(array.dtype), array.shape, InMemory(array.reshape(-1)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in a file: sub-byte types are packed, and a sparse tensor stays sparse."""
        if isinstance(self.payload, Sparse):
            return len(self.payload.proto)
        if self.dtype is STRING:
            return sum(map(len, self.payload.flat()))
        return (self.size * self.dtype.bits + 7) // 8

    def array(self) -> Array:
        """The elements, read-only."""
        array = self.payload.flat().reshape(self.shape)
        array.flags.writeable = False
        return array

    def blocks(self) -> Iterator[Array]:
        """The elements in row-major order, in pieces of bounded size."""
        return self.payload.blocks()

    def is_whole(self) -> bool:
        """Whether every element is a whole number."""
        return not self.dtype.is_float or all((np.floor(block) == block).all() for block in self.blocks())

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The bytes of ONNX's `raw_data`, in pieces of bounded size."""
        if isinstance(self.payload, InFile):
            yield from self.payload.pieces()
        elif isinstance(self.payload, Raw):
            yield self.payload.data
        elif self.dtype.bits < 8:
            fields = np.ascontiguousarray(self.array()).reshape(-1, 1).view(np.uint8)
            bits = np.unpackbits(fields, axis=1, count=self.dtype.bits, bitorder="little")
            yield np.packbits(bits, bitorder="little").tobytes()
        else:
            yield from (np.ascontiguousarray(block).view(np.uint8).data for block in self.blocks())

    def to_bytes(self) -> bytes:
        if isinstance(self.payload, InMemory) and self.dtype.bits >= 8:
            elements = self.payload.elements
            return repr(elements.tolist()).encode() if self.dtype is STRING else elements.tobytes()
        return b"".join(self.pieces())

    def detached(self) -> Tensor:
        """The same tensor, independent of any file."""
        if isinstance(self.payload, InMemory | Raw | Sparse):
            return self
        return Tensor(self.dtype, self.shape, Raw(self.dtype, self.size, self.to_bytes()))

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        if isinstance(self.payload, Sparse):
            return Tensor.of(self.array().reshape(shape))
        return Tensor(self.dtype, tuple(shape), self.payload)

    def transposed(self, perm: Sequence[int]) -> Tensor:
        shape = tuple(self.shape[axis] for axis in perm)
        earlier = self.payload
        if isinstance(earlier, Transposed) and self.shape == tuple(earlier.shape[a] for a in earlier.perm):
            source = Tensor(self.dtype, earlier.shape, earlier.source)
            return source.transposed([earlier.perm[axis] for axis in perm])
        if list(perm) == sorted(perm):
            return self
        return self._derive(self.dtype, shape, Transposed(self.payload, self.shape, tuple(perm)))

    def cast(self, dtype: DType, convert: Callable[[Array, DType], Array] = plain_cast) -> Tensor:
        return self._derive(dtype, self.shape, Converted(self.payload, dtype, convert))

    def unpacked(self, dtype: DType) -> Tensor:
        """These bytes as the narrower integers that they hold, the lowest bits first, along the last axis."""
        count = self.size * 8 // dtype.bits
        shape, payload = (*self.shape[:-1], self.shape[-1] * 8 // dtype.bits), self.payload
        if isinstance(payload, InFile):
            return Tensor(dtype, shape, InFile(dtype, count, payload.file, payload.offset, payload.length))
        return Tensor(dtype, shape, Raw(dtype, count, self.to_bytes()))

    def dequantized(self, dtype: DType, scales: Tensor, zeros: Tensor | None, run: int) -> Tensor:
        return self._derive(
            dtype,
            self.shape,
            Dequantized(self.payload, dtype, scales.payload, zeros.payload if zeros else None, run),
        )

    def scaled(self, factor: Array) -> Tensor:
        return self._derive(self.dtype, self.shape, Scaled(self.payload, self.shape, factor))

    def _derive(self, dtype: DType, shape: tuple[int, ...], recipe: Payload) -> Tensor:
        if dtype is STRING or self.size * dtype.bits <= 8 * SMALL_BYTES:
            return Tensor.of(recipe.flat().reshape(shape), dtype)
        source: Payload | None = recipe
        depth = 0
        while source := getattr(source, "source", None):
            depth += 1
        return (
            Tensor(dtype, shape, recipe)
            if depth <= _MAX_RECIPES
            else Tensor.of(recipe.flat().reshape(shape), dtype)
        )

    def fingerprint(self) -> Hashable:
        """Equal for tensors that may be equal. It reads only the start of a large one."""
        payload = self.payload
        if not isinstance(payload, InMemory | Raw | InFile):
            return self.dtype, self.shape, payload
        if self.dtype is STRING or self.size * self.dtype.bits <= 8 * SMALL_BYTES:
            return self.dtype, self.shape, self.to_bytes()
        start = (
            payload.file.read(payload.offset, SMALL_BYTES)
            if isinstance(payload, InFile)
            else next(self.pieces())
        )
        return self.dtype, self.shape, bytes(start[:SMALL_BYTES])

    def same_bits(self, other: Tensor) -> bool:
        """Equality that tells 0.0 from -0.0, and finds a NaN equal to itself."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        if self.payload == other.payload:
            return True
        if type(self.payload) is type(other.payload) is InFile:
            pairs = zip(self.pieces(), other.pieces(), strict=True)
            return all(bytes(mine) == bytes(theirs) for mine, theirs in pairs)
        return self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        head = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return f"{head} {self.array().tolist()}" if self.size <= 8 else head
