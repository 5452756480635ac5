"""Gemm, MatMul, Einsum and Det."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from onnxlower.backend import Cause
from onnxlower.ir import INT32, Declined, Dim, Op, Value, broadcast, ops, product, require, static

from ..engine import Builder, rule
from . import bounded
from .facts import flag
from .layout.placement import layout_of
from .precision import rounds_floats, widened
from .reductions import exactly_reduced
from .scaling import scaled_product, times
from .tables import MAX_BRANCHES, require_room, with_axis

MAX_ELIMINATED_ROWS = 256


def _swapped(b: Builder, x: Value, swaps: int) -> Value:
    return b.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if swaps and x.rank > 1 else x


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    if factor != 1 and not x.dtype.is_float:
        raise Declined("it scales integers by a float")
    return times(b, x, factor) if factor != 1 else x


def _bias(op: Op) -> Value | None:
    bias = op.optional(2)
    return bias if op.attr("beta") else None


@rule("Gemm", rounds=True, within=2, mends=Cause)
def gemm_as_matmul(op: Op, b: Builder) -> Value:
    """alpha A' B' + beta C."""
    left, right = _swapped(b, op.input, op.attr("transA")), _swapped(b, op.operands[1], op.attr("transB"))
    total = scaled_product(b, partial(b.op, "MatMul"), left, right, op.attr("alpha"))
    return b.add(total, _scaled(b, bias, op.attr("beta"))) if (bias := _bias(op)) else total


def _plane(rows: Dim, limit: int | None) -> tuple[Dim, Dim]:
    if limit is None or not isinstance(rows, int):
        return rows, 1
    width = next(each for each in range(1, rows + 1) if rows % each == 0 and rows // each <= limit)
    return rows // width, width


@rule("MatMul", "Gemm", rounds=True, within=2)
def constant_product_as_conv(op: Op, b: Builder) -> Value | None:
    """x W is a 1x1 Conv over an image whose channels are the columns of x."""
    (x, weights), bias, handler = op.operands[:2], _bias(op), b.handler
    if handler is None or not b.is_constant(weights) or product(weights.shape[:-2]) != 1:
        return None
    if not x.dtype.is_float or op.attr("alpha", 1) != 1 or 0 in (*x.shape, *weights.shape):
        return None
    x, depth = (
        _swapped(b, x, op.attr("transA")),
        weights.shape[-1 if op.attr("transB") or weights.rank == 1 else -2],
    )
    columns = static([product(weights.shape)])[0] // static([depth])[0]
    if bias and (
        op.attr("beta") != 1
        or product(bias.shape) != columns
        or bias.shape[-1:] != (columns,)
        or not b.is_constant(bias)
    ):
        return None
    if not op.attr("transB"):
        weights = _untransposed(b, b.reshape(weights, (depth, columns)))
    plane = _plane(product(x.shape[:-1]), layout_of(b).max_dim)
    image = b.transpose(b.reshape(x, (1, *plane, depth)), (0, 3, 1, 2))
    made = b.op(
        "Conv", image, b.reshape(weights, (columns, depth, 1, 1)), bias and b.reshape(bias, (columns,))
    )
    return b.reshape(b.transpose(made, (0, 2, 3, 1)), op.output.shape)


def _untransposed(b: Builder, matrix: Value) -> Value:
    earlier = b.producer(matrix, "Transpose")
    return (
        earlier.input if earlier and earlier.attr("perm", (1, 0)) == (1, 0) else b.transpose(matrix, (1, 0))
    )


@rule("MatMul", mends=Cause.FORM, within=2)
def matmul_in_blocks(op: Op, b: Builder) -> Value | None:
    """Halve rows, depth or columns, until the target takes the sizes."""
    left, right = op.operands
    if left.rank < 2 or right.rank < 2:
        return None
    ranks = {"A": left.rank, "B": right.rank, "Y": op.output.rank}
    long = {
        (each.role, each.axis - ranks[each.role])
        for each in b.refusals
        if each.role in ranks and each.axis is not None
    }
    places = ({("A", -2), ("Y", -2)}, {("A", -1), ("B", -2)}, {("B", -1), ("Y", -1)})
    given = static((left.shape[-2], left.shape[-1], right.shape[-1]))
    sizes = [size * bool(long & each) for size, each in zip(given, places, strict=True)]
    longest = max(sizes)
    if longest < 2:
        return None
    halves = [(0, longest // 2), (longest // 2, longest)]
    if sizes[0] == longest:
        return b.concat([b.op("MatMul", b.slice(left, -2, *half), right) for half in halves], -2)
    if sizes[2] == longest:
        return b.concat([b.op("MatMul", left, b.slice(right, -1, *half)) for half in halves], -1)
    b.rounds()
    return b.add(*(b.op("MatMul", b.slice(left, -1, *half), b.slice(right, -2, *half)) for half in halves))


@rule("MatMul", last_resort=True, within=2)
def matmul_as_sum_of_products(op: Op, b: Builder) -> Value | None:
    """Broadcast, multiply and sum. It takes memory for every product."""
    left, right = op.operands
    if left.rank < 2 or right.rank < 2:
        return None
    require_room(product(op.output.shape), left.shape[-1])
    rounds_floats(op, b)
    terms = b.mul(
        b.reshape(left, (*left.shape, 1)), b.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    )
    return exactly_reduced(b, "ReduceSum", terms, -2)


@rule("MatMul", mends=(Cause.LAYOUT, Cause.OP))
def vector_as_matrix(op: Op, b: Builder) -> Value | None:
    """A vector is a matrix of one row or column."""
    left, right = op.operands
    if min(left.rank, right.rank) > 1:
        return None
    left = left if left.rank > 1 else b.reshape(left, (1, *left.shape))
    right = right if right.rank > 1 else b.reshape(right, (*right.shape, 1))
    return b.reshape(b.op("MatMul", left, right), op.output.shape)


def _diagonals(b: Builder, x: Value, labels: str) -> tuple[Value, str]:
    while repeated := next((label for label in labels if labels.count(label) > 1), ""):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        others = [axis for axis in range(x.rank) if axis not in (first, second)]
        (size,) = static([x.shape[first]])
        flat = b.reshape(
            b.transpose(x, [*others, first, second]), (*(x.shape[a] for a in others), size * size)
        )
        x, labels = b.slice(flat, -1, 0, size * size, size + 1), "".join(labels[a] for a in others) + repeated
    return x, labels


def _summed_out(b: Builder, x: Value, labels: str, needed: str) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    if x.dtype.is_float:
        x = b.reduce("ReduceSum", x, axes, keep=False)
    else:
        x = reduce(partial(exactly_reduced, b, "ReduceSum"), reversed(axes), x)
    return x, "".join(label for label in labels if label in needed)


def _contracted(b: Builder, left: Value, p: str, right: Value, q: str, needed: str) -> tuple[Value, str]:
    batch = [label for label in p if label in q and label in needed]
    inner = [label for label in p if label in q and label not in needed]
    rows, columns = [label for label in p if label not in q], [label for label in q if label not in p]
    sizes = {
        label: broadcast(*([x.shape[s.index(label)]] for x, s in ((left, p), (right, q)) if label in s))[0]
        for label in p + q
    }

    def matrices(x: Value, labels: str, first: list[str], second: list[str]) -> Value:
        x = b.expand(
            x, [sizes[label] if label in inner else size for label, size in zip(labels, x.shape, strict=True)]
        )
        x = b.transpose(x, [labels.index(label) for label in (*batch, *first, *second)])
        return b.reshape(
            x, (*x.shape[: len(batch)], *(product(sizes[each] for each in side) for side in (first, second)))
        )

    made = b.op(
        "MatMul" if inner else "Mul", matrices(left, p, rows, inner), matrices(right, q, inner, columns)
    )
    labels = "".join((*batch, *rows, *columns))
    return b.reshape(made, [sizes[label] for label in labels]), labels


@rule("Einsum", mends=Cause, within=2)
def einsum_as_matmuls(op: Op, b: Builder) -> Value:
    """Contract the operands two at a time, from the left."""
    terms, result, _ = ops.products.equation(op)
    if op.input.dtype.is_float and (len(terms) > 2 or set("".join(terms)) - set(result)):
        b.rounds()
    sides = [_diagonals(b, x, labels) for x, labels in zip(op.operands, terms, strict=True)]
    total, labels = _summed_out(b, *sides[0], result + "".join(terms[1:]))
    for position, side in enumerate(sides[1:], 2):
        needed = result + "".join(terms[position:])
        total, labels = _contracted(b, total, labels, *_summed_out(b, *side, needed + labels), needed)
    return b.transpose(total, [labels.index(label) for label in result])


def _item_by_item(b: Builder, op: Op, multiply: Callable[[Value, Value], Value]) -> Value:
    """A MatMul by products of plain matrices."""
    left, right = _as_batches(b, *op.operands)
    (count,) = static(left.shape[:1])
    require(0 < count <= MAX_BRANCHES, f"it would take more than {MAX_BRANCHES} branches")
    sides = [
        b.split(b.reshape(x, (count * x.shape[1], x.shape[2])), 0, static(x.shape[1:2]) * count)
        for x in (left, right)
    ]
    return b.reshape(b.concat(list(map(multiply, *sides)), 0), op.output.shape)


@rule("MatMul", mends=Cause.OP, rounds=True, within=2)
def matmul_as_gemm(op: Op, b: Builder) -> Value:
    """The batch joins the rows if the right side has none. Else there is one Gemm for each item of it."""
    return _item_by_item(b, op, lambda left, right: b.op("Gemm", left, right, [0] if b.opset < 11 else None))


@rule("MatMul(left, right)", mends=Cause.LAYOUT, last_resort=True, within=2)
def matmul_item_by_item(op: Op, left: Value, right: Value, b: Builder) -> Value | None:
    """For a target whose MatMul has no batch."""
    if max(left.rank, right.rank) < 3 or layout_of(b).min_rank > 2:
        return None
    rounds_floats(op, b)
    return _item_by_item(b, op, partial(b.op, "MatMul"))


@rule("MatMul(left, right)", mends=Cause.OP, within=2)
def matmul_as_einsum(op: Op, left: Value, right: Value, b: Builder) -> Value:
    """With the batch merged into one axis."""
    rounds_floats(op, b)
    left, right = _as_batches(b, left, right)
    return b.reshape(b.op("Einsum", left, right, equation="bij,bjk->bik"), op.output.shape)


def _as_batches(b: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    """Two stacks with equally many matrices."""
    left = left if left.rank > 1 else with_axis(b, left, 0)
    right = right if right.rank > 1 else with_axis(b, right, 1)
    if product(right.shape[:-2]) == 1:
        return b.reshape(left, (1, product(left.shape[:-1]), left.shape[-1])), b.reshape(
            right, (1, *right.shape[-2:])
        )
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    left, right = (
        b.reshape(b.expand(x, (*batch, *x.shape[-2:])), (product(batch), *x.shape[-2:]))
        for x in (left, right)
    )
    return left, right


@rule("MatMul(left, right)", mends=Cause.FORM, last_resort=True, within=2)
def matmul_without_broadcasting(op: Op, left: Value, right: Value, b: Builder) -> Value | None:
    """Both operands get the same batch, in one axis."""
    if left.rank == right.rank == 3 and left.shape[0] == right.shape[0]:
        return None
    rounds_floats(op, b)
    return b.reshape(b.op("MatMul", *_as_batches(b, left, right)), op.output.shape)


@rule("MatMul(left, right)", mends=Cause.OP, rounds=True, within=2, last_resort=True)
def matmul_as_grouped_conv(op: Op, left: Value, right: Value, b: Builder) -> Value:
    """Each item of the batch is a group, whose weights are the left matrix and whose image is the right one."""
    require(
        left.dtype.is_float and 0 not in (*left.shape, *right.shape), "a Conv takes floats, and no empty axis"
    )
    left, right = _as_batches(b, left, right)
    count, rows, depth = static(left.shape)
    image, weights = (
        b.reshape(right, (1, count * depth, right.shape[2], 1)),
        b.reshape(left, (count * rows, depth, 1, 1)),
    )
    return b.reshape(b.op("Conv", image, weights, group=count), op.output.shape)


@rule("Gemm", mends=Cause.FORM, rounds=True, within=2)
def gemm_in_plain_form(op: Op, b: Builder) -> Value | None:
    """Factors, transposes and the bias are taken out, or the second operand is transposed, as the target has it."""
    left, flipped = _swapped(b, op.input, op.attr("transA")), bool(op.attr("transB"))
    wanted = flipped != any(each.attribute == "transB" for each in b.refusals)
    right, bias = _swapped(b, op.operands[1], wanted != flipped), _bias(op)
    plain = op.attr("alpha") == op.attr("beta") == 1
    inside = (
        bias if plain and not any(e.role == "C" or e.attribute == "operands" for e in b.refusals) else None
    )
    if (left, right, inside) == (op.input, op.operands[1], bias) and plain:
        return None
    zero = [0] if b.opset < 11 else None
    total = scaled_product(
        b, lambda x, y: b.op("Gemm", x, y, inside or zero, transB=int(wanted)), left, right, op.attr("alpha")
    )
    return b.add(total, _scaled(b, bias, op.attr("beta"))) if bias and not inside else total


def _eliminated(b: Builder, matrices: Value) -> tuple[Value, Value]:
    """One step of Gaussian elimination: each pivot, signed by its swap, and the smaller matrices that are left."""
    count, size, _ = static(matrices.shape)
    place = b.op("ArgMax", b.op("Abs", b.slice(matrices, 2, 0, 1)), axis=1)
    row = b.op("GatherElements", matrices, b.expand(b.cast(place, INT32), (count, 1, size)), axis=1)
    swapped = b.op("Equal", place, bounded.arange(1, size)[:, None])
    rest = b.op("Where", swapped, b.slice(matrices, 1, 0, 1), b.slice(matrices, 1, 1, size))
    pivot = b.slice(row, 2, 0, 1)
    factors = b.div(b.slice(rest, 2, 0, 1), b.add(pivot, flag(b, "Equal", pivot, 0, pivot.dtype)))
    sign = b.sub(b.mul(flag(b, "Equal", place, 0, pivot.dtype), 2), 1)
    return b.mul(pivot, sign), b.sub(b.slice(rest, 2, 1, size), b.mul(factors, b.slice(row, 2, 1, size)))


@rule("Det(x)", mends=Cause, rounds=True, within=8)
def determinant_by_elimination(op: Op, x: Value, b: Builder) -> Value:
    """The product of the pivots, each the largest of its column. It takes one step for each row."""
    (size,) = static(x.shape[-1:])
    require(
        0 < size <= MAX_ELIMINATED_ROWS and 0 not in x.shape,
        f"only 1 to {MAX_ELIMINATED_ROWS} rows are eliminated",
    )
    matrices, pivots = b.reshape(widened(b, x), (product(x.shape[:-2]), size, size)), []
    for _ in range(size - 1):
        pivot, matrices = _eliminated(b, matrices)
        pivots.append(pivot)
    return b.cast(b.reshape(reduce(b.mul, [*pivots, matrices]), op.output.shape), x.dtype)
