"""Decides whether two models compute the same."""

from .bounds.estimate import Yardstick
from .checker import checker_fault
from .compare import Difference, Tolerance, compare
from .halving import HalfBackend
from .inputs.feeds import STYLES, draw_feeds, restyled
from .inputs.files import conformed, read_arrays, read_feed, read_inputs
from .prefetch import head_start
from .session import Shortcuts
from .trace import inner_values, outside_ranges, with_outputs
from .validator import Outcome, Validation, as_granted, slack_of, validate, validate_in_time, validate_within

__all__ = [
    "STYLES",
    "Difference",
    "HalfBackend",
    "Outcome",
    "Shortcuts",
    "Tolerance",
    "Validation",
    "Yardstick",
    "as_granted",
    "checker_fault",
    "compare",
    "conformed",
    "draw_feeds",
    "head_start",
    "inner_values",
    "outside_ranges",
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
