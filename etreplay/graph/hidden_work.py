"""Warnings about work that ran, but that the trace could not see."""

from etreplay.graph.model import Graph
from etreplay.results.notice import Notice
from etreplay.trace.model import Node


def hidden_work(graph: Graph, labels: list[Node], compilations: list[Node]) -> list[Notice]:
    notices = []
    if compilations:
        message = "torch.compile compiled during this step; its own ops are left out. Record after warm-up."
        notices.append(Notice("compile_time", message))
    if any(label.name.startswith("Torch-Compiled Region") for label in labels):
        message = "The step ran compiled code, whose fused kernels may be missing from the trace."
        notices.append(Notice("hidden_work", message))
    return notices
