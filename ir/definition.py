"""What an operator's definition consists of, and the register of them all. The definitions are in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import auto
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from .dtypes import DType
from .errors import InputError
from .standard_library import StrEnum

if TYPE_CHECKING:
    from .dims import Dim
    from .drawing import Draw, Instance
    from .graph import Op, Value
    from .intervals import Range
    from .tensor import Tensor

# The definitions were read against the schemas up to this opset. A later version is left alone.
KNOWN_OPSET = 29


class Trait(StrEnum):
    """Something true of an operator that passes ask about."""

    # How the elements of the result relate to those of the operands
    UNARY = auto()  # each comes from the same element of the first operand
    BROADCASTS = auto()  # each comes from the same element of every operand, once they are broadcast
    ELEMENTWISE = auto()  # either of those
    COMMUTATIVE = auto()
    COMPARES = auto()
    REDUCES = auto()  # along its `axes`
    SOFTMAX = auto()  # along its `axis`, or before opset 13 along all axes from there
    RESHAPES = auto()  # the elements stay in order
    PERMUTES = auto()  # the axes change places
    REARRANGES = auto()  # each is an element of the first operand
    MOVES_DATA = auto()  # each is an element of some operand, so any dtype will do
    SELECTS = auto()  # each is an element of some operand, or depends only on their order
    ADDS_AXES = auto()  # so its `axis` or `axes` count in the result
    GATHERS = auto()
    SCATTERS = auto()
    CONTRACTS = auto()  # sums of products, which is where a model spends its time
    RECURRENT = auto()
    QUANTIZES = auto()  # to or from integers, by a scale and a zero point
    UNPACKS = auto()  # its weights are integers of fewer than 8 bits, packed into bytes
    READS_ONLY_SHAPE = auto()
    CONTROL_FLOW = auto()
    RANDOM = auto()
    COUNTS = auto()  # its elements are positions, whatever their type
    TAKES_MASKS = auto()  # -inf in an operand is an ordinary way to leave an element out
    CAN_FAIL = auto()  # at run time, on some values of its second operand

    # Element types
    CONVERTS = auto()  # it only changes the element type
    COUPLES_TYPES = auto()  # one type variable is tied to another, or to an attribute
    MODULAR = auto()  # in a wider integer and wrapped back, it gives the same
    WHOLE = auto()  # on whole numbers it means the same in floats as in integers

    # Rounding
    EXACT = auto()  # it never rounds
    CORRECTLY_ROUNDED = auto()  # every implementation gives the same bits
    CANCELS = auto()  # runtimes are right to a few ULPs of 1, not of a result that is much smaller
    SPREADS = auto()  # runtimes are right to a few ULPs of the first operand's largest element
    PARTLY_SINGLE = auto()  # runtimes compute some of it in float32, even on float64
    DECIDES = auto()  # the result jumps when an operand crosses a threshold
    PERIODIC = auto()  # so a large operand needs all its digits
    OPEN_ON_NAN = auto()  # the standard does not say what a NaN gives, and runtimes differ
    OPEN_ON_INFINITY = auto()  # whether a nearly infinite operand gives NaN depends on the implementation

    SOUND_BODY = auto()  # the standard's function body for it is as accurate as the op
    MISINFERRED = auto()  # onnx's own inference can give a shape other than the one that runs


# In an order in which one pass finds all that follows.
_IMPLIED = (
    (Trait.RESHAPES, Trait.REARRANGES),
    (Trait.GATHERS, Trait.REARRANGES),
    (Trait.REARRANGES, Trait.MOVES_DATA),
    (Trait.MOVES_DATA, Trait.SELECTS),
    (Trait.COMPARES, Trait.SELECTS),
    (Trait.COMPARES, Trait.DECIDES),
    (Trait.READS_ONLY_SHAPE, Trait.SELECTS),
    (Trait.SELECTS, Trait.EXACT),
    (Trait.SOFTMAX, Trait.TAKES_MASKS),
    (Trait.UNARY, Trait.ELEMENTWISE),
    (Trait.BROADCASTS, Trait.ELEMENTWISE),
    (Trait.CONTRACTS, Trait.OPEN_ON_INFINITY),
)


@dataclass(frozen=True, slots=True)
class Param:
    """A setting that is an operand in each version whose schema has `role`, and else an attribute."""

    name: str
    role: str = ""  # if it is not the name
    scalar: bool = False
    is_data: bool = False  # a backend computes with it, as with the bounds of Clip
    decides_shape: bool = True


@dataclass(slots=True)
class Statement:
    """An op on its way to another version. Steps edit it in place."""

    op: Op  # as it was at the start
    code: str
    operands: list[Value | None]  # without the parameters
    settings: dict[str, Any]  # attributes with their defaults, and parameters
    results: int
    range: Callable[[Value], Range]  # what is proved of an operand


@dataclass(frozen=True, slots=True)
class VersionStep:
    """What changed at a version, other than new dtypes, new attributes and moved parameters.

    `up` and `down` edit a statement that crosses the version, or decline.
    """

    version: int
    up: Callable[[Statement], None] | None = None
    down: Callable[[Statement], None] | None = None
    adds: Mapping[str, Collection[Any]] = field(default_factory=dict)  # values of attributes
    drops: Mapping[str, Collection[Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OpDef:
    """All that is true of one operator. Each function may decline where it cannot tell."""

    code: str
    traits: frozenset[Trait] = frozenset()
    parameters: Sequence[Param] = ()
    steps: Sequence[VersionStep] = ()
    # A shape for all results, or a list with a shape or a type for each. Without it, onnx is asked.
    infer: Callable[[Op], Any] | None = None
    # The first result's element type, where the schema does not tie it to an operand.
    dtype: Callable[[Op], DType | None] | None = None
    # The elements of a small integer result, from what is known of the operands': see `shapes.contents`.
    contents: Callable[[Op, tuple[int, ...]], Any] | None = None
    # The result, or a list of them, from one array for each operand.
    fold: Callable[..., Any] | None = None
    # Which elements of the result the standard leaves undefined, from the same arrays.
    undefined: Callable[..., Any] | None = None
    # Ops that tell which elements of the result in a slot a runtime has to write, or None for all.
    specified: Callable[[Op, Any, int], Value | None] | None = None
    # The result as a recipe on the first operand, which is carried out only when the file is written.
    view: Callable[[Op, Tensor], Tensor] | None = None
    # The first result's range in exact arithmetic, or a list with each result's.
    ranges: Callable[[Op, Callable[[Value], Range]], Range | list[Range]] | None = None
    # The axes of the first operand along which elements meet or move. Along the rest, slices stay apart.
    coupled_axes: Callable[[Op], Collection[int]] | None = None
    # Its static form for operands that are padded up to their bounds. The rules are in `bounding.rules`.
    padding: Callable[..., Any] | None = None
    # How many terms are summed for each element of the result.
    terms: Callable[[Op], Dim] | None = None
    draw: Callable[[Draw], Instance] | None = None
    # Roles, other than parameters, whose values decide the shape of a result.
    shaped_by: Collection[str] = ()
    # Attributes and optional operands that the types already tell, or that change no result.
    told_by_types: Collection[str] = ()
    # For list attributes, the element that means the same as leaving them out.
    neutral: Mapping[str, int] = field(default_factory=dict)
    # For an op with nested graphs: their input types at first, and once their results are fed back.
    body_inputs: Callable[..., Any] | None = None
    widened_inputs: Callable[..., Any] | None = None
    # For an op that onnx has no schema for: its operands and results as in "T T? -> T", the dtypes of each
    # such variable, and each attribute's default, or else its Python type.
    signature: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # What makes a feed valid: the operands that index a table, with its length; those that count the ones of
    # a mask; and those that are a cache, whose last axis but one grows.
    lookups: Callable[[Op], Mapping[int, Dim]] | None = None
    counting_slots: Collection[int] = ()
    cache_slots: Sequence[int] = ()
    # By what share of a row's peak a runtime may round the first operand before it computes.
    coarseness: Callable[[Op], float] | None = None
    # The operand that scales the first result, and with it the error of what `CANCELS`.
    gain: int | None = None
    version: int = KNOWN_OPSET  # the newest opset of its domain that this definition knows


class Deferred(NamedTuple):
    """A family of operators that is imported when one of its domain is asked for, or all that have one of its traits."""

    module: str
    domain: str
    traits: Collection[Trait]


DEFINITIONS: dict[str, OpDef] = {}  # of the families that have been imported
DEFERRED: list[Deferred] = []
OPAQUE = OpDef("")  # what is known of an operator that has no definition


def defer(package: str, modules: str, domain: str, *traits: Trait) -> Callable[[str], ModuleType]:
    """Register families that few models need, with every trait that they have. It returns the package's `__getattr__`."""
    DEFERRED.extend(Deferred(f"{package}.{each}", domain, traits) for each in modules.split())

    def family(name: str) -> ModuleType:
        if name not in modules.split():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return family


