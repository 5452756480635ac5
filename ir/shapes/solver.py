"""Proves bounds of sizes, and builds the sizes that are no polynomials in their simplest form.

Where the variables have few values, it tries them all, which is exact. Elsewhere it uses intervals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from ..payloads import Array
from .sizes import Atom, Polynomial, Size, exact_quotient, lone, polynomial, variables_of, volume

Bounds = tuple[float, float]
Domain = tuple[Atom, ...]
_POINTS = 1 << 18
_LARGEST = 1 << 62  # that a table may hold
_TO_FIT = 64  # points, through which a plane is laid before it is checked on all


def _floor_quotient(whole: Array, part: Array) -> Any:
    return whole // np.maximum(part, 1)


def _point(number: float) -> Bounds:
    return number, number


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient_bounds(whole: Bounds, part: Bounds) -> Bounds:
    corners = [x if math.isinf(x) else x // max(y, 1) for x in whole for y in part]
    return min(corners), max(corners)


_INTERVALS: dict[str, Callable[..., Bounds]] = {
    "quotient": _quotient_bounds,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "less": lambda a, b: (0, 1),
    "equal": lambda a, b: (0, 1),
    "select": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


class Solver:
    """A truth is a size that is 0 or 1. What is assumed holds until its scope ends."""

    def __init__(self) -> None:
        self._atoms: dict[tuple[object, ...], Atom] = {}
        self._tables: dict[tuple[Atom, Domain], Array] = {}
        self._facts: dict[Polynomial, Bounds] = {}
        self._aliases: dict[Size, Size] = {}
        self._forget()

    def _forget(self) -> None:
        self._bounds: dict[Polynomial, Bounds] = {}
        self._masks: dict[Domain, Array] = {}
        self._settled: dict[Polynomial, Size] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        facts, aliases = dict(self._facts), dict(self._aliases)
        try:
            yield
        finally:
            if (facts, aliases) != (self._facts, self._aliases):
                self._facts, self._aliases = facts, aliases
                self._forget()

    def assume(self, size: Size, low: float = -math.inf, high: float = math.inf) -> None:
        """What cannot hold is left out: it speaks of a path that never runs."""
        size = self.settled(size)
        least, most = self.bounds(size)
        low, high = max(low, least), min(high, most)
        if isinstance(size, Polynomial) and low <= high and (low, high) != (least, most):
            key, sign = _normal(size)
            self._facts[key] = _times((low - size.offset, high - size.offset), (sign, sign))
            self._forget()
            if (atom := size.atom) and atom.name == "less" and atom.function:
                gap = atom.arguments[1] - atom.arguments[0]
                self.assume(gap if low else 1 - gap, 1)

    def alias(self, size: Size, other: Size) -> None:
        """From here on, `other` stands for `size`."""
        self._aliases[size] = other
        self._forget()

    def settled(self, size: Size) -> Size:
        """With its aliases put in."""
        if not self._aliases or not isinstance(size, Polynomial):
            return size
        if size not in self._settled:
            parts = {atom: self._settled_atom(atom) for atom in size.atoms}
            whole = sum(factor * volume(map(parts.__getitem__, each)) for each, factor in size.terms.items())
            self._settled[size] = self.settled(self._aliases[whole]) if whole in self._aliases else whole
        return self._settled[size]

    def _settled_atom(self, atom: Atom) -> Size:
        arguments = tuple(map(self.settled, atom.arguments))
        same: Size = lone(atom)
        if atom.function and arguments != atom.arguments:
            same = self.applied(atom.name, atom.function, *arguments)
        return self.settled(self._aliases[same]) if same in self._aliases else same

    def bounds(self, size: Size) -> Bounds:
        size = self.settled(size)
        if not isinstance(size, Polynomial):
            return size, size
        if size not in self._bounds:
            self._bounds[size] = self._proved(size)
        return self._bounds[size]

    def low(self, size: Size) -> float:
        return self.bounds(size)[0]

    def high(self, size: Size) -> float:
        return self.bounds(size)[1]

    def _proved(self, size: Polynomial) -> Bounds:
        terms: list[Bounds] = [
            reduce(_times, (self._interval(atom, size) for atom in monomial), _point(factor))
            for monomial, factor in size.terms.items()
        ]
        low, high = (sum(ends) for ends in zip(*terms, strict=True))
        if (domain := self.domain(size)) and _are_small(size, terms):
            if (possible := self._possible(size, domain)).size:
                low, high = possible.min().item(), possible.max().item()
        key, sign = _normal(size)
        least, most = _times(self._facts.get(key, (-math.inf, math.inf)), (sign, sign))
        return max(low, least + size.offset), min(high, most + size.offset)

    def _interval(self, atom: Atom, within: Polynomial) -> Bounds:
        if within.atom is not atom:
            return self.bounds(lone(atom))
        if atom.function is None or atom.name not in _INTERVALS:
            return atom.low, atom.high
        return _INTERVALS[atom.name](*map(self.bounds, atom.arguments))

    def domain(self, *sizes: Size) -> Domain:
        """Their variables, if all their values can be tried."""
        variables = sorted(variables_of(*sizes), key=lambda each: each.serial)
        return (
            tuple(variables) if math.prod(each.high - each.low + 1 for each in variables) <= _POINTS else ()
        )

    def table(self, size: Size, domain: Domain) -> Any:
        """Its value at each point, with an axis for each variable."""
        if not isinstance(size, Polynomial):
            return np.asarray(min(max(size, -_LARGEST), _LARGEST) if isinstance(size, int) else size)
        if size.atom:
            return self._atom_table(size.atom, domain)
        return sum(
            math.prod((self._atom_table(atom, domain) for atom in monomial), start=self.table(factor, domain))
            for monomial, factor in size.terms.items()
        )

    def _atom_table(self, atom: Atom, domain: Domain) -> Array:
        if (atom, domain) not in self._tables:
            if atom.function is None:
                found = np.arange(int(atom.low), int(atom.high) + 1)
                found = found.reshape([-1 if each is atom else 1 for each in domain])
            else:
                found = np.asarray(atom.function(*(self.table(each, domain) for each in atom.arguments)))
            self._tables[atom, domain] = found if found.dtype.kind == "f" else found.astype(np.int64)
        return self._tables[atom, domain]

    def _possible(self, size: Size, domain: Domain) -> Array:
        """Its values where all that was assumed holds."""
        if domain not in self._masks:
            mask = np.ones([int(each.high - each.low) + 1 for each in domain], bool)
            for fact, (low, high) in self._facts.items():
                if fact.variables.issubset(domain):
                    values = self.table(fact, domain)
                    mask &= (low <= values) & (values <= high)
            self._masks[domain] = mask
        mask = self._masks[domain]
        return np.asarray(np.broadcast_to(self.table(size, domain), mask.shape)[mask])

    def at_most(self, a: Size, b: Size) -> bool:
        if self.high(a - b) <= 0:
            return True
        return any(self.at_most(each, b) for each in _arguments(a, "min")) or any(
            self.at_most(a, each) for each in _arguments(b, "max")
        )

    def same(self, a: Size, b: Size) -> bool:
        return a == b or self.bounds(a - b) == (0, 0)

    def simplest(self, size: Size) -> Size:
        low, high = self.bounds(size)
        return int(low) if low == high else self.settled(size)

    def applied(self, name: str, function: Callable[..., Any], *arguments: Size, whole: bool = True) -> Size:
        """A function of sizes. If it is not `whole`, it gives floats, which only another function may read."""
        if not variables_of(*arguments):
            found = np.asarray(function(*(self.table(each, ()) for each in arguments))).item()
            return int(found) if whole else found
        key = (function, *arguments)
        if key not in self._atoms:
            self._atoms[key] = Atom(name, -math.inf, math.inf, function, arguments)
        size = lone(self._atoms[key])
        return self._as_plane(self.simplest(size)) if whole else size

    def _as_plane(self, size: Size) -> Size:
        """As a sum of multiples of its variables, if it is one."""
        if not (domain := self.domain(size)) or not (values := self._possible(size, domain)).size:
            return size
        columns = [self._possible(lone(each), domain) for each in domain]
        points, some = (
            np.stack([*columns, np.ones_like(values)], 1),
            slice(None, None, len(values) // _TO_FIT + 1),
        )
        factors = np.rint(np.linalg.lstsq(points[some], values[some], rcond=None)[0]).astype(np.int64)
        if not np.array_equal(points @ factors, values):
            return size
        return polynomial(zip([*((each,) for each in domain), ()], factors.tolist(), strict=True))

    def least(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else self.applied("min", np.minimum, a, b)

    def greatest(self, a: Size, b: Size) -> Size:
        return b if self.at_most(a, b) else a if self.at_most(b, a) else self.applied("max", np.maximum, a, b)

    def clamped(self, size: Size, low: Size, high: Size) -> Size:
        return self.least(self.greatest(size, low), high)

    def less(self, a: Size, b: Size) -> Size:
        return 0 if self.at_most(b, a) else 1 if self.high(a - b) < 0 else self.applied("less", np.less, a, b)

    def equal(self, a: Size, b: Size) -> Size:
        low, high = self.bounds(a - b)
        return int(low == 0) if low == high or not low <= 0 <= high else self.applied("equal", np.equal, a, b)

    def select(self, truth: Size, a: Size, b: Size) -> Size:
        low, high = self.bounds(truth)
        if low or not high or self.same(a, b):
            return a if high else b
        if self.same((a - b) * truth, 0):
            return b
        return a if self.same((a - b) * (1 - truth), 0) else self.applied("select", np.where, truth, a, b)

    def quotient(self, whole: Size, part: Size) -> Size:
        """Rounded down. `part` is positive wherever the model runs."""
        whole, part = self.settled(whole), self.simplest(part)
        if (exact := exact_quotient(whole, part)) is not None:
            return exact
        multiples: Size = 0
        if isinstance(whole, Polynomial) and isinstance(part, int) and part > 0:
            multiples = polynomial(
                (each, f // part) for each, f in whole.terms.items() if each and not f % part
            )
        return multiples + self.applied("quotient", _floor_quotient, whole - multiples * part, part)

    def quotient_up(self, whole: Size, part: Size) -> Size:
        return self.quotient(whole + part - 1, part)


def _normal(size: Polynomial) -> tuple[Polynomial, int]:
    """Without its offset, and with the sign that makes its first factor positive."""
    sign = 1 if next(iter(size.terms.values())) > 0 else -1
    return Polynomial({each: factor * sign for each, factor in size.terms.items() if each}), sign


def _are_small(size: Polynomial, terms: list[Bounds]) -> bool:
    return size.atom is not None or sum(abs(end) for each in terms for end in each) < _LARGEST


def _arguments(size: Size, name: str) -> tuple[Size, ...]:
    atom = size.atom if isinstance(size, Polynomial) else None
    return atom.arguments if atom and atom.name == name else ()
