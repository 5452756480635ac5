"""What backends accept, and models on their way out: export, execution, validation and plans."""

from .costs import Costs
from .export.adapters import adapt, edge_adapters, io_recipe, without_adapters
from .export.destinations import atomic_file, claim, require_ours, require_writable
from .export.exporter import Exporter, to_proto
from .export.facts import stored_facts, with_facts
from .export.naming import UniqueNames, exported_names
from .export.padding import BoundExceeded, Padding, corner
from .export.plain import plain
from .export.regions import extract
from .export.writer import drafted, save
from .flat_gather import FLAT_GATHER, flat_gather_function
from .handler import BackendHandler
from .legality import Layout, Remembering, Surroundings, activation_bits, form_of, roles
from .plans.data import Attribute, Node, NodeResult, Operand, Plan, Source, Subgraph, data_file
from .plans.manifest import is_part_of_a_split, save_pieces
from .plans.partitions import Piece, make_pieces, stages
from .plans.planner import make_plan
from .refusals import Cause, Refusal
from .routing import CompileClass, Traits
from .runtime.compilers import CompilerOf, installed_runtime
from .runtime.execution import (
    EXECUTORS,
    Chain,
    Outputs,
    execute,
    get_executor,
    opened,
    serialised,
    stored_bytes,
)
from .runtime.executor import Capabilities, Crashed, ExecutionError, Executor, Feed, Runner, capabilities
from .runtime.external import External, external_executor
from .runtime.importing import newest_loaded_opset, onnxruntime
from .runtime.onnxruntime import OnnxRuntime
from .runtime.own_ops import has_own_ops
from .runtime.padded import execute_padded
from .runtime.process import Child, Copy, Died, can_fork, contained, end_children, isolated
from .runtime.reference import misevaluated
from .runtime.streaming import run_file
from .runtime.vendors import VENDORS
from .targets import Target, get_target, target_names
from .targets.conditions import CONDITIONS, PLANE_ALIGNMENT
from .targets.denying import Denying
from .targets.hosting import Hosting
from .targets.predicates import Clause, Denial, Measure, Scene, parse_denial
from .targets.table import TableHandler, formals_by_role
from .targets.target_file import BUILT_IN_FOLDER, target_from
from .workloads import Workload, by_source, ops_by_source, peak_bytes, source_node, workload

__all__ = [
    "BUILT_IN_FOLDER",
    "CONDITIONS",
    "EXECUTORS",
    "FLAT_GATHER",
    "PLANE_ALIGNMENT",
    "VENDORS",
    "Attribute",
    "BackendHandler",
    "BoundExceeded",
    "Capabilities",
    "Cause",
    "Chain",
    "Child",
    "Clause",
    "CompileClass",
    "CompilerOf",
    "Copy",
    "Costs",
    "Crashed",
    "Denial",
    "Denying",
    "Died",
    "ExecutionError",
    "Executor",
    "Exporter",
    "External",
    "Feed",
    "Hosting",
    "Layout",
    "Measure",
    "Node",
    "NodeResult",
    "OnnxRuntime",
    "Operand",
    "Outputs",
    "Padding",
    "Piece",
    "Plan",
    "Refusal",
    "Remembering",
    "Runner",
    "Scene",
    "Source",
    "Subgraph",
    "Surroundings",
    "TableHandler",
    "Target",
    "Traits",
    "UniqueNames",
    "Workload",
    "activation_bits",
    "adapt",
    "atomic_file",
    "by_source",
    "can_fork",
    "capabilities",
    "claim",
    "contained",
    "corner",
    "data_file",
    "drafted",
    "edge_adapters",
    "end_children",
    "execute",
    "execute_padded",
    "exported_names",
    "external_executor",
    "extract",
    "flat_gather_function",
    "form_of",
    "formals_by_role",
    "get_executor",
    "get_target",
    "has_own_ops",
    "installed_runtime",
    "io_recipe",
    "is_part_of_a_split",
    "isolated",
    "make_pieces",
    "make_plan",
    "misevaluated",
    "newest_loaded_opset",
    "onnxruntime",
    "opened",
    "ops_by_source",
    "parse_denial",
    "peak_bytes",
    "plain",
    "require_ours",
    "require_writable",
    "roles",
    "run_file",
    "save",
    "save_pieces",
    "serialised",
    "source_node",
    "stages",
    "stored_bytes",
    "stored_facts",
    "target_from",
    "target_names",
    "to_proto",
    "with_facts",
    "without_adapters",
    "workload",
]
