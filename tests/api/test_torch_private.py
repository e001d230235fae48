"""A new torch may break only etreplay/torch_private."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "etreplay"
# `aten` holds operators, whose names are what traces record.
NOT_TORCHS_API = {"self", "cls", "super()", "os", "sys", "aten", "torch.ops.aten"}
OF_NAMED_TUPLES = {"_replace", "_fields", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private imports from torch, and private attributes that the module does not set on `self` itself."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"} | OF_NAMED_TUPLES
    found = [
        ast.unparse(node)
        for node in attributes
        if node.attr not in own and ast.unparse(node.value) not in NOT_TORCHS_API
    ]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
            found += [path for path in paths if path.startswith("torch.") and "._" in path]
    return found


@pytest.mark.parametrize(
    "source",
    ["import torch._dynamo", "from torch import _C", "torch._C.parse_schema(text)", "overload._schema"],
)
def test_a_private_use_is_found(source):
    assert private_uses(source)


def test_no_other_package_has_one():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "torch_private"]
    assert paths
    assert {path.name: found for path in paths if (found := private_uses(path.read_bytes()))} == {}
