"""What was done to a model, and what is left: as data, as text and as a page."""

from .building import make_report
from .data import Report

__all__ = ["Report", "make_report"]
