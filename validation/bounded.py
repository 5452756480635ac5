"""The feeds for a result of bounded shapes. Each is first used to check what the result says of its sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.backend import BoundExceeded, ExecutionError, Feed, Padding, Runner, get_executor, opened
from onnxlower.ir import (
    EXCEEDED,
    HALF,
    INT64,
    Graph,
    Module,
    Op,
    Port,
    Symbolic,
    Tensor,
    TensorType,
    Value,
    draws_random,
    live,
    unknown,
)

from .effort import has_open_loop, is_heavy
from .inputs.feeds import FeedSource
from .interfaces import Incompatible, Interface
from .options import Options
from .timeout import Doing, Timeout
from .trace import BrokenGrant

_STYLES = ("plain", "ties", "edges", "negative", "wide", "positive")
_FACTORS = (1, 0.7, 2, 0.5, 0.35, 4, 0.25, 0.15, 0.05)
_JITTER, _JITTERS = 1e-3, 3
_FEEDS_IF_HEAVY, _MIXED_SIZES = 4, 6


def _size_plans(padding: Padding, seed: int) -> list[dict[str, int]]:
    """The bounds, one less, 1 and 0, and then sizes in between."""
    bounds, rng = padding.bounds, np.random.default_rng(seed)
    plans = [
        dict(bounds),
        {dim: max(most - 1, 1) for dim, most in bounds.items()},
        dict.fromkeys(bounds, 1),
        dict.fromkeys(bounds, 0),
    ]
    mixed = [
        {dim: int(rng.integers(1, most + 1)) for dim, most in bounds.items()} for _ in range(_MIXED_SIZES)
    ]
    plans[2:2] = mixed[:1]
    plans += [{**bounds, dim: size} for dim in bounds for size in (1, 0)] + mixed[1:]
    plans += [
        dict.fromkeys(bounds, size)
        for size in (min(bounds.values(), default=0), 2)
        if size <= min(bounds.values(), default=0)
    ]
    return list({tuple(each.values()): each for each in plans}.values())


def _drawn(original: Module, padding: Padding, seed: int, heavy: bool) -> Iterator[Iterator[Feed]]:
    """For each style and size, feeds to be tried until the original takes one."""
    source = FeedSource(original)
    names = {
        dim: name
        for value in original.graph.inputs
        for dim, name in zip(value.shape, padding.inputs[value.name], strict=True)
        if isinstance(dim, Symbolic) and isinstance(name, str)
    }
    plans = [{dim: each[name] for dim, name in names.items()} for each in _size_plans(padding, seed)]
    # These know which sizes go together, as those of a cache and its mask do.
    plans += [
        each
        for each in source.plans[:3]
        if all(size <= padding.bounds[names[dim]] for dim, size in each.items()) and each not in plans
    ]
    styles = (
        ("plain", "wide")
        if heavy or has_open_loop(original) or HALF in original.grants.precision
        else _STYLES
    )
    return (
        source.feeds(style, [seed, number], sizes) for style in styles for number, sizes in enumerate(plans)
    )


def _watched(module: Module, grants: Mapping[str, int]) -> Module | None:
    """With just an output for each granted size. None if one lies in a body."""
    ops, outputs = list(module.graph.ops), list[Value]()
    for key in grants:
        name, _, axis = key.rpartition(":")
        found = next(((i, v) for i, op in enumerate(ops) for v in op.results if v.name == name), None)
        if found is None:
            return None
        place, value = found
        if axis == "trips":
            value, one = (
                Value(key, TensorType(INT64, (unknown(),))),
                Value.constant(Tensor.of(1, INT64), "one"),
            )

            def counting(body: Graph, one: Value = one) -> Graph:
                return replace(body, outputs=(*body.outputs, one), ports=(*body.ports, Port("trip")))

            ops[place] = ops[place].rewired(
                ops[place].inputs, [*ops[place].outputs, value], ops[place].attrs.with_graphs(counting)
            )
        outputs.append(value)
    return _giving(module, ops, outputs)


def _giving(module: Module, ops: Sequence[Op], outputs: Sequence[Value]) -> Module:
    ports = tuple(Port(f"watched {number}") for number in range(len(outputs)))
    return module.with_graph(
        replace(module.graph, ops=tuple(live(ops, outputs)), outputs=tuple(outputs), ports=ports)
    )


def _runner(module: Module, stack: ExitStack) -> Runner:
    try:
        return opened(module, get_executor("onnxruntime"), stack)
    except ExecutionError:
        return opened(module, get_executor("reference"), stack)


class _Checker:
    def __init__(self, interface: Interface, padding: Padding, stack: ExitStack, clock: Timeout) -> None:
        self.interface, self.padding, self.clock = interface, padding, clock
        original, result = interface.original, interface.result
        self.original, self.result = _runner(original, stack), _runner(result, stack)
        # Only as much as tells whether a grant holds, since many drawn feeds may exceed one.
        watched = _watched(original, padding.grants) if padding.grants else None
        self.sizes = _runner(watched, stack) if watched else None
        flag = _giving(result, result.graph.ops, result.graph.outputs[-1:])
        self.flag = _runner(flag, stack) if padding.grants else None
        # Where the result rounds more coarsely, or draws other numbers, a count may well be another.
        self.is_exact = not interface.result.grants.precision and not any(
            map(draws_random, interface.original.graph.ops)
        )

    def require_comparable(self, feed: Feed) -> None:
        """A size may hang on a tie, which rounding breaks either way. So a fault has to outlast a change of the feed."""
        if not (fault := self._fault(feed)):
            return
        nearby = (_scaled(self.interface.original, feed, 1, _JITTER, seed) for seed in range(_JITTERS))
        if self.is_exact and all(map(self._fault, nearby)):
            raise Incompatible(fault)
        raise ExecutionError(f"a size hangs on rounding: {fault}")

    def _fault(self, feed: Feed) -> str:
        """In what the result says of its sizes. Raises BoundExceeded if it rightly says so."""
        fed, grants = self.interface.fed(feed), self.padding.grants
        watched = self._expected(self.sizes, feed) if self.sizes else None
        raised = self.flag is not None and bool(np.any(self._actual(self.flag, fed)[0]))
        if watched is not None:
            axes = (key.rpartition(":")[2].replace("trips", "0") for key in grants)
            sizes = [np.shape(each)[int(axis)] for each, axis in zip(watched, axes, strict=True)]
            if raised != any(size > bound for size, bound in zip(sizes, grants.values(), strict=True)):
                return f"{EXCEEDED} is {int(raised)} for sizes of {sizes}"
        if raised:
            raise BoundExceeded("a size is larger than was granted")
        want = self._expected(self.original, feed)
        got = self.interface.read(self._actual(self.result, fed))
        rows = zip(self.interface.original.graph.ports, map(np.shape, want), map(np.shape, got), strict=True)
        return next(
            (
                f"{port.name!r} is said to have shape {said}, expected {due}"
                for port, due, said in rows
                if said != due
            ),
            "",
        )

    def _expected(self, run: Runner, feed: Feed) -> list[Any]:
        try:
            return run(feed)
        except ExecutionError as error:
            raise ExecutionError(f"the original does not run: {error}") from None

    def _actual(self, run: Runner, fed: Feed) -> list[Any]:
        try:
            with self.clock.doing(Doing.RESULT):
                return run(fed)
        except ExecutionError as error:
            raise Incompatible(f"the result fails: {error}") from None


def _scaled(module: Module, feed: Feed, factor: float, jitter: float = 0, seed: int = 0) -> Feed:
    """Its floats, as far as their ranges allow."""
    rng, changed = np.random.default_rng(seed), dict(feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            moved = array * factor + jitter * rng.standard_normal(array.shape) * np.maximum(np.abs(array), 1)
            changed[name] = np.asarray(
                np.clip(moved, *module.grants.ranges.get(name, (-np.inf, np.inf))), array.dtype
            )
    return changed


def _tamed(module: Module, feeds: Iterator[Feed], padding: Padding) -> Iterator[Feed]:
    """With smaller floats and larger ones, since a drawn feed may exceed a grant that real ones keep."""
    factors = _FACTORS if padding.grants else _FACTORS[:1]
    return (feed if factor == 1 else _scaled(module, feed, factor) for feed in feeds for factor in factors)


def feeds_within_bounds(
    interface: Interface, padding: Padding, options: Options, clock: Timeout
) -> list[Feed]:
    """Raises Incompatible if the result is wrong about a size, and ExecutionError if there is no feed to compare."""
    heavy, kept, reasons = is_heavy(interface.result), list[Feed](), list[str]()
    with ExitStack() as stack:
        checker = _Checker(interface, padding, stack, clock)
        if options.feeds:
            return [_given(checker, feed) for feed in options.feeds]
        for feeds in _drawn(interface.original, padding, options.seed, heavy):
            kept += _first_comparable(checker, _tamed(interface.original, feeds, padding), reasons)
            if kept and (clock.is_short or (heavy and len(kept) >= _FEEDS_IF_HEAVY)):
                break
    if not kept:
        raise ExecutionError(f"on each drawn feed, {reasons[0]} (try --inputs or --range)")
    return kept


def _given(checker: _Checker, feed: Feed) -> Feed:
    try:
        checker.require_comparable(feed)
    except BoundExceeded as error:
        raise BrokenGrant(f"the given inputs show that a bound is false: {error}") from None
    return feed


def _first_comparable(checker: _Checker, feeds: Iterator[Feed], reasons: list[str]) -> list[Feed]:
    for feed in feeds:
        try:
            checker.require_comparable(feed)
        except (ExecutionError, BoundExceeded) as error:
            reasons.append(str(error))
        else:
            return [feed]
    return []
