"""The whole job: load, lower, check, validate and write."""

from .advice import advised
from .compiler import compile
from .job import CompileError, require_true_grants
from .settings import Settings

__all__ = ["CompileError", "Settings", "advised", "compile", "require_true_grants"]
