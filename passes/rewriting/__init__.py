"""Rules, and the machinery that applies them."""

from .builder import Builder
from .legaliser import Legality, legalise
from .rules import Replacement, Rule, RuleSet, rule
from .run import Application, Decline, Journal, Note, Run
from .sweep import rewrite

__all__ = [
    "Application",
    "Builder",
    "Decline",
    "Journal",
    "Legality",
    "Note",
    "Replacement",
    "Rule",
    "RuleSet",
    "Run",
    "legalise",
    "rewrite",
    "rule",
]
