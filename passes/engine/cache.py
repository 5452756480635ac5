"""What the legaliser remembers of the ops that it has searched. It only saves work: every rule checks its facts again."""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Hashable

from onnxlower.ir import Declined, Op

from .derivations import Derivation, Failure
from .transaction import Transaction

# Enough that one odd constant does not decide for a whole model, and few enough to be quick.
_FAILURES_BELIEVED = 16
# Rules care about a bound only by which of the types can hold it.
_TELLING_BOUNDS = (0, 1, 2**7, 2**8, 2**11, 2**15, 2**16, 2**23, 2**24, 2**31, 2**53, 2**63, 1e38)


class LoweringCache:
    """Derivations and failures, by an op's form and by whatever else its search has looked at."""

    def __init__(self) -> None:
        self._derivations: dict[Hashable, Derivation] = {}
        self._asking_facts: set[Hashable] = set()  # forms whose answer depends on the operands' ranges
        self._failed_forms: Counter[Hashable] = Counter()
        self._failures: dict[Hashable, list[Failure]] = {}

    def key(self, op: Op, form: Hashable, transaction: Transaction) -> Hashable:
        return (form, _rough_ranges(op, transaction)) if form in self._asking_facts else form

    def depends_on_facts(self, form: Hashable) -> None:
        self._asking_facts.add(form)

    def derivation(self, key: Hashable) -> Derivation | None:
        return self._derivations.get(key)

    def add(self, key: Hashable, derivation: Derivation) -> None:
        self._derivations[key] = derivation

    def certain_failure(self, op: Op, form: Hashable, transaction: Transaction) -> Failure | None:
        """That of the many ops before it which had the same form and the same facts."""
        alike = self._failures.get(self._situation(op, form, transaction), [])
        return alike[0] if len(alike) >= _FAILURES_BELIEVED else None

    def add_failure(self, op: Op, form: Hashable, transaction: Transaction, failure: Failure) -> None:
        if (situation := self._situation(op, form, transaction)) is not None:
            same = [
                (each, Declined(f"as at {op.label!r}: {why.reason}", why.hint))
                for each, why in failure.declines
            ]
            self._failures.setdefault(situation, []).append(Failure(same))
        self._failed_forms[form] += 1

    def _situation(self, op: Op, form: Hashable, transaction: Transaction) -> Hashable:
        """Exact ranges read the weights before the op, so they wait until a form keeps failing."""
        if self._failed_forms[form] < _FAILURES_BELIEVED:
            return None
        variables = [value for value in op.operands if value.tensor is None]
        ranges = [transaction.range(each)._replace(assumptions_used=frozenset()) for each in variables]
        return form, *ranges, *(getattr(transaction.producer(each), "code", None) for each in variables)


def _rough_ranges(op: Op, transaction: Transaction) -> Hashable:
    ranges = [transaction.range(value) for value in op.operands if value.tensor is None]
    return tuple(
        (
            bisect(_TELLING_BOUNDS, -each.low),
            bisect(_TELLING_BOUNDS, each.high),
            each.may_be_infinite,
            each.integral,
            each.may_be_nan,
            each.may_be_negative_zero,
        )
        for each in ranges
    )
