"""Where the elements of a tensor are: in memory, in a mapped file, or still to be computed."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from .dtypes import DType
from .errors import InputError
from .frozen import made_often
from .reads import stamp

Array: TypeAlias = NDArray[Any]

BLOCK_BYTES = 1 << 20
# A smaller file is simply read, which also makes it safe from being overwritten in place.
MAP_ABOVE_BYTES = 1 << 22
_CACHED_BYTES = 1 << 19  # a block of this size and its transpose fit the second-level cache
_HUGE_PAGE = 1 << 21
_BAND_BYTES = 1 << 23


_MAPPED: weakref.WeakSet[SourceFile] = weakref.WeakSet()


class SourceFile:
    """The bytes of a model or data file, for as long as a tensor needs them."""

    def __init__(self, path: Path, mapped: bool = True) -> None:
        self.path = path
        self._map: mmap.mmap | None = None
        with path.open("rb") as file:
            if mapped and os.fstat(file.fileno()).st_size > MAP_ABOVE_BYTES:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
                self._close = weakref.finalize(self, os.close, self._descriptor)
                _MAPPED.add(self)
                self._stamp = self._current_stamp()
            self._bytes = memoryview(self._map or file.read())
        self.size = len(self._bytes)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    @staticmethod
    def unmap_all(path: Path) -> None:
        """Read a mapped file into memory, for each module that holds it. The map goes with the last view of it."""
        for each in _MAPPED.copy():
            if path.exists() and os.path.samestat(os.fstat(each._descriptor), path.stat()):
                each._bytes, each._map = memoryview(bytes(each._bytes)), None
                each._close()
                _MAPPED.discard(each)

    def view(self, offset: int, length: int) -> memoryview:
        self._require_unchanged()
        return self._bytes[offset : offset + length]

    def read(self, offset: int, length: int) -> bytes | memoryview:
        """For bytes that are needed once. A copy costs less than their pages would to map and release."""
        if self._map is None or not hasattr(os, "pread"):
            return self.view(offset, length)
        data = os.pread(self._descriptor, length, offset)
        self._require_unchanged()
        return data

    def _require_unchanged(self) -> None:
        if self._map is not None and self._current_stamp() != self._stamp:
            raise InputError(f"{self.path} was overwritten while its weights were in use")

    def release(self, offset: int, length: int) -> None:
        """Hand pages back, so that reading a weight once does not keep it resident."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED") and offset < self.size:
            # The kernel maps whole neighbourhoods on a fault, so whole ones are released.
            start = offset - offset % _HUGE_PAGE
            self._map.madvise(mmap.MADV_DONTNEED, start, offset + length - start + _HUGE_PAGE)


class LateFile(SourceFile):
    """It is opened for each read, since a process may hold only so many files."""

    def __init__(self, path: Path) -> None:
        path.open("rb").close()
        self.path, self._map, self._file = path.absolute(), None, stamp(status := path.stat())
        self.size = status.st_size

    def view(self, offset: int, length: int) -> memoryview:
        try:
            with self.path.open("rb") as file:
                if stamp(os.fstat(file.fileno())) != self._file:
                    raise InputError(f"{self.path} was overwritten while its weights were in use")
                if length > MAP_ABOVE_BYTES:
                    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[
                        offset : offset + length
                    ]
                file.seek(offset)
                return memoryview(file.read(length))
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None


class Payload:
    """Elements in row-major order. A payload has no shape, so reshaped tensors share it."""

    __slots__ = ()

    def flat(self) -> Array:
        raise NotImplementedError

    def blocks(self) -> Iterator[Array]:
        """The elements in pieces of bounded size."""
        return _in_blocks(self.flat())

    def release(self) -> None:
        """Say that the result of `flat` has been read."""


def _in_blocks(flat: Array) -> Iterator[Array]:
    step = BLOCK_BYTES // flat.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


@made_often
@dataclass(frozen=True, slots=True, eq=False)
class InMemory(Payload):
    elements: Array

    def flat(self) -> Array:
        return self.elements


@made_often
@dataclass(frozen=True, slots=True, eq=False)
class Raw(Payload):
    """Bytes in the layout of ONNX's `raw_data`."""

    dtype: DType
    count: int
    data: bytes

    def flat(self) -> Array:
        return _decode(self.data, self.dtype, self.count)


