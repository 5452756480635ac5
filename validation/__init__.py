"""Decides whether two models compute the same."""

from .bounds.estimate import ErrorBound
from .checker import checker_fault
from .compare import Difference, Tolerance, compare
from .effort import is_heavy
from .halving import HalfBackend
from .inputs.feeds import STYLES, draw_feeds, restyled
from .inputs.files import as_feeds, conformed, read_arrays, read_feed, read_inputs
from .options import Options, slack_of
from .source import Source
from .trace import inner_values, leaves_half, outside_ranges
from .validator import after_padding, compare_models, validate
from .verdict import Outcome, Place, Validation

__all__ = [
    "STYLES",
    "Difference",
    "ErrorBound",
    "HalfBackend",
    "Options",
    "Outcome",
    "Place",
    "Source",
    "Tolerance",
    "Validation",
    "after_padding",
    "as_feeds",
    "checker_fault",
    "compare",
    "compare_models",
    "conformed",
    "draw_feeds",
    "inner_values",
    "is_heavy",
    "leaves_half",
    "outside_ranges",
    "read_arrays",
    "read_feed",
    "read_inputs",
    "restyled",
    "slack_of",
    "validate",
]
