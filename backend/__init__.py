"""What backends accept, and models on their way out: export, validation and plans."""

from . import validation
from .adapters import edge_adapters, io_recipe, without_adapters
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
from .shape_constants import shape_constants
from .targets import Target, get_target, target_names
from .writer import atomic_file, save

__all__ = [
    "FLAT_GATHER",
    "BackendHandler",
    "Cause",
    "CompileClass",
    "Layout",
    "Node",
    "Piece",
    "Plan",
    "Refusal",
    "Source",
    "Surroundings",
    "Target",
    "Traits",
    "UniqueNames",
    "atomic_file",
    "edge_adapters",
    "exported_names",
    "extract",
    "flat_gather_function",
    "get_target",
    "io_recipe",
    "is_parameter",
    "make_pieces",
    "make_plan",
    "plain",
    "region",
    "roles",
    "save",
    "shape_constants",
    "stages",
    "target_names",
    "to_proto",
    "validation",
    "without_adapters",
]
