"""The algebra of sizes, against plain integers."""

import itertools
import math
from random import Random

import pytest

from onnxlower.ir.shapes.sizes import Atom, exact_quotient, lone
from onnxlower.ir.shapes.solver import Solver


def variables(*highs):
    return [lone(Atom(name, 0, high)) for name, high in zip("nmk", highs, strict=False)]


def test_sums_are_exact():
    n, m = variables(9, 9)
    assert 2 * n - 1 - (n - 1) == n and (n + m) * (n - m) == n * n - m * m and n - n == 0
    assert exact_quotient((2 * n - 1) * (n + m), n + m) == 2 * n - 1 and exact_quotient(n + 1, n) is None


def test_what_is_assumed_ends_with_its_scope():
    s, (n,) = Solver(), variables(9)
    with s.scope():
        s.assume(n - 3, 0)
        assert s.least(n, 3) == 3 and s.bounds(s.quotient(n, 2)) == (1, 4)
    assert s.bounds(s.least(n, 3)) == (0, 3)


def test_a_function_that_is_a_sum_becomes_one():
    s, (n,) = Solver(), variables(9)
    assert s.quotient(2 * n + 1, 2) == n and s.same(s.quotient(n, 2) + s.quotient_up(n, 2), n)


_FUNCTIONS = [
    (lambda s, a, b: a + b, lambda a, b: a + b),
    (lambda s, a, b: a - b, lambda a, b: a - b),
    (lambda s, a, b: a * b, lambda a, b: a * b),
    (Solver.least, min),
    (Solver.greatest, max),
    (Solver.less, lambda a, b: int(a < b)),
    (Solver.equal, lambda a, b: int(a == b)),
    (lambda s, a, b: s.quotient(a, s.greatest(b, 1)), lambda a, b: a // max(b, 1)),
    (lambda s, a, b: s.select(s.less(a, 2), a, b), lambda a, b: a if a < 2 else b),
]


@pytest.mark.parametrize("high", [5, 10**6])
@pytest.mark.parametrize("seed", range(20))
def test_bounds_hold_and_are_reached_where_all_values_can_be_tried(seed, high):
    rng, s, points = Random(seed), Solver(), list(itertools.product([*range(6), high], repeat=2))
    n, m = variables(high, high)
    made = [(n, [p[0] for p in points]), (m, [p[1] for p in points]), (3, [3] * len(points))]
    for _ in range(6):
        (symbolic, plain), (a, values), (b, others) = rng.choice(_FUNCTIONS), *rng.choices(made, k=2)
        made.append((size := symbolic(s, a, b), results := list(map(plain, values, others))))
        low, most = s.bounds(size)
        assert not math.isnan(low) and low <= min(results) and max(results) <= most
        assert high > 5 or (low, most) == (min(results), max(results))
