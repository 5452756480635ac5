"""Tries every order of some passes on a model: python examples/search_pass_orders.py [MODEL]"""

import sys
from itertools import permutations
from pathlib import Path

import onnxlower

PASSES = ("simplify", "lower-booleans", "promote-casts", "lower-rank{max=3}")


def cost(module: onnxlower.Module) -> float:
    """Ops, where a Transpose counts as three."""
    counts = module.op_counts()
    return counts.total() + 2 * counts["Transpose"]


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("attention.onnxtxt")
    module = onnxlower.load(path).granting(assume=["finite"])
    # A module is immutable, so all 24 pipelines start from the same one without a copy.
    ranking = onnxlower.best_of(module, map(",".join, permutations(PASSES)), cost)
    for score, result in (ranking[0], ranking[-1]):
        print(score, result.report.pipeline)
    print(onnxlower.validate(module, ranking[0][1].module))
