"""Differential testing: compare models, generate them, and trace a fault to its rule."""

from .assertions import assert_preserves
from .bisection import Culprit, bisect
from .campaign import Campaign, Finding, fuzz
from .cases import Case
from .checking.checker import RuleCheck, check_rule
from .diffing import Diff, diff
from .generator import generate, models
from .reduction import reduce
from .subjects import Fault, Subject

__all__ = [
    "Campaign",
    "Case",
    "Culprit",
    "Diff",
    "Fault",
    "Finding",
    "RuleCheck",
    "Subject",
    "assert_preserves",
    "bisect",
    "check_rule",
    "diff",
    "fuzz",
    "generate",
    "models",
    "reduce",
]
