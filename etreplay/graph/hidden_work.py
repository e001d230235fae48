"""Warnings about work that ran, but that the trace could not see."""

from collections import defaultdict

from etreplay.graph.model import KERNEL, Graph
from etreplay.results.notice import Notice
from etreplay.trace.model import Kernel, Node
from etreplay.trace.text import excerpt

_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
_ADVICE = "Record the model in eager mode, and replay that with"
_ROUND_SHARES = (0.02, 0.1, 0.25, 0.5)  # Of the GPU's time. Less than the first is not worth a warning.


def hidden_work(graph: Graph, work: list[Node], labels: list[Node], compilations: list[Node]) -> list[Notice]:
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
    elif baseline:
        notices += _kernels_outside_ops(work, labels, graph.trace.world_size > 1)
    return notices


def _kernels_outside_ops(work: list[Node], labels: list[Node], of_a_job: bool) -> list[Notice]:
    """An extension that bypasses the dispatcher launches its kernels straight from a label."""
    outside_us: dict[str, float] = defaultdict(float)
    for label in labels:
        kernels = _gpu_kernels(label)
        # The kernels of an op that the profile lacks would pass for the label's own.
        if kernels and all(child.timing for child in label.children):
            below = {(each.start_us, each.stream) for child in label.children for each in _gpu_kernels(child)}
            own = (each for each in kernels if (each.start_us, each.stream) not in below)
            outside_us[label.name] += sum(each.duration_us for each in own)
    hidden_us = sum(outside_us.values())
    if not hidden_us:
        return []
    share = hidden_us / (hidden_us + sum(each.duration_us for node in work for each in _gpu_kernels(node)))
    if share < _ROUND_SHARES[0]:
        return []
    # In round figures, the ranks of a job say the same, and it is said once.
    amount = (
        f"Over {max(part for part in _ROUND_SHARES if part <= share):.0%}" if of_a_job else f"{share:.0%}"
    )
    message = (
        f"{amount} of the original's GPU time was in kernels that no operator launched, most of it under "
        f"{excerpt(max(outside_us, key=outside_us.__getitem__))}. The replay lacks that work. Register such "
        "code with torch.library, and record again."
    )
    return [Notice("hidden_work", message)]


def _gpu_kernels(node: Node) -> list[Kernel]:
    """Without NCCL's, which spend most of their time waiting."""
    kernels = node.timing.kernels if node.timing else ()
    return [kernel for kernel in kernels if kernel.stream is not None and not kernel.name.startswith("nccl")]


def _why_unseen(graph: Graph) -> str | None:
    """Triton launches are nodes, so a trace that has some has them all."""
    if any(op.kind == KERNEL for op in graph.ops):
        return None
    if any(value.ref.device.startswith("cuda") for op in graph.ops for value in op.tensors):
        return "the trace shows no Triton kernel: they ran in a CUDA graph, or without torch.profiler"
    return "its fused kernels leave no node in a trace"
