"""The immutable, typed SSA form of a model. It imports no other layer."""

from . import families, protos, wire
from .builder import GraphBuilder, Operand
from .collector import collector_paused
from .dims import Dim, Shape, Symbolic, broadcast, is_static, padded, product, quotient, static, symbol, unknown
from .dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INT8, INT16, INT32, INT64, PLAIN, STRING, UINT8, UINT16, DType
from .errors import Declined, InputError, NeedsOpset, unknown_name
from .frozen import FrozenMap
from .graph import NO_ATTRIBUTES, Attributes, Graph, Op, Origin, Port, Use, Value, Verbatim
from .infer import infer, refined
from .module import ASSUMPTIONS, FINITE, NO_SIGNED_ZEROS, Grants, Module
from .ordering import live, ordered
from .parameters import SLOTS, axis_of, integers, normal_axis, operand_slots, padding, parameter, permutation, picked, reduced_axes, slices, softmax_axes
from .payloads import Array, Converted, InFile, Payload, Raw, SourceFile, Sparse, Transposed
from .printer import format_graph, printable
from .reader import Reader, dim_named, expand, nested_graphs
from .schemas import NEWEST_OPSET, OLDEST_REWRITTEN_OPSET, Dialect, Formal, Function, OpKind, standard_kind, type_string
from .tensor import Tensor
from .types import ContainerType, TensorType, Type, contradict, element_dtype, map_dims
from .verifier import verify

__all__ = ["ASSUMPTIONS", "Array", "Attributes", "BFLOAT16", "BOOL", "ContainerType", "Converted", "DOUBLE", "DType", "Declined", "Dialect", "Dim", "FINITE", "FLOAT", "FLOAT16", "Formal", "FrozenMap", "Function", "Grants", "Graph", "GraphBuilder", "INT16", "INT32", "INT64", "INT8", "InFile", "InputError", "Module", "NEWEST_OPSET", "NO_ATTRIBUTES", "NO_SIGNED_ZEROS", "NeedsOpset", "OLDEST_REWRITTEN_OPSET", "Op", "OpKind", "Operand", "Origin", "PLAIN", "Payload", "Port", "Raw", "Reader", "SLOTS", "STRING", "Shape", "SourceFile", "Sparse", "Symbolic", "Tensor", "TensorType", "Transposed", "Type", "UINT16", "UINT8", "Use", "Value", "Verbatim", "axis_of", "broadcast", "collector_paused", "contradict", "dim_named", "element_dtype", "expand", "families", "format_graph", "infer", "integers", "is_static", "live", "map_dims", "nested_graphs", "normal_axis", "operand_slots", "ordered", "padded", "padding", "parameter", "permutation", "picked", "printable", "product", "protos", "quotient", "reduced_axes", "refined", "slices", "softmax_axes", "standard_kind", "static", "symbol", "type_string", "unknown", "unknown_name", "verify", "wire"]
