"""Idioms that make a line hard to read, found in the syntax of the source."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = [
    path
    for top in "ir frontend backend passes validation onnxlower".split()
    for path in (ROOT / top).rglob("*.py")
]
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE}


def is_condition(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "") in ("bool", "any", "all", "isinstance")
    return isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)


def is_sequence(node):
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Slice)
    return isinstance(node, ast.List | ast.Tuple | ast.JoinedStr) or isinstance(
        getattr(node, "value", None), str
    )


def multiplies_a_sequence_by_a_condition(node):
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    return any(
        is_sequence(a) and is_condition(b) for a, b in ((node.left, node.right), (node.right, node.left))
    )


def loops_over_something_or_nothing(node):
    if not (isinstance(node, ast.For | ast.comprehension) and isinstance(node.iter, ast.IfExp)):
        return False
    return any(getattr(each, "elts", None) == [] for each in (node.iter.body, node.iter.orelse))


def loops_only_to_raise(node):
    return isinstance(node, ast.For) and isinstance(node.body[0], ast.Raise)


def reaches_behind_the_builder(node):
    inner = ("transaction", "run", "ops")
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "b" and node.attr in inner


@pytest.mark.parametrize(
    ("idiom", "example", "folder"),
    [
        (multiplies_a_sequence_by_a_condition, "[a] * (b > c)", ""),
        (loops_over_something_or_nothing, "for a in b if c else (): pass", ""),
        (loops_only_to_raise, "for a in b: raise c", ""),
        (reaches_behind_the_builder, "b.run.grants", "passes/rules/"),
    ],
)
def test_the_source_is_free_of(idiom, example, folder):
    assert any(map(idiom, ast.walk(ast.parse(example))))
    trees = {name: tree for name, tree in TREES.items() if name.startswith(folder)}
    assert (
        trees
        and [
            (name, ast.unparse(node))
            for name, tree in trees.items()
            for node in ast.walk(tree)
            if idiom(node)
        ]
        == []
    )
