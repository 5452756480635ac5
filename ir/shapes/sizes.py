"""Sizes that are known only at run time, as polynomials in a normal form. So `2n - 1 - (n - 1)` is `n`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..dims import is_static

_SERIALS = itertools.count()


@dataclass(frozen=True, eq=False)
class Atom:
    """A variable with its bounds, or a function of sizes that is no polynomial. Equal atoms are one object."""

    name: str
    low: float
    high: float
    function: Callable[..., Any] | None = None  # on arrays
    arguments: tuple[Size, ...] = ()
    serial: int = field(default_factory=_SERIALS.__next__)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))})" if self.function else self.name


Monomial: TypeAlias = tuple[Atom, ...]


class Polynomial:
    """A sum of whole multiples of products of atoms. It is never constant: that would be an int."""

    __slots__ = ("_hash", "terms", "variables")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        self._hash = hash(tuple(self.terms.items()))
        self.variables: frozenset[Atom] = frozenset(
            variable
            for atom in self.atoms
            for variable in (variables_of(*atom.arguments) if atom.function else (atom,))
        )

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def atom(self) -> Atom | None:
        """The one atom that it is."""
        (monomial, factor), *others = self.terms.items()
        return monomial[0] if len(monomial) == factor == 1 and not others else None

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return polynomial([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms.items(), terms_of(other).items())
        return polynomial((_sorted(one + two), a * b) for (one, a), (two, b) in pairs)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __str__(self) -> str:
        terms = (
            "*".join(map(str, (factor, *monomial) if factor != 1 or not monomial else monomial))
            for monomial, factor in self.terms.items()
        )
        return " + ".join(terms).replace("+ -", "- ")

    __repr__ = __str__


Size: TypeAlias = int | Polynomial


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    """An order that multiplication keeps, as long division needs."""
    return len(monomial), [atom.serial for atom in reversed(monomial)]


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Polynomial(total) if any(total) else total.get((), 0)


def lone(atom: Atom) -> Polynomial:
    return Polynomial({(atom,): 1})


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Polynomial) else {(): size}


def variables_of(*sizes: Size) -> frozenset[Atom]:
    return frozenset().union(*(size.variables for size in sizes if isinstance(size, Polynomial)))


def volume(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part`, if that is a polynomial."""
    if part == 0:
        return None
    (leading, divisor), found = next(iter(terms_of(part).items())), list[tuple[Monomial, int]]()
    while whole != 0:
        monomial, factor = next(iter(terms_of(whole).items()))
        if factor % divisor or Counter(leading) - Counter(monomial):
            return None
        found.append((_sorted((Counter(monomial) - Counter(leading)).elements()), factor // divisor))
        whole = whole - polynomial(found[-1:]) * part
    return polynomial(found)


def constants(sizes: Iterable[Size]) -> tuple[int, ...] | None:
    listed = tuple(sizes)
    return tuple(size for size in listed if isinstance(size, int)) if is_static(listed) else None
