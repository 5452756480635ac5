"""Faults that some backend has shown, each with a probe that asks any other backend about it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .. import api
from ..backend import BackendHandler, Denial, parse_denial
from ..ir import NEWEST_OPSET, InputError, tomllib
from ..testing.cases import Case
from ..testing.instances import with_true_ranges
from .exported import case_from, moved
from .prober import Prober
from .probes import ProbeSpace

_OPSET = 17  # of a model that names none
_CHOICE = re.compile(r"`(.*?)\|(.*?)`")


class Erratum(NamedTuple):
    """An entry of `errata.toml`, for one op."""

    code: str
    when: tuple[str, ...]
    about: str
    model: str
    opset: int = _OPSET
    exact: bool = False  # whether a step of rounding counts

    def case(self, twin: bool = False) -> Case:
        graph = _CHOICE.sub(r"\2" if twin else r"\1", self.model).replace("$op", self.code)
        contrib = ', "com.microsoft": 1' * self.code.startswith("com.microsoft.")
        return case_from(f'<ir_version: 8, opset_import: ["": {self.opset}{contrib}]> erratum {graph}')

    def denials(self, prober: Prober, space: ProbeSpace, handler: BackendHandler) -> list[Denial]:
        """Empty unless the backend has the fault. Another op that it refuses, or a twin that fails, is another cause."""
        try:
            case, twin = moved(self.case(), space), moved(self.case(twin=True), space)
        except InputError:
            return []  # the backend's opsets cannot say it
        if any(each.op != self.code for each in api.check(with_true_ranges(case).module, handler).illegal):
            return []
        verdict = prober(case, self.exact).at_real_size
        if not verdict.failed or not prober(twin, self.exact).at_real_size.right:
            return []
        return [parse_denial(each, None, None, f"{verdict.result}: {self.about}") for each in self.when]


@cache
def errata() -> list[Erratum]:
    return [each for each in _entries() if each.opset <= NEWEST_OPSET]


def _entries() -> Iterator[Erratum]:
    for entry in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["errata"]:
        names, when = entry.pop("names").split(), entry.pop("when")
        yield from (
            Erratum(code, (when,) if isinstance(when, str) else tuple(when), **entry) for code in names
        )
