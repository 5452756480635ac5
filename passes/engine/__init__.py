"""The machinery that applies rules. It knows operators only by their definitions."""

from .attempts import attempt
from .builder import Builder
from .context import Run
from .driver import BUILT_IN_STEPS, rewrite
from .importing import RuleSource, imported, rules_from
from .journal import Application, Decline, Journal, Note, PassRecord
from .legaliser import legalise
from .legality import Legality, is_stale
from .rule_sets import Family, RuleSet
from .rules import CALL, Replacement, Rule, rule
from .selection import select
from .target_info import TargetInfo, real_dtype

__all__ = [
    "BUILT_IN_STEPS",
    "CALL",
    "Application",
    "Builder",
    "Decline",
    "Family",
    "Journal",
    "Legality",
    "Note",
    "PassRecord",
    "Replacement",
    "Rule",
    "RuleSet",
    "RuleSource",
    "Run",
    "TargetInfo",
    "attempt",
    "imported",
    "is_stale",
    "legalise",
    "real_dtype",
    "rewrite",
    "rule",
    "rules_from",
    "select",
]
