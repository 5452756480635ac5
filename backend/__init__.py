"""What backends accept, and models on their way out: export, validation and plans."""

from . import validation
from .adapters import edge_adapters, io_recipe, without_adapters
from .exporter import to_proto
from .flat_gather import FLAT_GATHER, flat_gather_function
from .handler import BackendHandler, Cause, CompileClass, Layout, Refusal, Surroundings, Traits, is_parameter, roles
from .naming import UniqueNames
from .targets import Target, get_target, target_names
from .writer import atomic_file, save

__all__ = ["BackendHandler", "Cause", "CompileClass", "FLAT_GATHER", "Layout", "Refusal", "Surroundings", "Target", "Traits", "UniqueNames", "atomic_file", "edge_adapters", "flat_gather_function", "get_target", "io_recipe", "is_parameter", "roles", "save", "target_names", "to_proto", "validation", "without_adapters"]
