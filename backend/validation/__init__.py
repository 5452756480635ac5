"""Runs two models on the same inputs, and says whether they agree."""

from .compare import Difference, Tolerance, compare
from .executors import EXECUTORS, ExecutionError, Executor, Feed, get_executor, run
from .feeds import conformed, draw_feeds, read_feed
from .probes import inner_values
from .validator import Outcome, Validation, tolerance_for, validate

__all__ = [
    "EXECUTORS",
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
    "get_executor",
    "inner_values",
    "read_feed",
    "run",
    "tolerance_for",
    "validate",
]
