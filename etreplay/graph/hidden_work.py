"""Warnings about work that ran, but that the trace could not see."""

from etreplay.graph.model import KERNEL, Graph, Value, leaves
from etreplay.results.notice import Notice
from etreplay.trace.model import Node

_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
_ADVICE = "Record the model in eager mode, and replay that with"


def hidden_work(graph: Graph, labels: list[Node], compilations: list[Node]) -> list[Notice]:
    notices = []
    if compilations:
        message = "torch.compile compiled during this step; its own ops are left out. Record after warm-up."
        notices.append(Notice("compile_time", message))
    baseline = graph.trace.baseline
    if baseline and baseline.graph_launches:
        message = (
            "The original launched CUDA graphs. The trace holds none of the work in them, so the replay does "
            f"less than the original did. {_ADVICE} --mode cuda-graph."
        )
        notices.append(Notice("hidden_work", message))
    elif any(label.name.startswith(_COMPILED) for label in labels) and (cause := _why_unseen(graph)):
        message = (
            f"The step ran code from torch.compile, and {cause}, so the replay may do much less than the "
            f"original did. {_ADVICE} --mode pt2."
        )
        notices.append(Notice("hidden_work", message))
    return notices


def _why_unseen(graph: Graph) -> str | None:
    """Triton launches are nodes, so a trace that has some has them all."""
    if any(op.kind == KERNEL for op in graph.ops):
        return None
    values = (value for op in graph.ops for value in (*op.reads, *leaves(op.results, Value)))
    if any(value.ref.device.startswith("cuda") for value in values):
        return "the trace shows no Triton kernel: they ran in a CUDA graph, or without torch.profiler"
    return "its fused kernels leave no node in a trace"
