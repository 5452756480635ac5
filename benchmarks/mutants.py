"""Deletes each guard of each rule in turn, and runs the tests of that rule: mutants.py [RULE...]

A guard is a statement that makes a rule decline: an `if` that returns None or raises, a `require`, or a
result that is None on some condition. Those in helpers count too, against the rules that call them.
It fails if less than 90% are caught, or if a survivor has no entry in surviving_guards.toml.
"""

import __future__

import ast
import copy
import inspect
import multiprocessing
import resource
import signal
import sys
import types
from collections import defaultdict
from functools import cache
from pathlib import Path

from onnxlower.ir import tomllib  # before the folder of the same name in tests is on the path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))

from rule_cases import BY_NAME, declines, keeps_results  # noqa: E402

SECONDS, BYTES = 60, 4 << 30  # a deleted limit may let a rule go on and on


def is_none(node):
    return node is None or (isinstance(node, ast.Constant) and node.value is None)


def without_guard(node):
    """What takes a guard's place, or None if the node is no guard."""
    match node:
        case ast.If(body=[ast.Return(value)], orelse=[]) if is_none(value):
            return ast.Pass()
        case ast.If(body=[ast.Raise()], orelse=[]):
            return ast.Pass()
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if name.startswith("require"):
            return ast.Pass()
        case ast.Return(ast.IfExp(body=one, orelse=other)) if is_none(one) or is_none(other):
            return ast.Return(other if is_none(one) else one)
    return None


def called(function, found):
    """The function, and those of the rules' modules that it names."""
    if function not in found:
        found[function] = None
        for node in ast.walk(definition(function)):
            item = function.__globals__.get(node.id) if isinstance(node, ast.Name) else None
            item = inspect.unwrap(item) if callable(item) else item  # through a cache
            if inspect.isfunction(item) and ".passes.rules." in item.__module__:
                called(item, found)
    return found


@cache
def definition(function):
    tree = ast.parse(Path(function.__code__.co_filename).read_text(encoding="utf-8"))
    return next(node for node in tree.body if getattr(node, "name", "") == function.__name__)


@cache
def guards():
    """Each guard's function and place in it, with the rules that depend on it."""
    users = defaultdict(list)
    for name, rule in BY_NAME.items():
        for function in called(rule.function, {}):
            users[function].append(name)
    return [
        (function, place, names)
        for function, names in users.items()
        for place, node in enumerate(ast.walk(definition(function)))
        if without_guard(node)
    ]


def label(function, place):
    node = list(ast.walk(definition(function)))[place]
    condition = node.test if isinstance(node, ast.If) else getattr(node.value, "test", node.value)
    return f"{function.__name__}: {ast.unparse(condition)[:70]}"


def delete(function, place):
    tree = copy.deepcopy(definition(function))
    guard = list(ast.walk(tree))[place]

    class Deleter(ast.NodeTransformer):
        def visit(self, node):
            return without_guard(node) if node is guard else self.generic_visit(node)

    module = ast.fix_missing_locations(ast.Module([Deleter().visit(tree)], []))
    compiled = compile(module, function.__code__.co_filename, "exec", __future__.annotations.compiler_flag)
    function.__code__ = next(
        each
        for each in compiled.co_consts
        if isinstance(each, types.CodeType) and each.co_name == function.__name__
    )


def tested(names, guard):
    if guard:
        delete(*guard)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    try:
        for test in (declines, keeps_results):
            for name in names:
                signal.alarm(SECONDS)
                test(name)
    except Exception:
        sys.exit(1)


def passes(names, guard=None):
    """Whether the tests of these rules pass, in a process of their own."""
    child = multiprocessing.get_context("fork").Process(target=tested, args=[names, guard])
    child.start()
    child.join()
    return child.exitcode == 0


def main(only):
    explained = tomllib.loads((HERE / "surviving_guards.toml").read_text(encoding="utf-8"))
    chosen = [each for each in guards() if not only or set(only) & set(each[2])]
    if failing := [name for name in sorted({n for *_, names in chosen for n in names}) if not passes([name])]:
        sys.exit(f"these fail with all their guards: {' '.join(failing)}")
    survivors = []
    for function, place, names in chosen:
        if passes(names, (function, place)):
            survivors.append(name := label(function, place))
            print(f"{name}\n    {explained.get(name, 'UNEXPLAINED')}", flush=True)
    caught, unexplained = len(chosen) - len(survivors), sum(name not in explained for name in survivors)
    print(
        f"{caught} of {len(chosen)} deleted guards are caught ({caught / len(chosen):.1%}); {unexplained} survivors are unexplained"
    )
    return int(caught < 0.9 * len(chosen) or unexplained > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
