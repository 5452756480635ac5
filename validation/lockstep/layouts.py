"""How the elements of a value of the result are ordered, beside those of the original's value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from onnxlower.ir import Array, Transposes

_LOOKED_AT, _KEPT = 2048, 128  # elements; those that stand out are kept, since a tensor may be mostly zeros
_FITS = 0.01  # of the elements' spread, which rounding to float16 stays below
_BETTER = 0.7  # another layout has to leave less than this share of the distance
_MAX_CANDIDATES = 1500  # all that there are up to rank 5
_LARGEST = 6e4  # masks are saturated in half precision, so they all count as this
_BAND = 32  # elements

_Digit = tuple[int, int]  # a stride in the original, and a size


def _fitting(transposes: Transposes, size: int) -> Transposes:
    """None, if they were for other sizes."""
    return transposes if all(math.prod(shape) == size for shape, _ in transposes) else ()


def _transposed(array: Array, perm: Sequence[int]) -> Array:
    """Copied in narrow bands, which stay in the cache. numpy's own copy takes up to five times as long."""
    view = array.transpose(perm).squeeze()
    if view.ndim < 2 or view.strides[-1] == view.itemsize or view.size < _BAND * view.shape[-1]:
        return view
    copy = np.empty(view.shape, view.dtype)
    for start in range(0, view.shape[-1], _BAND):
        copy[..., start : start + _BAND] = view[..., start : start + _BAND]
    return copy


def in_original_order(array: Array, transposes: Transposes, shape: tuple[int, ...]) -> Array:
    for read_as, perm in _fitting(transposes, array.size):
        array = _transposed(array.reshape(read_as), perm)
    return np.asarray(array.reshape(shape), order="C")


def in_result_order(array: Array, transposes: Transposes, shape: tuple[int, ...]) -> Array:
    for read_as, perm in reversed(_fitting(transposes, array.size)):
        array = _transposed(array.reshape([read_as[axis] for axis in perm]), np.argsort(perm).tolist())
    return np.asarray(array.reshape(shape), order="C")


def best_layout(want: Array, got: Array, likely: Transposes) -> Transposes:
    """The `likely` one, unless another brings a sample of the elements much nearer to the original's."""
    likely = _fitting(likely, got.size)
    if got.size < 2 or "O" in (got.dtype.kind, want.dtype.kind):
        return likely
    positions = _positions(got.size)
    sample = got.reshape(-1)[positions]
    if not likely and np.array_equal(sample, want.reshape(-1)[positions]):
        return likely
    sample = _numbers(sample)
    if sample.size > 2 * _KEPT:
        standing_out = np.argpartition(np.abs(sample - sample.mean()), -_KEPT)[-_KEPT:]
        kept = np.concatenate([standing_out, np.arange(_KEPT)])
        positions, sample = positions[kept], sample[kept]

    def distance(transposes: Transposes) -> float:
        return float(np.abs(_numbers(want.reshape(-1)[_moved(positions, transposes)]) - sample).mean())

    usual, enough = distance(likely), _FITS * float(np.abs(sample - sample.mean()).mean())
    best, least = likely, _BETTER * usual
    for candidate in islice(_candidates(want.shape, got.shape), _MAX_CANDIDATES if usual > enough else 0):
        if (found := distance(candidate)) < least:
            best, least = candidate, found
        if least <= enough:
            break
    return best


@lru_cache(maxsize=64)
def _positions(size: int) -> Array:
    return np.arange(size) if size <= 2 * _KEPT else np.random.default_rng(0).integers(size, size=_LOOKED_AT)


def _numbers(array: Array) -> Array:
    numbers = np.clip(np.real(array).astype(np.float64), -_LARGEST, _LARGEST)
    return np.where(np.isnan(numbers), 0, numbers)


def _moved(positions: Array, transposes: Transposes) -> Array:
    for shape, perm in transposes:
        index = np.unravel_index(positions, shape)
        positions = np.ravel_multi_index([index[axis] for axis in perm], [shape[axis] for axis in perm])
    return positions


def _candidates(original: tuple[int, ...], result: tuple[int, ...]) -> Iterator[Transposes]:
    """Each way to make the result's axes out of the original's, whole or split."""
    yield ()
    axes = [(math.prod(original[axis + 1 :]), size) for axis, size in enumerate(original) if size > 1]
    for digits in _arrangements(axes[::-1], [size for size in result if size > 1]):
        perm = sorted(range(len(digits)), key=lambda place: -digits[place][0])
        yield ((tuple(size for _, size in digits), tuple(perm)),)


def _arrangements(digits: list[_Digit], sizes: list[int]) -> Iterator[list[_Digit]]:
    """It fills the last of the `sizes` first."""
    if not sizes:
        yield []
        return
    *outer, needed = sizes
    for place, (stride, size) in enumerate(digits):
        others = digits[:place] + digits[place + 1 :]
        if needed % size == 0:
            left = [*outer, needed // size] if needed > size else outer
            yield from ([*rest, (stride, size)] for rest in _arrangements(others, left))
        elif size % needed == 0:
            low, high = (stride, needed), (stride * (size // needed), needed)
            for taken, kept in ((low, (stride * needed, size // needed)), (high, (stride, size // needed))):
                yield from ([*rest, taken] for rest in _arrangements([kept, *others], outer))
