"""The compiler and the trainer ask an op for its kind and its declarations, never who it is."""

import ast
import importlib
from pathlib import Path

import pytest

import sdgraph as sd
from sdgraph.ops.reductions.basic import Sum

ROOT = Path(__file__).parent.parent
SOURCES = [
    path.relative_to(ROOT)
    for folder in ("compiler", "train")
    for path in sorted((ROOT / "sdgraph" / folder).rglob("*.py"))
]


def op_names(tree):
    constants = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return constants & set(sd.registered_ops())


def reads_a_name(tree):
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return any(ast.unparse(node).endswith(("op.name", ".origin")) for node in attributes)


def names_a_class(tree, namespace):
    values = [namespace.get(node.id) for node in ast.walk(tree) if isinstance(node, ast.Name)]
    ops = [value for value in values if isinstance(value, type) and issubclass(value, sd.Op)]
    return any(op.__module__.startswith("sdgraph.ops.") for op in ops)


def offences(text, namespace):
    """The lines that list op names, test for one, or test for the class of a particular op."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Set() | ast.List() | ast.Tuple() | ast.Dict() if len(op_names(node)) > 2:
                yield node.lineno
            case ast.FunctionDef() if reads_a_name(node):
                tests = (n for n in ast.walk(node) if isinstance(n, ast.Compare | ast.pattern))
                yield from (test.lineno for test in tests if op_names(test))
            case ast.Compare(ops=[ast.In() | ast.NotIn()]) if reads_a_name(node.left):
                yield node.lineno
            case ast.Call(func=ast.Name("isinstance")) | ast.Compare() | ast.MatchClass():
                if names_a_class(node, namespace):
                    yield node.lineno


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_no_op_is_singled_out(source):
    name = ".".join(source.with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    assert list(offences((ROOT / source).read_text(encoding="utf-8"), vars(module))) == []


@pytest.mark.parametrize(
    "text",
    [
        "WIDE = {'exp', 'log', 'sum'}",
        "def f(node): return node.op.name == 'divide'",
        "def f(node): return node.op.name in WIDE",
        "def f(node):\n name = node.op.name\n return name in ('add', 'subtract')",
        "def f(node):\n match node.origin:\n  case 'sum': pass",
        "isinstance(node.op, Other | Sum)",
        "type(node.op) is Sum",
    ],
)
def test_each_way_to_single_one_out_is_caught(text):
    assert list(offences(text, {"Sum": Sum}))
