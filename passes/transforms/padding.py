"""Makes a module static up to the bounds of its sizes. An op without a rule for padding is first taken apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from onnxlower.backend import Padding
from onnxlower.ir import (
    Declined,
    FrozenMap,
    InputError,
    Module,
    Op,
    Unbounded,
    Value,
    has_static_shape,
    require,
    unknown_name,
)

from ..analysis.unrolling import MAX_UNROLLED, unrolled_size
from ..engine import RuleSet, Run, rewrite
from .decomposing import decomposed
from .opsets import with_opset, without_unused_functions

_OPSET = 13  # the first in which the padding rules can say all that they make


def _is_in_the_way(refused: Counter[str], op: Op) -> bool:
    """At first where it may mix padding, and the second time each op of its type."""
    return refused[op.code] > 1 or (refused[op.code] == 1 and _may_mix_padding(op))


def _may_mix_padding(op: Op) -> bool:
    if op.definition.coupled_axes and all(map(has_static_shape, op.operands[1:])):
        with suppress(Declined, IndexError):
            return not all(isinstance(op.input.shape[axis], int) for axis in op.definition.coupled_axes(op))
    return not all(map(has_static_shape, op.reads))


def padded(module: Module, bounds: Mapping[str, int]) -> Module:
    """Declines with the flag to give if a bound is missing, and with the name of an op that cannot be padded."""
    from onnxlower.ir import bounding  # few commands need it

    if Padding.of(module.metadata):
        raise InputError("the model is padded already")
    shapes = bounding.open_dimensions(module)
    dims, grants = _sorted(module, bounds, shapes)
    if lacking := {
        dim: None for shape in shapes.values() for dim in shape if isinstance(dim, str) and dim not in dims
    }:
        raise Unbounded(dict.fromkeys(lacking, float("inf")))
    run, refused = Run(module), Counter[str]()
    if not any(key.endswith(":trips") for key in grants):
        loops = sum(unrolled_size(op, run.bounds) for op in module.graph.ops if op.attrs.graphs)
        require(loops <= MAX_UNROLLED, f"its loops would unroll to more than {MAX_UNROLLED:,} ops")
    module = _in_a_rich_opset(module, run)
    first = None
    while True:
        try:
            made = bounding.with_padding(module, dims, _places(module, grants))
            break
        except bounding.NoRule as missing:
            first = first or missing
            refused[missing.op.code] += 1
            if refused[missing.op.code] > 2:
                raise (
                    first if missing.op.origin and missing.op.origin.node == first.op.label else missing
                ) from None
            module = decomposed(module, run, partial(_is_in_the_way, refused))
    outputs = {port.name: port.name in made.open_outputs for port in module.graph.ports}
    record = Padding(dims, shapes, outputs, grants, [each._asdict() for each in made.sizes])
    return replace(
        without_unused_functions(made.module, run), metadata=FrozenMap(module.metadata | record.as_metadata())
    )


def _in_a_rich_opset(module: Module, run: Run) -> Module:
    if module.opset >= _OPSET:
        return module
    try:
        return with_opset(module, run, _OPSET)
    except Declined:  # an op's parameters may have to be folded first
        return with_opset(rewrite(module, run, RuleSet()), run, _OPSET)


def _sorted(
    module: Module, bounds: Mapping[str, int], shapes: Mapping[str, list[str | int]]
) -> tuple[dict[str, int], dict[str, int]]:
    """The bounds of input dimensions, and the grants."""
    by_place = {
        f"{name}:{axis}": dim
        for name, shape in shapes.items()
        for axis, dim in enumerate(shape)
        if isinstance(dim, str)
    }
    by_name = by_place | {dim: dim for dim in by_place.values()}
    dims, grants, tensors = dict[str, int](), dict[str, int](), _by_name(module)
    for key, bound in bounds.items():
        tensor, _, axis = key.rpartition(":")
        if not isinstance(bound, int) or bound < 1:
            raise InputError(f"the bound of {key} has to be a whole number from 1, not {bound!r}")
        if key in by_name:
            if dims.setdefault(by_name[key], bound) != bound:
                raise InputError(f"--bound is given twice for {by_name[key]!r}")
        elif tensor in shapes:
            raise InputError(f"the input {tensor!r} has no open axis {axis}: its shape is {shapes[tensor]}")
        elif not tensor:
            raise unknown_name("open dimension", key, by_place.values())
        elif tensor not in tensors:
            raise unknown_name("tensor", tensor, tensors)
        elif axis.removeprefix("-").isdecimal() or (axis == "trips" and tensors[tensor][0][0].code == "Loop"):
            grants[key] = bound
        else:
            raise InputError(
                f"--bound {key}: {axis!r} is neither an axis, nor the `trips` of a Loop that makes this tensor"
            )
    return dims, grants


def _by_name(module: Module) -> dict[str, list[tuple[Op, Value]]]:
    found: dict[str, list[tuple[Op, Value]]] = {}
    for op in module.graph.walk():
        for value in op.results:
            found.setdefault(value.name, []).append((op, value))
    return found


def _places(module: Module, grants: Mapping[str, int]) -> dict[tuple[Value, int | str], int]:
    tensors, places = _by_name(module), dict[tuple[Value, int | str], int]()
    for key, bound in grants.items():
        name, _, axis = key.rpartition(":")
        if name not in tensors:
            raise Declined(
                f"the tensor {name!r} was merged with another", "give its --bound for a tensor before it"
            )
        places |= {(value, axis if axis == "trips" else int(axis)): bound for _, value in tensors[name]}
    return places
