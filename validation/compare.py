"""How far apart two results are, element by element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import DOUBLE, FLOAT, FLOAT16, Array, DType

# Values beyond this are masks. They would hide every error if they set the scale.
_MASK = 1e30
_LEAST_MASK = -1e8  # below this no data lies, so in float16 it may as well be -inf
_HALF_MAX = FLOAT16.bounds[1]
# Hardware may flush what is smaller to zero. Float16 keeps its subnormals.
SUBNORMAL_ERROR = 2.0**-23  # two ULPs of the smallest float16
_FLOORS = {FLOAT16: SUBNORMAL_ERROR, DOUBLE: 4 / DOUBLE.bounds[1]}
_USUAL_FLOOR = 16 / FLOAT.bounds[1]
_LAST_DIGIT_ULPS = 2  # two correct kernels may each round the other way
_FIXED_BOUND_ULPS = 4  # the least that a fixed bound allows, so that it can be met in any type
_FLIPPED_SHARE = 0.05  # of the integers after a quantizer, which may fall on the other side of a tie
_NEAR_ZERO = 1e-2  # a peak below which a result may be the difference of two numbers near 1
# Another runtime sides with the result if it is so many times nearer to it than the expected one is.
# Elements below this share of the peak count as being that large.
_SIDING_FACTOR, _NEGLIGIBLE_SHARE = 16, 1 / 1024
_OPEN_SHARE = 0.25  # near-ties make up less of a result than this
# An error of so many ULPs of 1.0 is all that is left of a sum that cancels, and the second is the most that is.
_CANCELLED_ULPS, _CANCELLED = 256, 2.0**-7
_MANY = 1 << 16  # elements, for which float64 takes much memory
_LINE = 8  # elements; the mean of fewer says little of their size


@dataclass(frozen=True, slots=True)
class Tolerance:
    """A fixed bound: an element may be off by `relative` times the sum of its own size and the tensor's scale."""

    relative: float = 1e-3
    coarse: bool = False  # quantized or half precision: the scale is the peak, and ties may flip
    signed_zeros: bool = False  # whether 0.0 and -0.0 differ


@dataclass(frozen=True, slots=True)
class Difference:
    """The largest errors in one result. `fault` is empty if it is within the tolerance."""

    name: str
    absolute: float = 0.0
    relative: float = 0.0  # to the largest finite expected value
    index: tuple[int, ...] = ()
    fault: str = ""
    open: float = 0.0  # the share of the elements that differ within a bound which is as large as they are

    @property
    def proves_nothing(self) -> bool:
        return self.open > _OPEN_SHARE


def compare(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    return Comparison(name, expected, actual, tolerance).difference()


def worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda each: (bool(each.fault), each.relative))


class Allowance(NamedTuple):
    """An element may be off by `relative` times its size, plus `least`."""

    relative: float = 0.0
    sums: bool = (
        False  # so the size of its terms counts too, for which the lines of elements that cross there stand
    )
    cancels: bool = False  # so 1 counts too, or the peak if that is less
    least: float = 0.0


def within(name: str, want: Any, got: Any, allowed: Allowance) -> Difference | None:
    """The difference, if no element is off by more than is allowed. It is quick."""
    relative, sums, cancels, least = allowed
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)) or _unlike(want, got):
        return None
    if want is got or np.array_equal(want, got):
        return Difference(name)
    if want.dtype.kind != "f":
        return None
    wide = np.promote_types(want.dtype, np.float32)
    with np.errstate(all="ignore"):
        error, size = np.atleast_1d(np.subtract(got, want, dtype=wide), np.abs(want, dtype=wide))
        place, peak = int(np.abs(error, out=error).argmax()), float(size.max())
        largest = float(error.flat[place])
        if not largest < math.inf or peak >= _MASK:
            return None
        lines = [
            size.mean(axis, keepdims=True) for axis in range(size.ndim) if sums and size.shape[axis] >= _LINE
        ]
        least += relative * min(1, peak) if cancels else 0
        excess = np.subtract(error, np.multiply(size, relative, out=size), out=error)
        if any((excess > line * relative + least).any() for line in lines or [np.zeros(1, wide)]):
            return None
    index = tuple(map(int, np.unravel_index(place, want.shape)))
    return Difference(name, largest, largest / peak if peak else largest, index)


def distance(name: str, want: Any, got: Any) -> Difference:
    """How far apart they are, with no verdict."""
    found = (
        within(name, want, got, Allowance(least=math.inf))
        or Comparison(name, want, got, None, True).difference()
    )
    return replace(found, fault="")