@dataclass(frozen=True, slots=True)
class InFile(Payload):
    """A stretch of a file, in the layout of ONNX's `raw_data`."""

    dtype: DType
    count: int
    file: SourceFile
    offset: int
    length: int

    def flat(self) -> Array:
        return _decode(self.file.view(self.offset, self.length), self.dtype, self.count)

    def pieces(self) -> Iterator[bytes | memoryview]:
        step = _CACHED_BYTES // 48 * 48  # a whole number of elements of any width
        for start in range(0, self.length, step):
            yield self.file.read(self.offset + start, min(step, self.length - start))

    def blocks(self) -> Iterator[Array]:
        left = self.count
        for piece in self.pieces():
            count = min(left, 8 * len(piece) // self.dtype.bits)
            left -= count
            yield _decode(piece, self.dtype, count)

    def release(self) -> None:
        self.file.release(self.offset, self.length)

    def __reduce__(self) -> tuple[Any, ...]:
        return Raw, (self.dtype, self.count, b"".join(self.pieces()))


def _decode(data: bytes | memoryview, dtype: DType, count: int) -> Array:
    if dtype.bits >= 8:
        return np.frombuffer(data, dtype.numpy, count)
    if dtype.is_integer:  # each field moves to the top of its byte, and back down with its sign
        fields = np.frombuffer(data, np.uint8)[:, None] << np.arange(
            8 - dtype.bits, -1, -dtype.bits, dtype=np.uint8
        )
        signed = fields.view(np.int8 if dtype.bounds[0] else np.uint8) >> 8 - dtype.bits
        return np.asarray(signed.reshape(-1)[:count].astype(dtype.numpy))
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=count * dtype.bits, bitorder="little")
    return (
        np.packbits(bits.reshape(count, dtype.bits), axis=1, bitorder="little").reshape(-1).view(dtype.numpy)
    )


@dataclass(frozen=True, slots=True)
class Transposed(Payload):
    """`source`, read with `shape`, in the order of `perm`."""

    source: Payload
    shape: tuple[int, ...]
    perm: tuple[int, ...]

    def _view(self) -> Array:
        return self.source.flat().reshape(self.shape).transpose(self.perm)

    def flat(self) -> Array:
        elements = self._view().flatten()
        self.source.release()
        return elements

    def blocks(self) -> Iterator[Array]:
        view = self._view()
        row_bytes = max(1, math.prod(view.shape[1:]) * view.itemsize)
        rows = max(1, _CACHED_BYTES // row_bytes)
        scattered = isinstance(self.source, InFile) and self.perm[0] and view.nbytes > 2 * _BAND_BYTES
        try:
            for strip in self._strips(view, max(1, _BAND_BYTES // row_bytes)) if scattered else [view]:
                for start in range(0, len(strip), rows):
                    # Gathering in the source's order first keeps the transposition inside the cache.
                    yield strip[start : start + rows].copy(order="K").flatten()
        finally:
            self.source.release()

    def _strips(self, view: Array, rows: int) -> Iterator[Array]:
        """Any rows of the result are spread over the whole file. Read band by band, that is never all resident."""
        outermost = self.perm.index(0)
        step = max(1, self.shape[0] * _BAND_BYTES // view.nbytes)
        for start in range(0, len(view), rows):
            strip = np.empty_like(part := view[start : start + rows])
            for first in range(0, self.shape[0], step):
                band = (*[slice(None)] * outermost, slice(first, first + step))
                strip[band] = part[band]
                self.source.release()
            yield strip


@dataclass(frozen=True, slots=True)
class Converted(Payload):
    """`convert(source, dtype)`, for a function that treats each element by itself."""

    source: Payload
    dtype: DType
    convert: Callable[[Array, DType], Array]

    def flat(self) -> Array:
        elements = self.convert(self.source.flat(), self.dtype)
        self.source.release()
        return elements

    def blocks(self) -> Iterator[Array]:
        return (self.convert(block, self.dtype) for block in self.source.blocks())


@dataclass(frozen=True, slots=True, eq=False)
class Scaled(Payload):
    """`source`, read with `shape`, times `factor`, which broadcasts to it."""

    source: Payload
    shape: tuple[int, ...]
    factor: Array

    def flat(self) -> Array:
        weights = self.source.flat().reshape(self.shape)
        elements: Array = (weights * self.factor).astype(weights.dtype).reshape(-1)
        self.source.release()
        return elements


@dataclass(frozen=True, slots=True, eq=False)
class Dequantized(Payload):
    """(source - zero) scale. Each scale and zero point holds for `run` elements, and then they start over."""

    source: Payload
    dtype: DType
    scales: Payload
    zeros: Payload | None
    run: int

    def flat(self) -> Array:
        return np.concatenate([np.zeros(0, self.dtype.numpy), *self.blocks()])

    def blocks(self) -> Iterator[Array]:
        start, scales, zeros = 0, self.scales.flat(), self.zeros.flat() if self.zeros else None
        for block in (part for whole in self.source.blocks() for part in np.array_split(whole, 8)):
            places = np.arange(start, start + block.size) // self.run % scales.size
            steps = block.astype(np.int64) - (0 if zeros is None else zeros[places].astype(np.int64))
            with np.errstate(all="ignore"):
                scaled = (steps.astype(np.float32) * scales[places].astype(np.float32)).astype(
                    self.dtype.numpy
                )
            yield scaled
            start += block.size
        self.scales.release()


@dataclass(frozen=True, slots=True, eq=False)
class Sparse(Payload):
    """A serialised SparseTensorProto."""

    proto: bytes

    def flat(self) -> Array:
        sparse = onnx.SparseTensorProto.FromString(self.proto)
        values = onnx.numpy_helper.to_array(sparse.values)
        indices = onnx.numpy_helper.to_array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
        return dense.reshape(-1)
