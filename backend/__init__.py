"""What backends accept, and models on their way out: export, validation and plans."""

from .adapters import adapt, edge_adapters, io_recipe, without_adapters
from .exporter import to_proto
from .flat_gather import FLAT_GATHER, flat_gather_function
from .handler import (
    BackendHandler,
    Cause,
    CompileClass,
    Layout,
    Refusal,
    Surroundings,
    Traits,
    is_parameter,
    roles,
)
from .naming import UniqueNames, exported_names
from .partitions import Piece, extract, make_pieces, region, stages
from .plan_json import plain
from .planner import make_plan
from .plans import Node, Plan, Source
from .sandbox import Died, isolated
from .shape_constants import shape_constants, shape_operands
from .targets import Target, get_target, target_names
from .validation import (
    STYLES,
    Difference,
    ExecutionError,
    Executor,
    Feed,
    Outcome,
    Tolerance,
    Validation,
    compare,
    conformed,
    draw_feeds,
    execute,
    get_executor,
    inner_values,
    observed,
    read_feed,
    tolerance_for,
    validate,
)
from .writer import atomic_file, save

__all__ = [
    "FLAT_GATHER",
    "STYLES",
    "BackendHandler",
    "Cause",
    "CompileClass",
    "Died",
    "Difference",
    "ExecutionError",
    "Executor",
    "Feed",
    "Layout",
    "Node",
    "Outcome",
    "Piece",
    "Plan",
    "Refusal",
    "Source",
    "Surroundings",
    "Target",
    "Tolerance",
    "Traits",
    "UniqueNames",
    "Validation",
    "adapt",
    "atomic_file",
    "compare",
    "conformed",
    "draw_feeds",
    "edge_adapters",
    "execute",
    "exported_names",
    "extract",
    "flat_gather_function",
    "get_executor",
    "get_target",
    "inner_values",
    "io_recipe",
    "is_parameter",
    "isolated",
    "make_pieces",
    "make_plan",
    "observed",
    "plain",
    "read_feed",
    "region",
    "roles",
    "save",
    "shape_constants",
    "shape_operands",
    "stages",
    "target_names",
    "to_proto",
    "tolerance_for",
    "validate",
    "without_adapters",
]
