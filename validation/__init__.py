"""Decides whether two models compute the same."""

from .bounds.estimate import ErrorBound
from .checker import checker_fault
from .compare import Difference, Tolerance, compare
from .halving import HalfBackend
from .inputs.feeds import STYLES, draw_feeds, restyled
from .inputs.files import conformed, read_arrays, read_feed, read_inputs
from .prefetch import prefetch
from .session import Shortcuts
from .trace import inner_values, outside_ranges, with_outputs
from .validator import Outcome, Validation, as_granted, slack_of, validate, validate_in_time, validate_within

__all__ = [
    "STYLES",
    "Difference",
    "ErrorBound",
    "HalfBackend",
    "Outcome",
    "Shortcuts",
    "Tolerance",
    "Validation",
    "as_granted",
    "checker_fault",
    "compare",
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
    "validate_in_time",
    "validate_within",
    "with_outputs",
]
