"""Gives every value and node a unique name, keeping all the names that it can."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from onnxlower.ir import Graph, InputError, Op, Trait, Value


class UniqueNames:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._suffixes: dict[str, int] = {}

    def claim(self, hint: str) -> str:
        name = hint
        while name in self.taken:
            self._suffixes[hint] = self._suffixes.get(hint, 0) + 1
            name = f"{hint}_{self._suffixes[hint]}"
        self.taken.add(name)
        return name

    def assign(self, wishes: Iterable[tuple[object, str]], names: dict[object, str]) -> None:
        """Grant every free wish first, so that a made-up name never displaces a real one."""
        taken, clashes = self.taken, []
        for thing, hint in wishes:
            if thing in names:
                continue
            if hint in taken or not hint:
                clashes.append((thing, hint))
            else:
                taken.add(hint)
                names[thing] = hint
        for thing, hint in clashes:
            names[thing] = self.claim(hint or "value")


class Names:
    """The exported names. They are unique across all nested graphs, so nothing is shadowed."""

    def __init__(self, graph: Graph, constants: Collection[Value], ops: list[Op]) -> None:
        self.of: dict[object, str] = {value: value.name for value in graph.inputs}
        self.values = UniqueNames(self.of.values())
        public = {value.name: value for value in graph.inputs}
        for port, value in zip(graph.ports, graph.outputs, strict=True):
            if public.setdefault(port.name, value) is not value:
                raise InputError(f"two different inputs or outputs are named {port.name!r}")
            self.of.setdefault(value, port.name)
            self.values.taken.add(port.name)
        # Of a value and what a bridge made it from, which share a name, the later is the model's own.
        wishes = [(v, v.name) for op in ops for v in op.outputs if v is not None]
        if len({name for _, name in wishes}) < len(wishes):
            wishes.sort(key=_bridged(ops).__contains__)
        wishes += [(v, v.name) for op in ops for g in op.attrs.graphs for v in g.inputs]
        wishes += [(value, value.name) for value in sorted(constants, key=lambda value: value.derived)]
        self.values.assign(wishes, self.of)
        _name_nodes(ops, [self.of[value] for value in (*graph.inputs, *constants)], self.of)
        self.of[None] = ""


def _name_nodes(ops: list[Op], sources: list[str], names: dict[object, str]) -> None:
    """Some runtimes make a node of each input and constant, so a new node takes none of the names of those `sources`."""
    nodes = UniqueNames()
    nodes.assign([(op, op.name) for op in ops if op.name and not op.origin], names)
    nodes.taken.update(sources)
    nodes.assign([(op, op.name) for op in ops if op.name], names)


def _bridged(ops: list[Op]) -> set[tuple[Value, str]]:
    sources: dict[Value, Value] = {}
    for op in ops:
        if op.has(Trait.CONVERTS) or op.has(Trait.REARRANGES):
            sources |= dict.fromkeys(op.results, sources.get(op.input, op.input))
    return {(source, source.name) for value, source in sources.items() if value.name == source.name}


def exported_names(graph: Graph) -> dict[object, str]:
    """The unique name of each value and op."""
    return Names(graph, [value for value in graph.captures if value.tensor], list(graph.walk())).of