def definition_of(code: str) -> OpDef:
    if code not in DEFINITIONS:
        _import(lambda family: family.domain == code.rpartition(".")[0])
    return DEFINITIONS.get(code, OPAQUE)


def definitions() -> dict[str, OpDef]:
    """All of them, by code."""
    _import(bool)
    return DEFINITIONS


def _import(wanted: Callable[[Deferred], bool]) -> None:
    for family in filter(wanted, DEFERRED):
        import_module(family.module)


def define(codes: str, *traits: Trait, **parts: Any) -> None:
    """Register one definition for each of some op codes, which are parted by spaces."""
    closed = set(traits)
    for trait, implied in _IMPLIED:
        if trait in closed:
            closed.add(implied)
    for code in codes.split():
        DEFINITIONS[code] = OpDef(code, frozenset(closed), **parts)


def having(*traits: Trait, deferred: bool = True) -> frozenset[str]:
    """The codes of the operators that have any of these traits. The standard's own domain needs no `deferred` ones."""
    _import(lambda family: deferred and any(each in family.traits for each in traits))
    return frozenset(code for code, each in DEFINITIONS.items() if not each.traits.isdisjoint(traits))


def define_op(
    code: str, infer: Callable[[Op], Any], fold: Callable[..., Any] | None = None, *, version: int = 1
) -> None:
    """Define an operator of your own domain, such as `acme.SoftCube`, so that rules can make it.

    `infer(op)` gives the TensorType of its result, or a list of them. `fold(op, *arrays)` gives its
    values with numpy, which lets it be folded and validated. `version` is the opset of the domain.
    """
    domain, _, op_type = code.rpartition(".")
    if not domain or not op_type.isidentifier() or domain.startswith(("ai.onnx", "foreign")):
        raise InputError(f"{code!r} has to be in a domain of your own, as 'acme.SoftCube' is")
    if not callable(infer) or not (fold is None or callable(fold)):
        raise InputError(f"the type rule and the meaning of {code} have to be functions")
    definition_of(code)  # or a family that is imported later would undo this
    DEFINITIONS[code] = OpDef(code, infer=infer, fold=fold, version=version)
