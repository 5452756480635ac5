"""Reads a target file. A mistake in it is named with its key."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import onnx

from onnxlower.ir import (
    KNOWN_OPSET,
    NEWEST_OPSET,
    OPAQUE,
    DType,
    InputError,
    attribute_names,
    definition_of,
    note_read,
    standard_op_types,
    tomllib,
    unknown_name,
)

from ..refusals import Limit, Span
from ..routing import CompileClass
from ..runtime.vendors import VENDORS
from .conditions import CONDITIONS
from .forms import Form, form_from
from .groups import Groups
from .predicates import Denial, parse_denial
from .table import Route, TableHandler, formals_by_role

FORMAT_VERSION = 1
BUILT_IN_FOLDER = Path(__file__).parent
_TRAITS = ("control_flow", "compile_barrier", "float64", "data_dependent_shapes")
_WORDS = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "a table"}
T = TypeVar("T")


@cache
def built_in_files() -> list[str]:
    return sorted(path.stem for path in BUILT_IN_FOLDER.glob("*.toml"))


def read_target(path: Path, extended_by: tuple[Path, ...] = ()) -> TableHandler:
    note_read(path, "a target file")
    with _at(str(path)):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise InputError("is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"is not valid TOML: {error}") from None
    return target_from(document, path, extended_by)


def target_from(document: dict[str, Any], path: Path, extended_by: tuple[Path, ...] = ()) -> TableHandler:
    """The handler for the parsed text of a file that need not exist."""
    with _at(str(path)):
        if "format" not in document:
            raise InputError(f"the key 'format' is missing; add `format = {FORMAT_VERSION}` at the top")
        with _at("format"):
            version = _typed(document.pop("format"), int)
        if version != FORMAT_VERSION:
            raise InputError(f"format: is {version!r}, but this release reads {FORMAT_VERSION}")
        base = TableHandler()
        if "extends" in document:
            with _at("extends"):
                base = _parent(_typed(document.pop("extends"), str), (*extended_by, path.resolve()))
        # What was checked of the parent says nothing of the child.
        return _Document(document, path.parent).handler(
            replace(base, name=path.stem, checked=False, runtime="", file=path.resolve())
        )


def _parent(name: str, children: tuple[Path, ...]) -> TableHandler:
    if name in built_in_files():
        return read_target(BUILT_IN_FOLDER / f"{name}.toml")
    if not name.lower().endswith(".toml"):
        raise unknown_name("target file", name, built_in_files())
    path = (children[-1].parent / name.replace("\\", "/")).resolve()
    if path in children:
        raise InputError(f"{name} extends itself")
    return read_target(path, children)


@contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _typed(item: Any, kind: type[T]) -> T:
    if type(item) is not kind:
        raise InputError(f"has to be {_WORDS[kind]}, not {item!r}")
    return item


def _table(item: Any, readers: Mapping[str, Callable[[Any], Any]], what: str = "key") -> dict[str, Any]:
    found = {}
    for key, entry in _typed(item, dict).items():
        if key not in readers:
            raise unknown_name(what, key, readers)
        with _at(key):
            found[key] = readers[key](entry)
    return found


def _each(item: Any, read: Callable[[Any], T]) -> dict[str, T]:
    return _table(item, dict.fromkeys(_typed(item, dict), read))


def _names(item: Any) -> list[str]:
    """A list of names, or one string with spaces or commas between them."""
    if isinstance(item, str):
        return item.replace(",", " ").split()
    return [_typed(each, str) for each in _typed(item, list)]


def _among(what: str, known: Collection[str]) -> Callable[[Any], frozenset[str]]:
    def read(item: Any) -> frozenset[str]:
        for name in _names(item):
            if name not in known:
                raise unknown_name(what, name, known)
        return frozenset(_names(item))

    return read


def _one_of(what: str, known: Collection[str]) -> Callable[[Any], str]:
    def read(item: Any) -> str:
        if _typed(item, str) not in known:
            raise unknown_name(what, item, known)
        return str(item)

    return read


def _codes(item: Any) -> list[str]:
    """Op names. One with a dot is in another domain, which cannot be checked."""
    for name in _names(item):
        if "." not in name and not onnx.defs.has(name) and definition_of(name) is OPAQUE:
            raise unknown_name("op", name, standard_op_types())
    return _names(item)


def _are_checked(codes: list[str], folder: Path) -> bool:
    """Whether the installed onnx can tell their roles and attributes. A shipped file may speak of later versions."""
    later = NEWEST_OPSET < KNOWN_OPSET and folder.is_relative_to(BUILT_IN_FOLDER.resolve())
    return bool(codes) and not later and all(map(onnx.defs.has, codes))


def _count(item: Any) -> int:
    if _typed(item, int) < 0:
        raise InputError(f"cannot be negative, as {item} is")
    return int(item)


def _number(item: Any) -> float:
    return item if type(item) is float else _typed(item, int)


def _factor(item: Any) -> float:
    if not 0 <= _number(item) < math.inf:
        raise InputError(f"has to be a factor from 0 up, not {item}")
    return float(item)


def _costs(item: Any) -> dict[str, float]:
    _codes(list(_typed(item, dict)))
    return _each(item, _factor)


def _span(item: Any) -> Span:
    """A number, `[min, max]`, or a table with `min`, `max` or both."""
    if isinstance(item, dict):
        ends = _table(item, {"min": _number, "max": _number})
        item = [ends.get("min", -math.inf), ends.get("max", math.inf)]
    pair = item if isinstance(item, list) else [item, item]
    if len(pair) != 2 or _number(pair[0]) > _number(pair[1]):
        raise InputError(f"has to be [min, max], not {item!r}")
    return pair[0], pair[1]


def _limit(item: Any) -> Limit:
    if isinstance(item, dict):
        return _span(item)
    items = item if isinstance(item, list) else [item]
    if isinstance(item, str):
        items = [int(each) if each.removeprefix("-").isdecimal() else each for each in _names(item)]
    return frozenset(each if isinstance(each, str) else _number(each) for each in items)


def _axis_spans(item: Any) -> dict[int, Span]:
    spans = _each(item, _span)
    if wrong := [axis for axis in spans if not axis.removeprefix("-").isdecimal()]:
        raise InputError(f"{wrong[0]!r} is not the number of an axis")
    return {int(axis): span for axis, span in spans.items()}


def _opsets(item: Any) -> tuple[int, int]:
    low, high = _span(item)
    return int(max(low, 1)), int(min(high, NEWEST_OPSET))


def _route(item: Any) -> Route:
    readers = {
        "closed_by": _among("trait", _TRAITS),
        "closed_by_classes": lambda names: frozenset(
            map(CompileClass, _among("compile class", list(CompileClass))(names))
        ),
        "closed_by_ops": lambda names: frozenset(_codes(names)),
    }
    return Route(**_table(item, readers))


def _groups(item: Any) -> Groups:
    def together(rows: Any) -> frozenset[tuple[DType, ...]]:
        found = frozenset(tuple(map(DType.parse, _names(row))) for row in _typed(rows, list))
        if len({len(each) for each in found}) != 1 or () in found:
            raise InputError("has to list types for the same number of operands in each entry")
        return found

    found = _table(
        item, {"steps": lambda table: _each(table, together), "per_axis_alone": partial(_typed, kind=bool)}
    )
    _codes(list(found.get("steps", ())))
    return Groups(**found)


def _texts(item: Any) -> list[str]:
    return [_typed(each, str) for each in ([item] if isinstance(item, str) else _typed(item, list))]


def _denial(codes: list[str], folder: Path, text: str, why: str = "") -> Denial:
    if not _are_checked(codes, folder):
        return parse_denial(text, None, None, why)
    known = {role for code in codes for role in formals_by_role(code)}
    return parse_denial(text, known, set().union(*map(attribute_names, codes)), why)


def _denials(folder: Path, item: Any) -> dict[str, tuple[Denial, ...]]:
    found: dict[str, tuple[Denial, ...]] = {}
    for number, row in enumerate(_typed(item, list), 1):
        with _at(f"entry {number}"):
            given = _table(row, {"names": _codes, "when": _texts, "why": partial(_typed, kind=str)})
            if not given.get("names"):
                raise InputError("the key 'names' is missing or empty")
            with _at("when"):
                denials = [
                    _denial(given["names"], folder, each, given.get("why", ""))
                    for each in given.get("when", [""])
                ]
        found |= {code: (*found.get(code, ()), *denials) for code in given["names"]}
    return found


class _Document:
    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        self.document, self.folder = document, folder.resolve()
        self.sets: dict[str, frozenset[DType]] = {}
        self.costs: dict[str, float] = {}  # that entries give
        with _at("dtype_sets"):
            for name, members in _typed(document.pop("dtype_sets", {}), dict).items():
                with _at(name):
                    self.sets[name] = self.dtypes(members)

    def dtypes(self, item: Any) -> frozenset[DType]:
        groups = (self.sets[name] if name in self.sets else {DType.parse(name)} for name in _names(item))
        return frozenset().union(*groups)

    def handler(self, base: TableHandler) -> TableHandler:
        readers: dict[str, Callable[[Any], Any]] = {
            each.name: partial(_typed, kind=type(each.default))
            for each in fields(TableHandler)
            if type(each.default) in (str, bool)
        }
        readers |= dict.fromkeys(
            ("adapters", "folded_ops", "compile_barriers", "non_negative_indices", "without"),
            lambda item: frozenset(_codes(item)),
        )
        readers |= {
            "opsets": _opsets,
            "runtime": _one_of("runtime", VENDORS),
            "layout": lambda item: replace(base.layout, **self.layout(item)),
            "casts": lambda item: {**(base.casts or {}), **self.by_dtype(item, self.dtypes)},
            "computed_as": lambda item: self.by_dtype(item, lambda name: DType.parse(_typed(name, str))),
            "routes": lambda item: {**base.route_table, **_each(item, _route)},
            "groups": _groups,
            "costs": _costs,
            "max_ir_version": _count,
            "deny": partial(_denials, self.folder),
            "warn": partial(_denials, self.folder),
            "ops": self.forms,
            "rules": lambda item: (*base.rules, *self.files(item)),
            **dict.fromkeys(("format", "extends", "dtype_sets"), str),  # listed for suggestions
        }
        found = _table(self.document, readers)
        removed = found.pop("without", ())
        found["denials"] = {code: each for code, each in base.denials.items() if code not in removed}
        for code, denials in found.pop("deny", {}).items():
            found["denials"][code] = (*found["denials"].get(code, ()), *denials)
        found["warnings"] = {code: each for code, each in base.warnings.items() if code not in removed}
        for code, warnings in found.pop("warn", {}).items():
            found["warnings"][code] = (*found["warnings"].get(code, ()), *warnings)
        forms = {code: each for code, each in base.forms.items() if code not in removed}
        found |= {"forms": forms | found.pop("ops", {}), "route_table": found.pop("routes", base.route_table)}
        found["costs"] = {**base.costs, **found.get("costs", {}), **self.costs}
        handler = replace(base, **found)
        layout = handler.layout
        if layout.max_rank is not None and layout.max_rank < max(layout.min_rank, 1):
            raise InputError("layout: max_rank has to be at least 1, and at least min_rank")
        return handler

    def files(self, item: Any) -> list[Path]:
        """One path or a list of them, from the target file's own folder."""
        names = [item] if isinstance(item, str) else _typed(item, list)
        paths = [(self.folder / _typed(name, str).replace("\\", "/")).resolve() for name in names]
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"there is no file {missing[0]}")
        return paths

    def by_dtype(self, item: Any, read: Callable[[Any], T]) -> dict[DType, T]:
        return {dtype: each for key, each in _each(item, read).items() for dtype in self.dtypes(key)}

    def layout(self, item: Any) -> dict[str, Any]:
        readers: dict[str, Callable[[Any], Any]]
        readers = dict.fromkeys(("min_rank", "max_rank", "max_dim", "max_batch"), _count)
        readers |= {"leading": _one_of("value", ("free", "one", "batch")), "vector_dtypes": self.dtypes}
        return _table(item, readers)

    def forms(self, item: Any) -> dict[str, tuple[Form, ...]]:
        found: dict[str, tuple[Form, ...]] = {}
        for number, row in enumerate(_typed(item, list), 1):
            with _at(f"entry {number}"):
                codes, form = self.form(_typed(row, dict))
            for code in codes:
                found[code] = (*found.get(code, ()), form)
        return found

    def form(self, row: dict[str, Any]) -> tuple[list[str], Form]:
        with _at("names"):
            codes = _codes(row.get("names", []))
        foreign = not _are_checked(codes, self.folder)

        def roles() -> set[str]:
            return {role for code in codes for role in formals_by_role(code)}

        def by_role(read: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
            return lambda item: (
                _each(item, read) if foreign else _table(item, dict.fromkeys(roles(), read), "role")
            )

        def role_list(item: Any) -> frozenset[str]:
            return frozenset(_names(item)) if foreign else _among("role", roles())(item)

        def by_attribute(item: Any, read: Callable[[Any], T]) -> dict[str, T]:
            known = _typed(item, dict) if foreign else set().union(*map(attribute_names, codes))
            return _table(item, dict.fromkeys(known, read), "attribute")

        readers: dict[str, Callable[[Any], Any]] = {
            "names": _codes,
            "dtypes": self.dtypes,
            "roles": by_role(self.dtypes),
            "constant": role_list,
            "constant_rank": _count,
            "flat": role_list,
            "ranks": by_role(_span),
            "sizes": by_role(_axis_spans),
            "attributes": lambda item: by_attribute(item, _limit),
            "lengths": lambda item: by_attribute(item, _span),
            "operands": _span,
            "results": _span,
            "opsets": _opsets,
            "conditions": lambda item: tuple(sorted(_among("condition", CONDITIONS)(item))),
            "compile_class": lambda item: CompileClass(_one_of("compile class", list(CompileClass))(item)),
            "cost": _factor,
            "any_layout": lambda item: _typed(item, bool),
            "unless": lambda item: tuple(_denial(codes, self.folder, each) for each in _texts(item)),
        }
        found = _table(row, readers)
        if not found.pop("names", None):
            raise InputError("the key 'names' is missing or empty")
        if not found.keys() & {"dtypes", "roles"}:
            raise InputError("the key 'dtypes' is missing, so no type would be allowed")
        if "cost" in found:
            self.costs |= dict.fromkeys(codes, found["cost"])
        return codes, form_from(found)
