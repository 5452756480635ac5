"""The arena and the split of real models: deployment.py arena|split TARGET MODEL.onnx ...

Each model has a feed in MODEL.npz, which pins its shapes and gives the ranges of its integer inputs.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import onnxlower
from onnxlower import Trait


def prepared(path):
    feed = dict(np.load(path.with_suffix(".npz")))
    module = onnxlower.load(path, {name: array.shape for name, array in feed.items()})
    ranges = {
        name: (min(0, int(a.min())), int(a.max()))
        for name, a in feed.items()
        if a.dtype.kind in "iu" and a.size
    }
    return module.granting(ranges, ["finite"]), feed


def arena(module, feed, target):
    plan = onnxlower.plan(onnxlower.lower(module, target).module, target)
    if plan.peak_bytes is None:
        return "| not static | |"
    return f"| {plan.peak_bytes / 1e6:.2f} | {plan.arena_bytes / 1e6:.2f} | {plan.arena_bytes / plan.peak_bytes:.3f}"


def products(part, values):
    """Runs a part, and counts the multiplications of its convolutions, matrix products and recurrences."""
    graph = part.graph
    heavy = [op for op in graph.ops if op.has(Trait.CONTRACTS) or op.has(Trait.RECURRENT)]
    wanted = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    wanted |= {
        f"probe {n} {side}": v for n, op in enumerate(heavy) for side, v in enumerate((op.input, op.output))
    }
    probed = replace(graph, outputs=tuple(wanted.values()), ports=tuple(map(onnxlower.Port, wanted)))
    results = onnxlower.execute(part.with_graph(probed), {v.name: values[v.name] for v in graph.inputs})
    values |= zip(wanted, results, strict=True)
    total = 0
    for n, op in enumerate(heavy):
        x, y = (values[f"probe {n} {side}"] for side in (0, 1))
        if op.has(Trait.RECURRENT):
            total += x.size // x.shape[-1] * sum(math.prod(each.shape) for each in op.operands[1:3])
        elif op.code.startswith("Conv"):
            total += (x if op.code == "ConvTranspose" else y).size * math.prod(op.operands[1].shape[1:])
        else:
            total += y.size * x.shape[0 if op.attr("transA") else -1]
    return total


def split(module, feed, target):
    parts = onnxlower.split(module, target).parts
    work = [products(each.module, feed) for each in parts]
    share = sum(count for count, each in zip(work, parts, strict=True) if each.on_target) / sum(work)
    nodes = [
        sum(len(each.module.graph.ops) for each in parts if each.on_target == side) for side in (True, False)
    ]
    legal = sum(each.on_target for each in parts)
    return f"| {len(parts)} | {legal} | {nodes[0]} of {sum(nodes)} | {share:.1%} of {sum(work) / 1e9:.2f} G"


if __name__ == "__main__":
    for path in map(Path, sys.argv[3:]):
        print(
            "|",
            path.stem,
            {"arena": arena, "split": split}[sys.argv[1]](*prepared(path), sys.argv[2]),
            "|",
            flush=True,
        )
