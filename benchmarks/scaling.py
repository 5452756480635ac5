"""How the time to lower grows with four shapes of graph: python benchmarks/scaling.py"""

import time
from collections.abc import Callable

import numpy as np

import onnxlower
from onnxlower import Builder, DType, Value


def wide(b: Builder, x: Value, count: int) -> Value:
    """One value with `count` readers."""
    shared = b.op("Tanh", x)
    return b.concat([b.mul(shared, float(i + 2)) for i in range(count)], 0)


def long_integer_chain(b: Builder, x: Value, count: int) -> Value:
    y = b.op("ArgMax", x, axis=1)
    for i in range(count):
        y = b.sub(i % 3, y)
    return y


def small_constants(b: Builder, x: Value, count: int) -> Value:
    for i in range(count // 2):
        x = b.op("Sin", b.add(x, np.arange(4) + i))
    return x


def views(b: Builder, x: Value, count: int) -> Value:
    """Reshapes and Transposes whose digits do not compose."""
    for _ in range(count // 2):
        x = b.op("Reshape", b.op("Transpose", x), shape=[3, 4])
    return x


def seconds(shape: Callable[[Builder, Value, int], Value], count: int) -> float:
    b = Builder(18)
    module = b.module({"y": shape(b, b.input("x", DType.FLOAT, (3, 4)), count)})
    start = time.perf_counter()
    assert onnxlower.to_proto(onnxlower.lower(module, "dla").module)
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| graph | 1,000 ops | 10,000 ops |\n|---|---|---|")
    for shape in (wide, long_integer_chain, small_constants, views):
        seconds(shape, 10)  # imports
        print(
            f"| {shape.__name__.replace('_', ' ')} | {seconds(shape, 1000):.2f} s | {seconds(shape, 10_000):.2f} s |",
            flush=True,
        )
