"""Limits on the length of an axis and on the size of values, which ordinary probes cannot show."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..backend import Clause, Denial, Measure, roles
from ..ir import FLOAT, FLOAT16, INT32, INT64, Op, Trait, static
from ..testing.cases import Case
from .prober import Behaviour, Prober, Verdict
from .probes import Probe, ProbeSpace

# Limits are round numbers, or one below a power of two. Denying from the last of these that works is safe.
_LADDER = (
    8,
    16,
    32,
    64,
    100,
    128,
    255,
    256,
    500,
    512,
    1000,
    1023,
    1024,
    2000,
    2048,
    4095,
    4096,
    8191,
    8192,
    16384,
    32767,
    32768,
    65535,
    65536,
)
_SATURATING = ("Softplus", "Sigmoid", "Tanh", "Mish", "Gelu", "Elu", "Selu", "Celu", "Erf", "Swish")
_MODEST = 8  # a magnitude at which no kernel overflows
_MAGNIFICATION = 40  # takes ordinary values to where Exp overflows float32
_LARGEST = int(FLOAT16.bounds[1])  # what is bounded by this is finite in every float type
LONG = 4100  # just past 4,096, the commonest limit on an axis
SMALL = 20  # no ordinary probe has a longer axis


def longest(works: Callable[[int], bool], good: int, bad: int) -> int:
    rungs = [good, *(each for each in _LADDER if good < each < bad)]
    return rungs[bisect_left(rungs, True, 1, key=lambda size: not works(size)) - 1]


def size_denials(successes: Sequence[Probe], prober: Prober, bounds: ProbeSpace) -> Iterator[Denial]:
    """Stretch each axis of the instance whose sizes are easiest to tell apart."""
    base = [each for each in successes if each.op.input.dtype is successes[0].op.input.dtype]
    probe = max(base, key=lambda each: (min(len(_sizes(each)), 3), -sum(_sizes(each))))
    long = min(LONG, bounds.layout.max_dim or LONG)
    for size in _sizes(probe)[-1:] if probe.op.has(Trait.ELEMENTWISE) else _sizes(probe)[-4:]:
        if (verdict := _with_size(probe, size, long, prober)).failed:
            yield _denial(probe, size, longest(_works(probe, size, prober), size, long), verdict)


def shrunk(failure: Probe, verdict: Verdict, prober: Prober) -> Probe | Denial:
    """The failure with small sizes, or else a denial of the size that causes it."""
    for size in sorted((each for each in _sizes(failure) if each > SMALL), reverse=True):
        short = next(each for each in (4, 6, 3, 5, 7, 9, 10, 11, 12) if each not in _sizes(failure))
        smaller = failure.rebuilt({size: short})
        if smaller and (found := prober(smaller.case).at_real_size).right:
            return _denial(failure, size, longest(_works(failure, size, prober), short, size), verdict)
        if smaller and found.failed:
            failure = smaller
    return failure


def _sizes(probe: Probe) -> list[int]:
    return list(
        dict.fromkeys(
            n for value in probe.data[:2] if value in probe.op.operands for n in static(value.shape) if n > 1
        )
    )


def _with_size(probe: Probe, old: int, new: int, prober: Prober) -> Verdict:
    stretched = probe.rebuilt({old: new})
    return prober(stretched.case).at_real_size if stretched else Verdict(Behaviour.UNKNOWN)


def _works(probe: Probe, size: int, prober: Prober) -> Callable[[int], bool]:
    return lambda other: _with_size(probe, size, other, prober).right


def _denial(probe: Probe, size: int, limit: int, verdict: Verdict) -> Denial:
    role, shape = next((role, v.shape) for role, v in roles(probe.op) if v in probe.data and size in v.shape)
    axis = len(shape) - 1 - shape[::-1].index(size)
    subject = Measure(role, "shape", axis if axis < min(2, len(shape) - 1) else axis - len(shape))
    return Denial((Clause(subject, ">", limit),), verdict.why)


def magnitude_denials(successes: Sequence[Probe], prober: Prober) -> Iterator[Denial]:
    """Some kernels take integers but compute in floats, and some overflow on the way to a modest result."""
    exact = int(FLOAT.exact_bounds[1])
    for dtype in (INT32, INT64, FLOAT):
        probes = [each for each in successes if each.op.input.dtype is dtype and each.op.input.tensor is None]
        if not probes:
            continue
        probe = max(probes, key=lambda each: each.array(each.op.input).size)
        op, x = probe.op, probe.array(probe.op.input)
        if dtype is not FLOAT and op.has(Trait.BROADCASTS) and not prober.half:
            limit, large = exact, x * 2 + (4 * exact + 1)
        elif dtype is FLOAT and (op.has(Trait.SOFTMAX) or "Log" in op.code or op.code in _SATURATING):
            limit, large = _MODEST, x * _MAGNIFICATION
        else:
            continue
        feed = {**probe.case.feeds[0], op.input.name: np.asarray(large, dtype.numpy)}
        if prober(Case(probe.case.module, (feed,))).result is Behaviour.WRONG:
            role = op.kind.operand(0).role
            of_its_type = Clause(Measure(role, "dtype"), "==", dtype)
            above, below = Clause(Measure(role, "max"), ">", limit), Clause(Measure(role, "min"), "<", -limit)
            each_side = [(above,)] if dtype is FLOAT else [(of_its_type, above), (of_its_type, below)]
            yield from (Denial(clauses, Behaviour.WRONG) for clauses in each_side)


def special_value_denial(failure: Probe, verdict: Verdict, prober: Prober) -> Denial | None:
    """If it is right once its infinities and NaNs are gone, they are the cause. Only a bounded operand has none."""
    feed = failure.case.feeds[0]
    special = {
        name for name, array in feed.items() if array.dtype.kind == "f" and not np.isfinite(array).all()
    }
    finite = dict(feed) | {name: np.nan_to_num(feed[name], posinf=1, neginf=-1) for name in special}
    if not special or not prober(Case(failure.case.module, (finite,))).right:
        return None
    role = next(role for role, value in roles(failure.op) if value.name in special)
    fed = (Clause(Measure(role, "max"), ">", _LARGEST),)
    return Denial(next(_infinite_constants(failure.op), fed), verdict.why)


def _infinite_constants(op: Op) -> Iterator[tuple[Clause, ...]]:
    """Few ops have one, so denying that spares the many whose operands merely have no bounds."""
    for role, value in roles(op):
        if value.tensor is not None and value.dtype.is_float:
            constant = Clause(Measure(role, "state"), "==", "constant")
            of_its_type = Clause(Measure(role, "dtype"), "==", value.dtype)
            if np.isposinf(value.tensor.array()).any():
                yield constant, of_its_type, Clause(Measure(role, "max"), ">", _LARGEST)
            if np.isneginf(value.tensor.array()).any():
                yield constant, of_its_type, Clause(Measure(role, "min"), "<", -_LARGEST)
