"""The range of each op's first result, in exact arithmetic, from those of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from onnxlower.ir import (
    BOOL,
    PLAIN,
    Declined,
    Dim,
    Op,
    Tensor,
    Value,
    axis_of,
    families,
    parameter,
    product,
    reduced_axes,
)

from . import interval
from .interval import ANYTHING, INF, Range, absolute, add, integers, loosened, multiply, negate, summed, union

Lookup = Callable[[Value], Range]
Transfer = Callable[[Op, Lookup], Range]
TRANSFERS: dict[str, Transfer] = {}
_MAX_SIZE = 2**63 - 1


def transfer(*codes: str) -> Callable[[Transfer], Transfer]:
    def register(function: Transfer) -> Transfer:
        TRANSFERS.update(dict.fromkeys(codes, function))
        return function

    return register


def exactly(number: float) -> Range:
    if math.isnan(number):
        return Range(0, 0)
    integral = math.isinf(number) or number == int(number)
    return Range(number, number, integral, False, number == 0 and math.copysign(1, number) < 0)


def _count(dim: Dim) -> int | None:
    return dim if isinstance(dim, int) else None


def last_position(dim: Dim) -> Range:
    return integers(0, max(dim - 1, 0) if isinstance(dim, int) else _MAX_SIZE)


@transfer(*families.REARRANGING, "TopK", "GlobalMaxPool")
def _same(op: Op, of: Lookup) -> Range:
    return of(op.input)


@transfer("Concat")
def _any_operand(op: Op, of: Lookup) -> Range:
    return union(map(of, op.operands))


@transfer("Where")
def _where(op: Op, of: Lookup) -> Range:
    condition, chosen, other = op.operands
    test = of(condition)
    return union(of(branch) for branch, bit in ((chosen, 1), (other, 0)) if test.low <= bit <= test.high)


@transfer("Trilu")
def _trilu(op: Op, of: Lookup) -> Range:
    return union([of(op.input), exactly(0)])


@transfer("Pad")
def _pad(op: Op, of: Lookup) -> Range:
    fill = op.optional(2)
    return union([of(op.input), of(fill) if fill else exactly(op.attr("value", 0))])


@transfer("ScatterND", "ScatterElements")
def _scatter(op: Op, of: Lookup) -> Range:
    if op.attr("reduction", "none") in ("add", "mul"):
        return ANYTHING
    return union([of(op.input), of(op.operands[2])])


@transfer("OneHot")
def _one_hot(op: Op, of: Lookup) -> Range:
    return of(op.operands[2])


@transfer("ConstantOfShape")
def _fill(op: Op, _: Lookup) -> Range:
    return interval.of_tensor(op.attr("value") or Tensor.of(0.0))


@transfer("Shape", "Size")
def _size(op: Op, _: Lookup) -> Range:
    return integers(0, _MAX_SIZE)


@transfer("NonZero")
def _non_zero(op: Op, _: Lookup) -> Range:
    return union(map(last_position, op.input.shape or (1,)))


@transfer("ArgMax", "ArgMin")
def _position(op: Op, _: Lookup) -> Range:
    return last_position(op.input.shape[axis_of(op)])


@transfer("Range")
def _range(op: Op, of: Lookup) -> Range:
    start, limit, _ = map(of, op.operands)
    return ANYTHING if op.output.dtype.is_float else union([start, limit])


@transfer("Cast")
def _cast(op: Op, of: Lookup) -> Range:
    a, source, dtype = of(op.input), op.input.dtype, op.output.dtype
    if dtype is BOOL:
        return integers(int(not a.has_zero), int(a.may_be_nan or a.magnitude > 0))
    if source not in PLAIN and not source.is_integer:
        return ANYTHING
    if dtype.is_float:
        underflows = a.low < 0 and not a.integral and not dtype.holds(source)
        return a._replace(may_be_negative_zero=a.may_be_negative_zero or underflows)
    return integers(math.trunc(a.low), math.trunc(a.high)) if a.finite else ANYTHING


@transfer("Add", "Sum")
def _add(op: Op, of: Lookup) -> Range:
    first, *rest = map(of, op.operands)
    for each in rest[:-1]:
        first = interval.in_dtype(add(first, each), op.output.dtype)
    # The order of a longer sum is open, so its rounding is too.
    return (
        add(first, rest[-1])
        if len(rest) == 1 or (rest and add(first, rest[-1]).fits(op.output.dtype))
        else ANYTHING
    )


@transfer("Sub")
def _sub(op: Op, of: Lookup) -> Range:
    return add(of(op.input), negate(of(op.operands[1])))


@transfer("Neg")
def _neg(op: Op, of: Lookup) -> Range:
    return negate(of(op.input))


@transfer("Abs")
def _abs(op: Op, of: Lookup) -> Range:
    return absolute(of(op.input))


@transfer("Mul", "And")
def _mul(op: Op, of: Lookup) -> Range:
    left, right = op.operands
    return interval.square(of(left)) if left is right else multiply(of(left), of(right))


@transfer("Div")
def _div(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands)
    if op.output.dtype.is_float:
        return loosened(interval.divide(a, b), 2 * op.output.dtype.epsilon)
    size = int(a.magnitude) // max(1, int(absolute(b).low))
    same_sign = (a.low >= 0 and b.low >= 0) or (a.high <= 0 and b.high <= 0)
    return integers(0 if same_sign else -size, size)


@transfer("Reciprocal")
def _reciprocal(op: Op, of: Lookup) -> Range:
    return loosened(interval.divide(exactly(1), of(op.input)), 2 * op.output.dtype.epsilon)


@transfer("Mod")
def _mod(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands)
    integral, real = a.integral and b.integral, op.output.dtype.is_float
    size = max(b.magnitude - (integral and not real), 0)
    signs = a if op.attr("fmod") else b
    if op.attr("fmod"):
        size = min(size, a.magnitude)
    nan = real and not (a.finite and not b.may_be_nan and not b.has_zero)
    negative_zero = signs.low < 0 or signs.may_be_negative_zero
    return Range(-size if signs.low < 0 else 0, size if signs.high > 0 else 0, integral, nan, negative_zero)


@transfer("Pow")
def _pow(op: Op, of: Lookup) -> Range:
    if op.operands[1].scalar != 2:
        return ANYTHING
    squared = interval.square(of(op.input))
    if not op.output.dtype.is_float:  # runtimes go through double
        return squared if squared.high <= 2**53 else ANYTHING
    return loosened(squared, 8 * op.output.dtype.epsilon)._replace(integral=False)


def _extreme(ranges: list[Range], pick: Callable[..., float]) -> Range:
    whole = union(ranges)
    if whole.may_be_nan:  # runtimes disagree on whether NaN or the other operand wins
        return whole
    return whole._replace(low=pick(each.low for each in ranges), high=pick(each.high for each in ranges))


@transfer("Max", "Or")
def _max(op: Op, of: Lookup) -> Range:
    return _extreme(list(map(of, op.operands)), max)


@transfer("Min")
def _min(op: Op, of: Lookup) -> Range:
    return _extreme(list(map(of, op.operands)), min)


def _clipped(a: Range, low: Range | None, high: Range | None) -> Range:
    number = a._replace(may_be_nan=False)
    for bound, pick in ((low, max), (high, min)):
        number = _extreme([number, bound], pick) if bound else number
    return number._replace(may_be_nan=a.may_be_nan or number.may_be_nan)


@transfer("Relu")
def _relu(op: Op, of: Lookup) -> Range:
    return _clipped(of(op.input), exactly(0), None)


@transfer("Clip")
def _clip(op: Op, of: Lookup) -> Range:
    if op.kind.version < 11:
        return _clipped(of(op.input), exactly(parameter(op, "min")), exactly(parameter(op, "max")))
    low, high = (of(bound) if bound else None for bound in (op.optional(1), op.optional(2)))
    # An omitted bound may act as the largest finite value, or as none.
    return _clipped(of(op.input), low, high)


@transfer("Floor", "Ceil", "Round")
def _whole(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    down = math.ceil if op.code == "Ceil" else math.floor
    up = math.floor if op.code == "Floor" else math.ceil
    low, high = (end if math.isinf(end) else to(end) for end, to in ((a.low, down), (a.high, up)))
    return Range(low, high, True, a.may_be_nan, a.may_be_negative_zero or (op.code != "Floor" and a.low < 0))


@transfer("Sign")
def _sign(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    signs = a._replace(low=(a.low > 0) - (a.low < 0), high=(a.high > 0) - (a.high < 0), integral=True)
    return union([signs, exactly(0)]) if a.may_be_nan else signs


def _exp(x: float) -> float:
    return math.exp(x) if x < 709 else INF


_INCREASING: dict[str, tuple[Callable[[float], float], float]] = {  # with the start of its domain
    "Exp": (_exp, -INF),
    "Log": (lambda x: math.log(x) if x > 0 else -INF, 0),
    "Sqrt": (math.sqrt, 0),
    "Tanh": (math.tanh, -INF),
    "Erf": (math.erf, -INF),
    "Atan": (math.atan, -INF),
    "Sigmoid": (lambda x: 1 / (1 + _exp(-x)), -INF),
    "Softplus": (lambda x: max(x, 0) + math.log1p(_exp(-abs(x))), -INF),
}


def _approximate(a: Range, op: Op) -> Range:
    slack = max(16 * op.output.dtype.epsilon, 1e-6)
    return loosened(a, slack, slack)


@transfer(*_INCREASING)
def _increasing(op: Op, of: Lookup) -> Range:
    a, (function, start) = of(op.input), _INCREASING[op.code]
    image = Range(
        function(max(a.low, start)), function(max(a.high, start)), False, a.may_be_nan or a.low < start
    )
    if op.code == "Sqrt":
        return loosened(image, 4 * op.output.dtype.epsilon)._replace(
            may_be_negative_zero=a.may_be_negative_zero
        )
    if op.code == "Log" and image.low < -87:  # some runtimes flush a subnormal operand to zero
        image = image._replace(low=-INF)
    if a.may_be_infinite or a.may_be_nan or op.code == "Exp":
        # At the ends, runtimes clamp the operand or make NaN from infinity.
        image = image._replace(low=min(image.low, 1e37), may_be_nan=image.may_be_nan or a.may_be_infinite)
    loose = _approximate(image, op)
    return loose._replace(low=max(loose.low, 0), may_be_negative_zero=False) if op.code == "Exp" else loose


@transfer("Sin", "Cos")
def _wave(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    return (
        _approximate(Range(-1, 1, False, not a.finite), op) if a.magnitude < 1e6 or not a.finite else ANYTHING
    )


@transfer("Softmax")
def _softmax(op: Op, of: Lookup) -> Range:
    return _approximate(Range(0, 1, False, not of(op.input).finite), op)._replace(low=0)


@transfer("HardSigmoid")
def _hard_sigmoid(op: Op, of: Lookup) -> Range:
    return Range(0, 1, False, not of(op.input).finite)


@transfer("LeakyRelu")
def _leaky_relu(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    return union([a, multiply(a, exactly(op.attr("alpha")))._replace(may_be_negative_zero=True)])


@transfer("Gelu", "HardSwish")
def _gated(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    if a.magnitude > min(op.output.dtype.bounds[1] ** (1 / 3), 1e12):  # the cube may overflow
        return ANYTHING
    return _approximate(Range(min(a.low, 0), max(a.high, 0), False, a.may_be_nan), op)


def _truth(always: bool, never: bool) -> Range:
    return integers(int(always), int(not never))


@transfer(*families.COMPARISONS)
def _comparison(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands[:: -1 if op.code.startswith("Less") else 1])
    ordered = not (a.may_be_nan or b.may_be_nan)
    if op.code == "Equal":
        return _truth(ordered and a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low)
    if op.code.endswith("OrEqual"):
        return _truth(ordered and a.low >= b.high, a.high < b.low)
    return _truth(ordered and a.low > b.high, a.high <= b.low)


@transfer("Not")
def _not(op: Op, of: Lookup) -> Range:
    return add(exactly(1), negate(of(op.input)))


@transfer("IsNaN")
def _is_nan(op: Op, of: Lookup) -> Range:
    return _truth(False, not of(op.input).may_be_nan)


@transfer("IsInf")
def _is_inf(op: Op, of: Lookup) -> Range:
    return _truth(False, not of(op.input).may_be_infinite)


def _reduced_count(op: Op) -> int | None:
    return _count(product(op.input.shape[axis] for axis in reduced_axes(op)))


@transfer("ReduceMax", "ReduceMin")
def _reduce_extreme(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    if _reduced_count(op) and not a.may_be_nan:
        return a
    return a._replace(low=-INF) if op.code == "ReduceMax" else a._replace(high=INF)  # of nothing


@transfer("ReduceSum", "ReduceL1", "ReduceSumSquare")
def _reduce_sum(op: Op, of: Lookup) -> Range:
    term = {"ReduceL1": absolute, "ReduceSumSquare": interval.square}.get(op.code, lambda a: a)
    return summed(term(of(op.input)), _reduced_count(op), op.output.dtype)


@transfer("ReduceProd")
def _reduce_product(op: Op, of: Lookup) -> Range:
    a, count = of(op.input), _reduced_count(op)
    if not a.integral or not a.finite or count is None or (count > 64 and a.magnitude > 1):
        return ANYTHING
    size = integers(int(min(a.low, 0)), int(max(a.high, 1)))
    total = reduce(multiply, [size] * min(count, 64), integers(1, 1))
    return total._replace(may_be_negative_zero=True) if total.fits(op.output.dtype) else ANYTHING


@transfer("ReduceMean", "GlobalAveragePool")
def _mean(op: Op, of: Lookup) -> Range:
    dtype = op.output.dtype
    count = _reduced_count(op) if op.code == "ReduceMean" else _count(product(op.input.shape[2:]))
    total = summed(of(op.input), count, dtype)
    if not count or not total.within(*dtype.bounds):
        return Range(0, INF) if dtype.is_float and total.low >= 0 else ANYTHING
    mean = interval.divide(total, exactly(count))
    return loosened(mean, 4 * dtype.epsilon, 0 if dtype.is_float else 1)


@transfer("CumSum")
def _cumulative(op: Op, of: Lookup) -> Range:
    return summed(of(op.input), _count(op.input.shape[axis_of(op)]), op.output.dtype, partial=True)


@transfer("MaxPool")
def _max_pool(op: Op, of: Lookup) -> Range:
    a = of(op.input)  # a window that is all padding, NaN or -inf gives the lowest finite value
    lowest = op.output.dtype.bounds[0]
    padded = any(op.attr("pads", ())) or op.attr("ceil_mode") or op.attr("auto_pad").startswith("SAME")
    return union([a, exactly(lowest)]) if padded or not a.finite else a


@transfer("MatMul", "Gemm", "Conv")
def _products(op: Op, of: Lookup) -> Range:
    a, weights, dtype = of(op.input), op.operands[1], op.output.dtype
    if a.may_be_infinite:  # so the weights need not be read
        return ANYTHING
    if op.attr("alpha", 1) != 1 or op.attr("beta", 1) != 1:
        return ANYTHING
    if op.code == "Conv":
        depth = product(weights.shape[1:])
    else:
        depth = weights.shape[-1 if op.attr("transB") or weights.rank == 1 else -2]
    term = multiply(a, of(weights))._replace(may_be_negative_zero=True)
    total = summed(term, _count(depth), dtype, partial=True)
    if (bias := op.optional(2)) is None:
        return total
    return loosened(
        add(total, of(bias)), 0, (total.magnitude + of(bias).magnitude) * (_count(depth) or 1) * dtype.epsilon
    )


@transfer("DequantizeLinear")
def _dequantize(op: Op, of: Lookup) -> Range:
    if not op.input.dtype.is_integer:
        return ANYTHING
    zero = op.optional(2)
    steps = add(of(op.input), negate(of(zero))) if zero else of(op.input)
    scaled = loosened(multiply(steps, of(op.operands[1])), 4 * op.output.dtype.epsilon)
    return scaled._replace(integral=False, may_be_negative_zero=True)


def ideal_range(op: Op, slot: int, of: Lookup) -> Range:
    """The range of a result before it is wrapped or rounded to its dtype."""
    try:
        if op.code == "If":
            return union(of(graph.outputs[slot]) for graph in op.attrs.graphs)
        if op.code == "TopK" and slot == 1:
            return last_position(op.input.shape[axis_of(op)])
        if op.code in TRANSFERS and (slot == 0 or op.code == "Split"):
            found = TRANSFERS[op.code](op, of)
            return found if found.low <= found.high else ANYTHING
    except (Declined, OverflowError, IndexError):
        pass
    return ANYTHING
