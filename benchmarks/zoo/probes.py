"""Writes the probes that `learn` ships: probes.py DIR/seen onnxlower/learning/exported.onnxtxt

It takes each form of op that the zoo has, and each chain of two or three ops, once and at a size that it really has.
"""

import math
import re
import sys
from pathlib import Path

import numpy as np
import onnx

import onnxlower
from onnxlower.backend import get_executor
from onnxlower.ir import region
from onnxlower.learning.exported import case_from
from onnxlower.learning.prober import expected
from onnxlower.validation import inner_values

sys.path.append(str(Path(__file__).parent.parent))

from workloads import load_pinned

MAX_ELEMENTS = 150_000  # of one tensor, so that a simulator runs the probe in seconds
MAX_SPELT = 8  # elements of a constant that is written out
SIZES = {"hidden_size", "split", "epsilon", "num_outputs"}  # attributes that make no other form


def outline(op):
    """What decides whether a converter fuses the op with a neighbour."""
    kinds = tuple("scalar" if v.scalar is not None else v.tensor is not None for v in op.operands[:2])
    return op.code, op.output.rank, kinds


def form(op):
    settings = sorted((name, str(item)) for name, item in op.attrs.items() if name not in {*SIZES, "group"})
    group = op.attrs.get("group", 1)
    grouping = 0 if group == 1 else 1 + (group == op.input.shape[1])
    ranks = tuple(v and (v.rank, v.dtype, v.tensor is None, v.shape == op.output.shape) for v in op.inputs)
    batched = op.input.shape[:1] != (1,)
    return outline(op), op.kind.version, tuple(settings), grouping, ranks, batched, len(op.results)


def chains(graph, length):
    if length == 1:
        return [(op,) for op in graph.ops]
    readers = {op: dict.fromkeys(u.op for v in op.results for u in graph.uses(v) if u.op) for op in graph.ops}
    return [(*chain, op) for chain in chains(graph, length - 1) for op in readers[chain[-1]]]


def key(chain):
    if len(chain) == 1:
        return form(chain[0])
    return tuple(map(outline, chain)) if len(chain) == 2 else tuple(op.code for op in chain)


def size(chain):
    return max(math.prod(v.shape) for op in chain for v in (*op.operands, *op.results))


def statistics(array):
    finite = np.float64(array[np.isfinite(array)])
    return " ".join(f"{each:.4g}" for each in (finite.mean(), finite.std(), finite.min(), finite.max()))


def with_short_names(graph, kept):
    names = {each: each for each in ("", *kept)}
    del graph.value_info[:]
    for each in graph.initializer:
        each.name = names.setdefault(each.name, f"k{len(names)}")
    for node in graph.node:
        for field in ("name", "doc_string", "metadata_props"):
            node.ClearField(field)
        for side in (node.input, node.output):
            side[:] = [names.setdefault(each, f"v{len(names)}") for each in side]
    return graph


def text(name, module, chain, seen):
    """Inputs and large constants stand as inputs, x and w, with the statistics of their values."""
    made = {v for op in chain for v in op.results}
    read = dict.fromkeys(v for op in chain for v in op.operands if v not in made)
    weights = [v for v in read if v.tensor and v.tensor.size > MAX_SPELT]
    inputs = {f"x{n}": v for n, v in enumerate(v for v in read if not v.tensor)}
    inputs |= {f"w{n}": v for n, v in enumerate(weights)}
    outputs = {f"y{n}": v for n, v in enumerate(chain[-1].results)}
    proto = onnxlower.to_proto(region(module, chain, inputs, outputs))
    graph = with_short_names(proto.graph, [*inputs, *outputs])
    graph.name = name
    drawn = (
        f'"{key}": "{statistics(v.tensor.array() if v.tensor else seen[v])}"' for key, v in inputs.items()
    )
    body = re.sub(r"\s+", " ", re.sub(r": (?:int|string)s? =", " =", onnx.printer.to_text(graph)))
    header = f'ir_version: {proto.ir_version}, opset_import: ["": {module.opset}]'
    return f"<{header}, metadata_props: [{', '.join(drawn)}]> {body.strip()}"


def runs(line):
    """Drawn indices can be out of range."""
    case = case_from(line)
    return expected(case.module, case.feeds[0]) is not None


def main(folder, output):
    found = {}
    for path in sorted(Path(folder).glob("*.onnx")):
        module, feed = load_pinned(path)
        module = onnxlower.run(module, "simplify").module
        graph = module.graph
        results = [v for op in graph.ops for v in op.results]
        seen = inner_values(module, results, feed, get_executor("onnxruntime")) | {
            v: feed[v.name] for v in graph.inputs
        }
        every = (
            chain for length in (1, 3, 2) for chain in chains(graph, length) if size(chain) <= MAX_ELEMENTS
        )
        for chain in every:
            if key(chain) not in found:
                found[key(chain)] = text(path.stem, module, chain, seen), len(chain)
                # A chain stands for the pairs in it.
                found |= {
                    key(chain[at : at + 2]): None
                    for at in range(2)
                    if len(chain) == 3 and key(chain[at : at + 2]) not in found
                }
    probes = sorted((each for each in found.values() if each and runs(each[0])), key=lambda each: each[1])
    Path(output).write_text("".join(f"{each}\n" for each, _ in probes))
    print(", ".join(f"{sum(n == length for _, n in probes)} of {length}" for length in (1, 2, 3)), "ops")


if __name__ == "__main__":
    main(*sys.argv[1:])
