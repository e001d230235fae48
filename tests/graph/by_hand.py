"""Traces that are built by hand, so that every figure which follows from them is known."""

from pathlib import Path

import torch

from etreplay.core.options import Options
from etreplay.core.recorded import TensorRef
from etreplay.graph.build import build_graph
from etreplay.trace.model import SCOPE_USER, Node, Trace, walk


def tensor(storage, numel=256, device="cpu", id=None):
    """By default it takes 1 KiB."""
    return TensorRef(id or 1000 + storage, storage, 0, numel, 4, device, "float32", (numel,), (1,))


def call(id, name, inputs=(), outputs=(), children=(), **fields):
    """`name` is such as "neg" or "add_.Tensor"."""
    base, _, overload = name.partition(".")
    schema = getattr(getattr(torch.ops.aten, base), overload or "default")._schema
    node = label(id, f"aten::{base}", children, scope=0, schema=str(schema), **fields)
    node.inputs, node.outputs = list(inputs), list(outputs)
    return node


def label(id, name, children=(), **fields):
    node = Node(id, name, scope=SCOPE_USER)
    node.children = list(children)
    for child in children:
        child.parent, child.parent_id = node, id
    for key, value in fields.items():
        setattr(node, key, value)
    return node


def trace_of(*roots, **fields):
    def ends(node):
        return [*(each for child in node.children for each in ends(child)), node]

    for position, node in enumerate(each for root in roots for each in ends(root)):
        node.end_order = position
    nodes = sorted(walk(list(roots)), key=lambda node: node.id)
    return Trace("toy", Path("toy"), "1", None, nodes, list(roots), **fields)


def graph_of(*roots, options=None, **fields):
    return build_graph(trace_of(*roots, **fields), options or Options())
