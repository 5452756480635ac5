"""Fuzzes other optimisers: python benchmarks/fuzz_peers.py COUNT DIR"""

import sys
from pathlib import Path

import onnxlower
from onnxlower.testing import Subject, fuzz


def onnxsim(module: onnxlower.Module) -> onnxlower.Module:
    import onnxsim

    return onnxlower.load(onnxsim.simplify(onnxlower.to_proto(module))[0])


def onnxslim(module: onnxlower.Module) -> onnxlower.Module:
    import onnxslim

    return onnxlower.load(onnxslim.slim(onnxlower.to_proto(module)))


def onnxscript(module: onnxlower.Module) -> onnxlower.Module:
    import onnxscript.optimizer

    return onnxlower.load(onnxscript.optimizer.optimize(onnxlower.to_proto(module)))


if __name__ == "__main__":
    for name in ("onnxsim", "onnxslim", "onnxscript"):
        print(
            name,
            fuzz(Subject(f"fuzz_peers:{name}"), count=int(sys.argv[1]), folder=Path(sys.argv[2], name)),
            sep="\n",
            flush=True,
        )
