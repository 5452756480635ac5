"""Rules, analyses, the legaliser and pipelines."""

from .analysis.interval import Range
from .analysis.ranges import Ranges
from .built_in import ALL_RULES, PASSES
from .checking import Illegal, dynamic_sources, illegal_ops
from .parsing import outside_pass_names, pipeline, repeat, when
from .pipelines import Pass, PassLike, Pipeline, Step, module_pass
from .rewriting import Builder, Rule, RuleSet, Run, rule
from .rewriting.scratch import real_dtype
from .stages import lowering_pipeline

__all__ = [
    "ALL_RULES",
    "PASSES",
    "Builder",
    "Illegal",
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
