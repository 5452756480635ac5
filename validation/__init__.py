"""Decides whether two models compute the same."""

from .bounds.estimate import ErrorBound
from .checker import checker_fault
from .compare import Difference, Tolerance, compare
from .halving import HalfBackend
from .inputs.feeds import STYLES, draw_feeds, restyled
from .inputs.files import conformed, read_arrays, read_feed, read_inputs
from .options import Options
from .prefetch import prefetch
from .trace import inner_values, outside_ranges, with_outputs
from .validator import Outcome, Validation, as_granted, compare_models, slack_of, validate

__all__ = [
    "STYLES",
    "Difference",
    "ErrorBound",
    "HalfBackend",
    "Options",
    "Outcome",
    "Tolerance",
    "Validation",
    "as_granted",
    "checker_fault",
    "compare",
    "compare_models",
    "conformed",
    "draw_feeds",
    "inner_values",
    "outside_ranges",
    "prefetch",
    "read_arrays",
    "read_feed",
    "read_inputs",
    "restyled",
    "slack_of",
    "validate",
    "with_outputs",
]