def _tensors(item: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Array]]:
    """The tensors in a result, each with its place in the sequences that hold it."""
    if isinstance(item, list):
        for position, each in enumerate(item):
            yield from _tensors(each, (*path, position))
    elif item is not None:
        yield path, np.asarray([item[key] for key in sorted(item)] if isinstance(item, dict) else item)


def _unlike(expected: Any, actual: Any) -> str:
    """How two results differ in anything but their elements."""
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return f"has {len(actual)} elements, expected {len(expected)}"
        return next(filter(None, map(_unlike, expected, actual)), "")
    if isinstance(expected, dict) and isinstance(actual, dict):
        return "" if expected.keys() == actual.keys() else "has other keys"
    if any(each is None or isinstance(each, list | dict) for each in (expected, actual)):
        return "" if expected is None and actual is None else "is another kind of value"
    want, got = (f"{DType.of(each.dtype)}{list(each.shape)}" for each in map(np.asarray, (expected, actual)))
    return "" if want == got else f"is {got}, expected {want}"


class Comparison:
    """One result against the expected one. Its elements are wrong until they are shown to be near enough."""

    def __init__(
        self, name: str, expected: Any, actual: Any, tolerance: Tolerance | None, saturates: bool = False
    ) -> None:
        self.name, self.expected, self.unlike = name, expected, _unlike(expected, actual)
        self.waived = False
        pairs = () if self.unlike else zip(_tensors(expected), _tensors(actual), strict=True)
        with np.errstate(all="ignore"):
            self.parts = [_Part(path, want, got, tolerance, saturates) for (path, want), (_, got) in pairs]

    @property
    def faults(self) -> int:
        return bool(self.unlike) + sum(part.wrong.size for part in self.parts)

    def waive(self) -> None:
        self.parts, self.unlike, self.waived = [], "", True

    def allow(self, one: Any, other: Any, *, margin: float) -> None:
        """Tolerate what is off by no more than `margin` times the distance between two right results."""
        if _unlike(self.expected, one) or _unlike(self.expected, other):
            if self.unlike:  # a size depends on a near-tie
                self.waive()
            return
        with np.errstate(all="ignore"):
            for part, (_, left), (_, right) in zip(self.parts, _tensors(one), _tensors(other), strict=False):
                part.allow(left, right, margin)

    def allow_last_digit(self) -> None:
        """Tolerate floats that are two ULPs off at the most."""
        for part in self.parts:
            if (dtype := DType.of(part.want.dtype)).is_float and dtype.bits >= 16:
                part.wrong = part.wrong[
                    part.error[part.wrong] > _LAST_DIGIT_ULPS * dtype.epsilon * part.size[part.wrong]
                ]

    def confirm(self, other: Any) -> None:
        """Tolerate what sides with another runtime's result against the expected one."""
        if not _unlike(self.expected, other):
            with np.errstate(all="ignore"):
                for part, (_, array) in zip(self.parts, _tensors(other), strict=False):
                    part.confirm(array)

    def difference(self) -> Difference:
        if self.unlike:
            return Difference(self.name, math.inf, math.inf, (), self.unlike)
        found = worst([Difference(""), *(part.difference() for part in self.parts)])
        share = sum(part.unproven for part in self.parts) / max(1, sum(part.want.size for part in self.parts))
        return replace(found, name=self.name, open=1.0 if self.waived else share)


def _wide(array: Array) -> type[np.number[Any]]:
    """A type to compute its errors in."""
    if array.dtype.kind == "c":
        return np.complex128
    return (
        np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 and array.size > _MANY else np.float64
    )


def _distance(want: Array, got: Array) -> Array:
    """Infinite where only one is NaN, and never 0 for unequal elements."""
    if want.dtype.kind in "OSU":
        return np.where(want != got, np.inf, 0.0)
    left, right = want.astype(wide := _wide(want), copy=False), got.astype(wide, copy=False)
    if not DType.of(want.dtype).is_float and want.dtype.kind != "c":
        return np.asarray(np.maximum(np.abs(left - right), want != got))
    apart = np.abs(left - right)
    if np.isfinite(apart.sum()):
        return np.asarray(apart)
    same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(same, 0.0, np.nan_to_num(apart, nan=np.inf, posinf=np.inf))


