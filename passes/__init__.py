"""Rules, analyses, the legaliser and pipelines."""

from onnxlower.ir import Precision, Ranges

from .analysis.carriers import integer_carriers
from .engine import (
    BUILT_IN_STEPS,
    Builder,
    Rule,
    RuleSet,
    RuleSource,
    Run,
    real_dtype,
    rewrite,
    rule,
    rules_from,
)
from .engine.patterns import Either, Leaf, Number, Pattern, Tree, is_constant
from .pipelines.built_in import PASSES
from .pipelines.checking import Illegal, dynamic_sources, illegal_ops
from .pipelines.choices import configured
from .pipelines.composition import Pass, PassLike, Pipeline, Step, module_pass, precision_lost
from .pipelines.parsing import outside_pass_names, pipeline, repeat, when
from .pipelines.pitfalls import pitfalls
from .pipelines.stages import OpsetUnreachable, lowering_pipeline
from .rules.catalogue import ALL_RULES
from .transforms.decomposing import decomposed
from .transforms.opsets import with_opset
from .transforms.padding import padded

__all__ = [
    "ALL_RULES",
    "BUILT_IN_STEPS",
    "PASSES",
    "Builder",
    "Either",
    "Illegal",
    "Leaf",
    "Number",
    "OpsetUnreachable",
    "Pass",
    "PassLike",
    "Pattern",
    "Pipeline",
    "Precision",
    "Ranges",
    "Rule",
    "RuleSet",
    "RuleSource",
    "Run",
    "Step",
    "Tree",
    "configured",
    "decomposed",
    "dynamic_sources",
    "illegal_ops",
    "integer_carriers",
    "is_constant",
    "lowering_pipeline",
    "module_pass",
    "outside_pass_names",
    "padded",
    "pipeline",
    "pitfalls",
    "precision_lost",
    "real_dtype",
    "repeat",
    "rewrite",
    "rule",
    "rules_from",
    "when",
    "with_opset",
]
