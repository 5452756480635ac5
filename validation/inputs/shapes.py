"""The sizes to try for a model's open dimensions. Models constrain them silently, so many will not run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from onnxlower.ir import NONEMPTY, ContainerType, Dim, Module, Symbolic, TensorType, Type, Value

Sizes = dict[Symbolic, int]
_SMALL = (2, 3, 5, 7, 4, 6)  # primes first, so that no two axes or their products can be mistaken
_VARIED = 6  # dimensions that also get a size of their own


def size_plans(module: Module, inputs: Iterable[Value]) -> list[Sizes]:
    """The most telling first: sizes that all differ, then ones, then larger ones.

    A model may take only some. 32, 64 and 224 are for images, whose strides have to divide them.
    """
    first: dict[Symbolic, bool] = {}  # whether it leads its tensor, as a batch does
    for value in inputs:
        for axis, dim in _open_dims(value.type):
            first.setdefault(dim, axis == 0)
    dims = list(first)
    others = [dim for dim in dims if not first[dim]]

    def plan(batch: int, *sizes: int) -> Sizes:
        return dict.fromkeys(dims, batch) | {dim: sizes[i % len(sizes)] for i, dim in enumerate(others)}

    distinct = {dim: _SMALL[i % len(_SMALL)] for i, dim in enumerate(dims)}
    plans = [
        *(plan(batch, 2) | sizes for batch, sizes in _decoding_steps(module, first)),
        distinct,
        plan(1, 1),
        plan(1, 32, 64),
        plan(2, 3),
        plan(3, 13, 8, 11),
        plan(4, 2),
        plan(1, 32),
        plan(2, 2),
    ]
    # A mask may have to be as long as a cache and the new tokens together, and the cache may be empty.
    plans += [plan(2, 3) | {dim: 6} for dim in others[:_VARIED]]
    if NONEMPTY not in module.grants.assumptions:
        plans += [plan(2, 3) | {dim: 0} for dim in _cache_lengths(module)[:_VARIED] if dim in first]
    plans += [distinct | {dim: 1} for dim in dims[:_VARIED]]
    plans += [plan(17, 2), plan(1, 224)]
    return list({tuple(each.values()): each for each in plans}.values())


def _decoding_steps(module: Module, dims: Collection[Symbolic]) -> Iterator[tuple[int, Sizes]]:
    """A token after a cache, a prompt, and more tokens after a cache. The mask is as long as both together."""
    caches = [dim for dim in _cache_lengths(module) if dim in dims]
    sequences = [
        v.shape[1] for v in module.graph.inputs if len(v.known_shape or ()) == 2 and not v.dtype.is_float
    ]
    if not caches or not sequences:
        return
    steps = [(2, 1, 5), *([(1, 4, 0)] if NONEMPTY not in module.grants.assumptions else []), (1, 3, 4)]
    for batch, tokens, past in steps:
        new = sequences[0] if isinstance(sequences[0], int) else tokens
        sizes: dict[Dim, int] = dict.fromkeys(sequences, past + new) | {sequences[0]: new}
        sizes |= dict.fromkeys(caches, past) | _cache_widths(module)
        yield batch, {dim: size for dim, size in sizes.items() if isinstance(dim, Symbolic)}


def _cache_widths(module: Module) -> dict[Dim, int]:
    """A model may leave open what only one size fits: that of the cache which the op gives back."""
    pairs = (
        (op.optional(slot), present)
        for op in module.graph.walk()
        for slot, present in zip(op.definition.cache_slots, op.outputs[1:], strict=False)
    )
    widths = ((a.shape[-1], b.shape[-1]) for a, b in pairs if a and b and a.known_shape and b.known_shape)
    return {dim: size for dim, size in widths if isinstance(size, int)}


def _open_dims(type_: Type | None) -> Iterator[tuple[int, Symbolic]]:
    if isinstance(type_, ContainerType):
        yield from _open_dims(type_.element)
    elif isinstance(type_, TensorType):
        yield from ((axis, dim) for axis, dim in enumerate(type_.shape or ()) if isinstance(dim, Symbolic))


def _cache_lengths(module: Module) -> list[Symbolic]:
    """The axes along which an input is joined to something else."""
    graph = module.graph
    joined = [
        (op, value)
        for op in graph.walk()
        if op.code == "Concat"
        for value in op.operands
        if value in graph.inputs
    ]
    lengths = [
        value.shape[op.attr("axis", 1)] for op, value in joined if value.known_shape and op.output.known_shape
    ]
    cached = (op.optional(slot) for op in graph.walk() for slot in op.definition.cache_slots)
    lengths += [v.shape[-2] for v in cached if v and v in graph.inputs and len(v.known_shape or ()) > 2]
    return list(dict.fromkeys(dim for dim in lengths if isinstance(dim, Symbolic)))
