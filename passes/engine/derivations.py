"""What the legaliser's search finds for an op, and what it keeps in mind as it goes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from onnxlower.backend import Refusal
from onnxlower.ir import Declined, Op

from .attempts import Rewrite
from .rules import Rule


class Derivation(NamedTuple):
    """How an op became legal: by a rule, and by these derivations for each refused op that the rule made."""

    rule: Rule
    inner: tuple[Derivation, ...]
    as_if_unsupported: bool = False


class Solution(NamedTuple):
    rewrite: Rewrite
    derivation: Derivation


class Failure(NamedTuple):
    """Why each rule that was tried gave no legal result."""

    declines: list[tuple[Rule, Declined]]


class Blocked(Declined):
    """A rule applied, but an op that it made has no legal form."""


class Ancestor(NamedTuple):
    signature: Hashable
    code: str
    unsupported: bool  # whether the target has no form of that op at all
    non_native: bool  # whether it computes in a type in which the target does not


@dataclass
class SearchState:
    """What holds only while one op of the graph is searched, since it depends on what stands above."""

    ancestors: list[Ancestor] = field(default_factory=list)
    derivations: dict[Hashable, Derivation] = field(default_factory=dict)
    failures: dict[Hashable, Failure] = field(default_factory=dict)
    # failures that a cut cycle had a part in
    provisional_failures: list[Hashable] = field(default_factory=list)
    cycles_cut: int = 0
    searches: int = 0
    wasted: int = 0  # ops that were made for derivations which then failed

    def closes_a_cycle(self, here: Ancestor) -> bool:
        repeated = any(each.signature == here.signature for each in self.ancestors)
        return repeated or self.comes_back(here.code, here.unsupported)

    def comes_back(self, code: str, unsupported: bool) -> bool:
        """An op may come back by way of others once, but one that the target lacks not by way of another such."""
        missing = [each.code for each in self.ancestors if each.unsupported]
        visits = [each for each, _ in groupby([*(each.code for each in self.ancestors), code])].count(code)
        return visits > 2 or (unsupported and code in missing and missing[-1] != code)


def blocked(op: Op, refusals: list[Refusal], failure: Failure) -> Blocked:
    """The reason that the user can act on, however deep it lies, or else the target's own."""
    why = next((declined for _, declined in failure.declines if declined.hint), Declined(refusals[0].message))
    return why if isinstance(why, Blocked) else Blocked(f"its {op.code} is not legal: {why.reason}", why.hint)
