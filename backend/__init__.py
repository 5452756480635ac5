"""What backends accept, and models on their way out: export, execution, validation and plans."""

from .costs import Costs
from .export.adapters import adapt, edge_adapters, io_recipe, without_adapters
from .export.destinations import atomic_file, claim, require_ours, require_writable
from .export.exporter import to_proto
from .export.facts import stored_facts, with_facts
from .export.naming import UniqueNames, exported_names
from .export.plain import plain
from .export.regions import extract, region
from .export.writer import drafted, save
from .flat_gather import FLAT_GATHER, flat_gather_function
from .handler import BackendHandler
from .limits import Layout, Remembering, Surroundings, form_of, is_parameter, roles
from .plans.data import Attribute, Node, Operand, Plan, Source, Subgraph, data_file
from .plans.data import Result as NodeResult
from .plans.manifest import is_part_of_a_split, save_pieces
from .plans.partitions import Piece, make_pieces, stages
from .plans.planner import make_plan
from .plans.shape_constants import shape_constants, shape_operands
from .refusals import Cause, Refusal
from .routing import CompileClass, Traits
from .runtime.children import Child, end_children
from .runtime.executors import Chain, Outputs, execute, get_executor, misevaluated, serialised
from .runtime.importing import onnxruntime
from .runtime.interface import Crashed, ExecutionError, Executor, Feed, Runner
from .runtime.outside import Outside, outside_executor
from .runtime.sandbox import Died, isolated
from .targets import Target, get_target, target_names
from .targets.conditions import CONDITIONS, PLANE_ALIGNMENT
from .targets.denials import Clause, Denial, Scene, Subject
from .targets.denying import Denying
from .targets.table import TableHandler, formals_by_role
from .targets.target_file import target_from
from .validation.checker import checker_fault
from .validation.compare import Difference, Tolerance, compare
from .validation.feeds import STYLES, draw_feeds, restyled
from .validation.given import conformed, read_arrays, read_feed, read_inputs
from .validation.halving import HalfBackend
from .validation.head_start import head_start
from .validation.pair import Shortcuts
from .validation.probes import inner_values, observed, outside_ranges, with_outputs
from .validation.validator import (
    Outcome,
    Validation,
    as_granted,
    slack_of,
    validate,
    validate_in_time,
    validate_within,
)
from .validation.yardstick import Yardstick
from .workloads import Workload, by_source, peak_bytes, workload

__all__ = [
    "CONDITIONS",
    "FLAT_GATHER",
    "PLANE_ALIGNMENT",
    "STYLES",
    "Attribute",
    "BackendHandler",
    "Cause",
    "Chain",
    "Child",
    "Clause",
    "CompileClass",
    "Costs",
    "Crashed",
    "Denial",
    "Denying",
    "Died",
    "Difference",
    "ExecutionError",
    "Executor",
    "Feed",
    "HalfBackend",
    "Layout",
    "Node",
    "NodeResult",
    "Operand",
    "Outcome",
    "Outputs",
    "Outside",
    "Piece",
    "Plan",
    "Refusal",
    "Remembering",
    "Runner",
    "Scene",
    "Shortcuts",
    "Source",
    "Subgraph",
    "Subject",
    "Surroundings",
    "TableHandler",
    "Target",
    "Tolerance",
    "Traits",
    "UniqueNames",
    "Validation",
    "Workload",
    "Yardstick",
    "adapt",
    "as_granted",
    "atomic_file",
    "by_source",
    "checker_fault",
    "claim",
    "compare",
    "conformed",
    "data_file",
    "drafted",
    "draw_feeds",
    "edge_adapters",
    "end_children",
    "execute",
    "exported_names",
    "extract",
    "flat_gather_function",
    "form_of",
    "formals_by_role",
    "get_executor",
    "get_target",
    "head_start",
    "inner_values",
    "io_recipe",
    "is_parameter",
    "is_part_of_a_split",
    "isolated",
    "make_pieces",
    "make_plan",
    "misevaluated",
    "observed",
    "onnxruntime",
    "outside_executor",
    "outside_ranges",
    "peak_bytes",
    "plain",
    "read_arrays",
    "read_feed",
    "read_inputs",
    "region",
    "require_ours",
    "require_writable",
    "restyled",
    "roles",
    "save",
    "save_pieces",
    "serialised",
    "shape_constants",
    "shape_operands",
    "slack_of",
    "stages",
    "stored_facts",
    "target_from",
    "target_names",
    "to_proto",
    "validate",
    "validate_in_time",
    "validate_within",
    "with_facts",
    "with_outputs",
    "without_adapters",
    "workload",
]
