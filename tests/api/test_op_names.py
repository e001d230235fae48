"""Facts about operators have one home."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "etreplay"
NAME = re.compile(r"\b(aten|c10d|_c10d_functional|prims)::")


def op_names(source):
    """In strings other than docstrings, in calls of the table's own helpers, and in tests of a name."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    calls = [ast.unparse(node) for node in nodes if isinstance(node, ast.Call)]
    helpers = [call for call in calls if re.match(r"(traits\.)?(aten|with_in_place)\(", call)]
    tests = [ast.unparse(node) for node in nodes if isinstance(node, ast.Compare)]
    helpers += [test for test in tests if re.fullmatch(r"'[a-z_:]*[a-z_]' (not )?in ([\w.]+\.)?name", test)]
    return [text for text in texts if isinstance(text, str) and NAME.search(text)] + helpers


@pytest.mark.parametrize(
    "source", ["x == 'aten::mm'", "f'aten::{x}'", "traits.aten('mm bmm')", "f('c10d::')", "'conv' in op.name"]
)
def test_a_name_is_found(source):
    assert op_names(source)


def test_no_other_package_names_an_op():
    paths = [path for path in PACKAGE.rglob("*.py") if "operators" not in path.relative_to(PACKAGE).parts]
    assert paths
    assert {path.name: found for path in paths if (found := op_names(path.read_bytes()))} == {}
