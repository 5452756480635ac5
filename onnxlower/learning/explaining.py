"""The shortest denials that cover the failures of an operator. Sets of clauses and of probes are bit masks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MAX_CLAUSES = 3  # a longer denial fits any few failures, and so explains nothing
_BEAM = 8  # partial denials that the search keeps
_BREADTH_DISCOUNT = 0.04  # less than two prices differ by, so it only breaks ties, for the broader clause
# A failure that is covered gains 1. A wrong result can be right by chance, so there a success weighs less.
_PER_PRICE, _PER_SUCCESS, _PER_CHANCE_SUCCESS = 0.8, 2.0, 0.7


class Evidence(NamedTuple):
    true: int  # the clauses that hold of the probe
    failed: bool
    silent: bool = False  # it failed without a word
    blind: int = 0  # clauses about attributes that made no difference to its result


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (low := mask & -mask).bit_length() - 1
        mask ^= low


class _Search:
    def __init__(
        self, evidence: Sequence[Evidence], prices: Sequence[float], breadth: Sequence[float]
    ) -> None:
        self.prices, self.breadth = prices, breadth
        self.holds, self.shown = [0] * len(prices), [0] * len(prices)
        for position, each in enumerate(evidence):
            for clause in bits(each.true):
                self.holds[clause] |= 1 << position
                self.shown[clause] |= (each.failed or not each.blind >> clause & 1) << position
        self.failures = sum(each.failed << position for position, each in enumerate(evidence))
        self.successes = (1 << len(evidence)) - 1 - self.failures

    def best(self, seed: Evidence, left: int) -> tuple[int, int]:
        """A denial that holds of the seed, and the probes that it covers."""
        loss, holds = (_PER_CHANCE_SUCCESS, self.shown) if seed.silent else (_PER_SUCCESS, self.holds)

        def worth(denial: tuple[int, int]) -> float:
            clauses, covered = denial
            # Of two that fit the evidence alike, the one that denies more is the safer.
            price = sum(self.prices[each] - _BREADTH_DISCOUNT * self.breadth[each] for each in bits(clauses))
            return (
                (covered & left).bit_count()
                - loss * (covered & self.successes).bit_count()
                - _PER_PRICE * price
            )

        beam = [best := (0, self.failures | self.successes)]
        for _ in range(_MAX_CLAUSES):
            longer = {
                clauses | 1 << each: covered & holds[each]
                for clauses, covered in beam
                for each in bits(seed.true & ~clauses)
                if covered & self.successes & ~holds[each]
            }
            beam = sorted(longer.items(), key=worth, reverse=True)[:_BEAM]
            best = max([best, *beam[:1]], key=worth)
        return best


def explain(evidence: Sequence[Evidence], prices: Sequence[float], breadth: Sequence[float]) -> list[int]:
    """`breadth` is the share of all instances of which each clause holds."""
    search = _Search(evidence, prices, breadth)
    found: list[tuple[int, int]] = []
    left = search.failures
    while left:
        # A few seeds compete, so that a broad cause is found before the narrow ones that it would hide in.
        seeds = list(bits(left))
        options = [search.best(evidence[each], left) for each in seeds[:: -(-len(seeds) // 4)]]
        found.append(max(options, key=lambda each: (each[1] & left).bit_count() - each[0].bit_count()))
        left &= ~found[-1][1]
    for denial in sorted(found, key=lambda each: (each[1] & search.failures).bit_count()):
        others = 0
        for each in found:
            others |= each[1] * (each is not denial)
        if not denial[1] & search.failures & ~others:
            found.remove(denial)
    return [clauses for clauses, _ in found]
