"""Nodes that stand for a compiled kernel rather than an operator."""

from etreplay.operators.resolve import Operator
from etreplay.trace.model import Node, Trace


def is_kernel(node: Node) -> bool:
    return node.attr("kernel_backend") == "triton" or node.name.startswith("triton_")


def kernel_operator(node: Node, trace: Trace, trusted: bool) -> Operator:
    """Without its source, any of its arguments may be one that it writes."""
    problem = "it is a Triton kernel, and the trace's resources folder lacks its source"
    return Operator(node.name, "", (), problem=problem, written=tuple(range(len(node.inputs))))
