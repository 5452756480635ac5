"""Rules, analyses, the legaliser and pipelines."""

from .analysis.interval import Range
from .analysis.ranges import Ranges
from .built_in import ALL_RULES, PASSES, lowering_pipeline
from .checking import Illegal, dynamic_sources, illegal_ops
from .parsing import outside_pass_names, pipeline, repeat, when
from .pipelines import Pass, PassLike, Pipeline, Step, module_pass
from .rewriting import Application, Builder, Decline, Journal, Note, Rule, RuleSet, Run, rule
from .rewriting.builder import real_dtype

__all__ = [
    "ALL_RULES",
    "PASSES",
    "Application",
    "Builder",
    "Decline",
    "Illegal",
    "Journal",
    "Note",
    "Pass",
    "PassLike",
    "Pipeline",
    "Range",
    "Ranges",
    "Rule",
    "RuleSet",
    "Run",
    "Step",
    "dynamic_sources",
    "illegal_ops",
    "lowering_pipeline",
    "module_pass",
    "outside_pass_names",
    "pipeline",
    "real_dtype",
    "repeat",
    "rule",
    "when",
]
