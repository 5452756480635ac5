"""Rules, analyses, the legaliser and pipelines."""

from .analysis.ranges import Ranges
from .engine import Builder, Rule, RuleSet, RuleSource, Run, real_dtype, rule, rules_from
from .pipelines.built_in import PASSES
from .pipelines.checking import Illegal, dynamic_sources, illegal_ops
from .pipelines.choices import configured
from .pipelines.composition import Pass, PassLike, Pipeline, Step, module_pass
from .pipelines.parsing import outside_pass_names, pipeline, repeat, when
from .pipelines.stages import OpsetUnreachable, lowering_pipeline
from .rules.catalogue import ALL_RULES

__all__ = [
    "ALL_RULES",
    "PASSES",
    "Builder",
    "Illegal",
    "OpsetUnreachable",
    "Pass",
    "PassLike",
    "Pipeline",
    "Ranges",
    "Rule",
    "RuleSet",
    "RuleSource",
    "Run",
    "Step",
    "configured",
    "dynamic_sources",
    "illegal_ops",
    "lowering_pipeline",
    "module_pass",
    "outside_pass_names",
    "pipeline",
    "real_dtype",
    "repeat",
    "rule",
    "rules_from",
    "when",
]
