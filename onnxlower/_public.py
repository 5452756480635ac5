"""The public names, which `__init__` loads on first use. A release keeps every one of them working."""

from .api import Result, best_of, check, lower, partition, plan, run
from .backend import BackendHandler, Cause, CompileClass, Layout, Piece, Plan, Refusal, Source, Surroundings, extract, get_target, save, shape_constants, to_proto, without_adapters
from .backend.validation import Outcome, Validation, validate
from .frontend import load
from .ir import DType, Declined, Graph, InputError, Module, Op, Tensor, TensorType, Value, verify
from .passes import Builder, Pass, Pipeline, Range, Ranges, lowering_pipeline, module_pass, pipeline, repeat, rule, when
from .reports import Report

__all__ = ["BackendHandler", "Builder", "Cause", "CompileClass", "DType", "Declined", "Graph", "InputError", "Layout", "Module", "Op", "Outcome", "Pass", "Piece", "Pipeline", "Plan", "Range", "Ranges", "Refusal", "Report", "Result", "Source", "Surroundings", "Tensor", "TensorType", "Validation", "Value", "best_of", "check", "extract", "get_target", "load", "lower", "lowering_pipeline", "module_pass", "partition", "pipeline", "plan", "repeat", "rule", "run", "save", "shape_constants", "to_proto", "validate", "verify", "when", "without_adapters"]
