"""Matrix products, Einsum and the determinant."""

from __future__ import annotations

import string
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..definition import Statement, Trait, VersionStep, define
from ..dims import Dim, Shape, agreed, broadcast, padded, product
from ..drawing import Draw, Instance
from ..errors import NeedsOpset, expect
from ..graph import Op, Value
from ..intervals import ANYTHING, Lookup, Range, add, loosened, multiply, summed
from ..payloads import Array
from ..tensor import Tensor
from .elementwise import on_values
from .movement import last_two_axes


def products_range(op: Op, of: Lookup) -> Range:
    """A sum of products of the first two operands, plus the third."""
    a, dtype = of(op.input), op.output.dtype
    # The first test also spares reading the weights.
    if a.may_be_infinite or op.attr("alpha", 1) != 1 or op.attr("beta", 1) != 1:
        return ANYTHING
    assert op.definition.terms is not None
    depth = op.definition.terms(op)
    total = summed(
        multiply(a, of(op.operands[1]))._replace(may_be_negative_zero=True), depth, dtype, partial=True
    )
    if (bias := op.optional(2)) is None:
        return total
    slack = (
        (total.magnitude + of(bias).magnitude)
        * (depth if isinstance(depth, int) and depth else 1)
        * dtype.epsilon
    )
    return loosened(add(total, of(bias)), 0, slack) if dtype.is_float else add(total, of(bias))


def matmul_shape(left: Shape, right: Shape) -> Shape:
    expect(left and right, "an operand is a scalar")
    agreed(left[-1], right[-2] if len(right) > 1 else right[0])
    columns = right[-1:] if len(right) > 1 else ()
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns


def matmul_shapes(d: Draw, least: int = 0) -> tuple[tuple[int, ...], tuple[int, ...]]:
    batch, (rows, depth, columns) = d.shape(0, 3, least=1), d.shape(3, 3, least)
    left = (depth,) if d.chance(0.1) else (*d.broadcastable(batch), rows, depth)
    right = (depth,) if d.chance(0.1) else (*d.one_of((), d.broadcastable(batch)), depth, columns)
    return left, right


define(
    "MatMul",
    Trait.CONTRACTS,
    Trait.MODULAR,
    Trait.WHOLE,
    infer=lambda op: matmul_shape(op.input.shape, op.operands[1].shape),
    fold=on_values(np.matmul),
    ranges=products_range,
    coupled_axes=lambda op: (op.input.rank - 1,),
    terms=lambda op: op.input.shape[-1],
    draw=lambda d: d.instance(*map(d.data, matmul_shapes(d))),
)


def _as_multiplied(shape: Shape, transposed: int) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape


def _gemm_shape(op: Op) -> Shape:
    left, right = op.operands[:2]
    expect(right.rank == 2 and (left.rank == 2 or op.kind.version >= 29), "it takes matrices")
    shape = matmul_shape(
        _as_multiplied(left.shape, op.attr("transA")), _as_multiplied(right.shape, op.attr("transB"))
    )
    if (bias := op.optional(2)) and bias.known_shape is not None:
        fits = zip(padded(bias.shape, len(shape)), shape, strict=True)
        expect(all(a == 1 or agreed(a, b) is not None for a, b in fits), "its bias does not broadcast")
    return shape


def _gemm(op: Op, a: Array, b: Array, c: Array | None = None) -> Any:
    left = a.swapaxes(-1, -2) if op.attr("transA") and a.ndim > 1 else a
    total = op.attr("alpha") * (left @ (b.T if op.attr("transB") else b))
    return total if c is None or not op.attr("beta") else total + op.attr("beta") * c


def _unused_bias_left_out(s: Statement) -> None:
    if not s.settings["beta"]:  # whether 0 times a NaN counts was open before
        del s.operands[2:]


def _only_matrices(s: Statement) -> None:
    if s.op.input.rank != 2:
        raise NeedsOpset("before opset 29, Gemm takes only matrices")
    _unused_bias_left_out(s)


def _bias_required(s: Statement) -> None:
    if len(s.operands) < 3 or s.operands[2] is None:
        s.operands[2:] = [Value.constant(Tensor.of([-0.0], s.op.input.dtype), "no_bias")]


def _gemms(d: Draw) -> Instance:
    rows, depth, columns = d.shape(3, 3, least=1)
    first, second = d.flag(), d.flag()
    outer = d.shape(0, 2, least=1) if d.kind.version >= 29 else ()
    left = d.data((*outer, *((depth, rows) if first else (rows, depth))))
    right = d.data((columns, depth) if second else (depth, columns))
    bias = d.data(d.one_of((columns,), d.broadcastable((rows, columns))))
    scales = {"alpha": d.maybe(2.0), "beta": d.one_of(None, None, 0.5, 0.0)} if d.dtype().is_float else {}
    return d.instance(
        left, right, bias if d.kind.version < 11 else d.maybe(bias), transA=first, transB=second, **scales
    )


