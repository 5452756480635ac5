"""Probes that are cut from what exporters write: single ops at real sizes, and their meetings of two and three.

`benchmarks/zoo/probes.py` writes the file. Each line is a model, whose inputs named w stand for constants.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from .. import api
from ..frontend import load
from ..ir import NEWEST_OPSET, Array, DType, InputError
from ..testing.cases import Case
from .probes import Probe, ProbeSpace


@cache
def _texts() -> dict[str, list[str]]:
    """With the ops of each, so that only those that are needed are parsed."""
    lines = Path(__file__).with_suffix(".onnxtxt").read_text(encoding="utf-8").splitlines()
    known = (line for line in lines if int(re.findall(r'"": (\d+)', line)[0]) <= NEWEST_OPSET)
    return {line: re.findall(r" = ([A-Z]\w*) [<(]", line) for line in known}


def _drawn(declared: onnx.ValueInfoProto, statistics: str | None, rng: np.random.Generator) -> Array:
    tensor = declared.type.tensor_type
    dtype = DType(tensor.elem_type)
    mean, spread, low, high = map(
        float, (statistics or ("0 1 -4 4" if dtype.is_float else "0.5 2 0 4")).split()
    )
    numbers = rng.normal(mean, spread, [each.dim_value for each in tensor.shape.dim])
    numbers = np.clip(numbers, max(low, dtype.bounds[0]), min(high, dtype.bounds[1]))
    return np.asarray(numbers if dtype.is_float else numbers.round()).astype(dtype.numpy)


def case_from(text: str) -> Case:
    """An input is fed its default, or else drawn from the mean, spread and bounds that the metadata gives."""
    proto, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    statistics = {each.key: each.value for each in proto.metadata_props}
    feed = {each.name: _drawn(each, statistics.get(each.name), rng) for each in proto.graph.input}
    for default in [each for each in proto.graph.initializer if each.name in feed]:
        feed[default.name] = onnx.numpy_helper.to_array(default)
        proto.graph.initializer.remove(default)
    for each in [each for each in proto.graph.input if each.name.startswith("w")]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(each.name), each.name))
        proto.graph.input.remove(each)
    proto.ClearField("metadata_props")
    return Case(load(proto), (feed,))


def moved(case: Case, space: ProbeSpace, opset: int | None = None) -> Case:
    """To that opset, or else to the nearest that the backend has."""
    opset = opset or min(max(case.module.opset, space.opsets[0]), space.opsets[1])
    return Case(api.run(case.module, f"move-opset{{to={opset}}}").module, case.feeds)


def exported_count() -> int:
    return len(_texts())


def exported_cases() -> Iterator[Case]:
    """The single ops come first."""
    return map(case_from, _texts())


def exported_probes(code: str, space: ProbeSpace) -> Iterator[Probe]:
    """Those of one op, in the nearest opset that the backend has. The first comes in the newest too."""
    cases = (case_from(text) for text, codes in _texts().items() if codes == [code])
    for number, case in enumerate(cases):
        versions = set[int]()
        for opset in [None] if number else [None, space.opsets[1]]:
            with suppress(InputError):
                probe = Probe(moved(case, space, opset))
                fits = probe.case.module.op_counts() == {code: 1} and probe.fits(space, at_any_size=True)
                if fits and probe.op.kind.version not in versions:
                    versions.add(probe.op.kind.version)
                    yield probe.within(space)