class _Part:
    """One tensor of a result. `wrong` has the flat positions that nothing has tolerated yet."""

    def __init__(
        self, path: tuple[int, ...], want: Array, got: Array, tolerance: Tolerance | None, saturates: bool
    ) -> None:
        self.path, self.shape, self.want, self.got = path, want.shape, want.ravel(), got.ravel()
        self.error, dtype = _distance(self.want, self.got), DType.of(want.dtype)
        self.size = np.zeros(want.size)
        if want.dtype.kind not in "OSUc" and self.error.any():
            self.size = np.nan_to_num(np.abs(self.want.astype(_wide(want), copy=False)), copy=False, posinf=0)
        self.peak = float(self.size.max(initial=0, where=self.size < _MASK))
        if dtype.is_float and (saturates or (tolerance and tolerance.coarse)):
            # a saturated mask is still a mask
            masks = self.size > (_HALF_MAX if saturates else _MASK)
            kept = np.isfinite(self.got) | (self.want < _LEAST_MASK)
            self.error[masks & kept & (self.got * np.sign(self.want) >= _HALF_MAX / 2)] = 0
        if tolerance is None:
            wrong = self.error > (
                _FLOORS.get(FLOAT16 if saturates else dtype, _USUAL_FLOOR) if dtype.is_float else 0
            )
        else:
            wrong = self._beyond(tolerance, dtype)
        self.wrong = np.flatnonzero(wrong)
        self.open, self.unproven = np.zeros(want.size, bool), 0
        self.epsilon = (FLOAT16 if saturates else dtype).epsilon if dtype.is_float else 0.0

    def _beyond(self, tolerance: Tolerance, dtype: DType) -> Array:
        if not dtype.is_float:
            wrong = self.error > 0
            if not tolerance.coarse or not wrong.any() or self.want.dtype.kind in "OSUc":
                return wrong
            one_step = self.want.itemsize <= 2 and self.want.dtype.kind != "b" and self.error.max() <= 1
            return wrong & (not one_step and wrong.mean() > _FLIPPED_SHARE)
        relative = max(tolerance.relative, _FIXED_BOUND_ULPS * dtype.epsilon) if tolerance.relative else 0.0
        ordinary = self.size[self.size < _MASK]
        if tolerance.coarse or dtype.bits <= 16:
            allowed = relative * np.maximum(self.size, self.peak)
        else:
            allowed = relative * (self.size + (ordinary.mean() if ordinary.size else 0))
        # Near zero, approximations of the same function differ by a few ULPs of 1.0.
        wrong = self.error > allowed + (
            min(relative, _FIXED_BOUND_ULPS * dtype.epsilon) if self.peak < _NEAR_ZERO else 0
        )
        if tolerance.signed_zeros:
            wrong |= (self.want == 0) & (self.got == 0) & (np.signbit(self.want) != np.signbit(self.got))
        return np.asarray(wrong)

    def allow(self, one: Array, other: Array, margin: float) -> None:
        moved = _distance(one.ravel()[self.wrong], other.ravel()[self.wrong])
        tolerated = (moved > 0) & (self.error[self.wrong] <= margin * moved)
        if tolerated.any():
            places, bounds = self.wrong[tolerated], margin * moved[tolerated]
            usual = self.size.sum(dtype=np.float64, where=self.size < _MASK) / self.size.size
            unproven = (bounds >= np.maximum(self.size[places], usual)) & (
                self.error[places] > min(_CANCELLED_ULPS * self.epsilon, _CANCELLED)
            )
            self.open[places[unproven | np.isinf(bounds)]] = True
            self.unproven += int(unproven.sum())
        self.wrong = self.wrong[~tolerated]

    def confirm(self, other: Array) -> None:
        apart, error = _distance(self.got[self.wrong], other.ravel()[self.wrong]), self.error[self.wrong]
        size = np.abs(self.got[self.wrong].astype(np.float64)) if self.got.dtype.kind == "f" else 0
        agrees = (apart == 0) | (
            apart < np.minimum(error, size + self.peak * _NEGLIGIBLE_SHARE) / _SIDING_FACTOR
        )
        self.open[self.wrong[agrees]] = True
        self.wrong = self.wrong[~agrees]

    def difference(self) -> Difference:
        error = np.where(self.open, 0, self.error)
        if not self.wrong.size and not error.any():
            return Difference("")
        position = int(self.wrong[np.argmax(error[self.wrong])] if self.wrong.size else np.argmax(error))
        index = tuple(map(int, np.unravel_index(position, self.shape)))
        largest, fault = float(error.max()), ""
        if self.wrong.size:
            found = f"at {list(index)} it is {self.got[position]}, expected {self.want[position]}"
            fault = f"{self.wrong.size} of {error.size} differ; {found}"
        return Difference(
            "", largest, largest / self.peak if self.peak else largest, (*self.path, *index), fault
        )