define(
    "Gemm",
    Trait.CONTRACTS,
    steps=[VersionStep(11, down=_bias_required), VersionStep(29, _unused_bias_left_out, _only_matrices)],
    infer=_gemm_shape,
    fold=_gemm,
    ranges=products_range,
    terms=lambda op: op.operands[1].shape[-1 if op.attr("transB") else 0],
    draw=_gemms,
)


class Equation(NamedTuple):
    """A label for each axis of each operand and of the result, with the ellipsis spelt out."""

    terms: list[str]
    result: str
    sizes: dict[str, Dim]  # once the operands are broadcast


def equation(op: Op) -> Equation:
    written = op.attr("equation").replace(" ", "")
    given, arrow, result = written.partition("->")
    terms = given.split(",")
    expect(len(terms) == len(op.operands), "it has not one term for each operand")
    spare = "".join(sorted(set(string.ascii_letters + "αβγδεζηθ") - set(written)))
    widths = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, op.operands, strict=True)]
    dots = spare[: max(widths)]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label, n in Counter(given).items() if n == 1 and label.isalpha())
        )
    spelt = [
        term.replace("...", dots[len(dots) - width :]) for term, width in zip(terms, widths, strict=True)
    ]
    sizes: dict[str, Dim] = {}
    for term, x in zip(spelt, op.operands, strict=True):
        expect(len(term) == x.rank, f"the term {term!r} does not fit rank {x.rank}")
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    result = result.replace("...", dots)
    expect(set(result) <= sizes.keys(), "its result has a label that no operand has")
    return Equation(spelt, result, sizes)


def _einsum_shape(op: Op) -> Shape:
    found = equation(op)
    return tuple(found.sizes[label] for label in found.result)


def _einsum_terms(op: Op) -> Dim:
    found = equation(op)
    return product(size for label, size in found.sizes.items() if label not in found.result)


def _einsums(d: Draw) -> Instance:
    sizes = {label: d.between(1, 3) for label in "ijkl"}
    terms = ["".join(d.rng.sample("ijkl", d.between(1, 3))) for _ in range(d.one_of(1, 2, 2, 3))]
    if len(terms) == 1 and d.chance(0.3):
        terms[0] += terms[0][0]
    labels = sorted(set("".join(terms)))
    batch = d.shape(1, 2, least=1) if d.chance(0.3) else None
    dots = "" if batch is None else "..."
    result = f"->{dots}" + "".join(d.rng.sample(labels, d.between(0, len(labels)))) if d.chance(0.8) else ""
    shapes = [[*(batch or ()), *(sizes[label] for label in term)] for term in terms]
    if len(terms) > 1 and d.chance(0.3):  # a label of size 1 broadcasts
        shapes[0][0] = 1
    return d.instance(*map(d.data, shapes), equation=",".join(dots + term for term in terms) + result)


define("Einsum", Trait.CONTRACTS, Trait.MISINFERRED, infer=_einsum_shape, terms=_einsum_terms, draw=_einsums)


def _grouped_products(d: Draw) -> Instance:
    (rows, depth, columns, groups, picks), transposed = d.shape(5, 5, least=1), d.flag()
    weights = d.data((groups, columns, depth) if transposed else (groups, depth, columns))
    chosen, bias = d.within((rows, picks), 0, groups - 1, 2), d.maybe(d.data((groups, columns)))
    return d.instance(d.data((rows, depth)), weights, chosen, bias, transB=transposed)


define(
    "GroupedMatMul",
    Trait.SOUND_BODY,
    Trait.CONTRACTS,
    infer=lambda op: (*op.operands[2].shape, op.operands[1].shape[1 if op.attr("transB") else 2]),
    terms=lambda op: op.input.shape[-1],
    draw=_grouped_products,
)


def _determinant_shape(op: Op) -> Shape:
    *batch, rows, columns = op.input.shape
    agreed(rows, columns)
    return tuple(batch)


define(
    "Det",
    Trait.OPEN_ON_INFINITY,
    Trait.CANCELS,
    infer=_determinant_shape,
    coupled_axes=last_two_axes,
    terms=lambda op: product(op.input.shape[-2:]),
    draw=lambda d: d.instance(d.data((*d.shape(0, 2, least=1), *[d.between(1, 5)] * 2))),
)
