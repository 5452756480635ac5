"""Runs two models on the same inputs, and says whether they agree."""

from .compare import Difference, Tolerance, compare
from .executors import ExecutionError, Executor, Feed, execute, get_executor
from .feeds import STYLES, conformed, draw_feeds, read_feed
from .probes import inner_values, observed
from .validator import Outcome, Validation, tolerance_for, validate

__all__ = [
    "STYLES",
    "Difference",
    "ExecutionError",
    "Executor",
    "Feed",
    "Outcome",
    "Tolerance",
    "Validation",
    "compare",
    "conformed",
    "draw_feeds",
    "execute",
    "get_executor",
    "inner_values",
    "observed",
    "read_feed",
    "tolerance_for",
    "validate",
]
