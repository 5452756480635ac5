"""What was done to a model, and what is left: as data, as text and as a page."""

from .building import make_report, summarise
from .data import ON_THE_HOST, Leftover, Summary
from .report import Report

__all__ = [
    "ON_THE_HOST",
    "Leftover",
    "Report",
    "Summary",
    "make_report",
    "summarise",
]
