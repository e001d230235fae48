"""The warnings about a graph: work that the trace could not see, and rules that match no op."""

from collections import defaultdict
from difflib import get_close_matches

from etreplay.core.notice import Notice
from etreplay.core.recorded import leaves
from etreplay.core.text import excerpt
from etreplay.graph.coverage import COMPILED_REGION, GRAPH_LAUNCH
from etreplay.graph.model import COMPUTE, Buffer, Graph, Op, Value
from etreplay.graph.work import uses_contents
from etreplay.operators import rules, traits
from etreplay.torch_private import dispatcher
from etreplay.trace.model import Trace

_LEAST_SHARE = 0.02  # Of the GPU's time. Less is not worth a warning.
_SMALL = 1024  # Elements. torch's own C++ fills such tensors from lists without an op.


def hidden_work(trace: Trace, graph: Graph) -> list[Notice]:
    names = {each.name for each in graph.missing}
    if GRAPH_LAUNCH in names and not trace.knows.true_dataflow:
        message = (
            "The original launched CUDA graphs, whose ops are not in the profile. They replay only with an "
            "intact profile of their own capture, as vLLM and SGLang can save, in a folder capture_traces."
        )
    elif GRAPH_LAUNCH in names:
        message = (
            "The original launched CUDA graphs, and the trace holds none of the work in them. The command "
            "`etreplay record` keeps it, and so does `etreplay.record` if its block has the capture."
        )
    elif COMPILED_REGION in names:
        on_gpu = any(op.uses_gpu for op in graph.ops) and not (trace.baseline and trace.baseline.launches)
        cause = (
            "it was traced without torch.profiler" if on_gpu else "its fused kernels leave no node in a trace"
        )
        message = (
            f"The step ran code from torch.compile, and {cause}, so the replay may do much less than the "
            "original did. A recording by `etreplay record` replays whole."
        )
    else:
        has_gpu_profile = trace.baseline and trace.baseline.launches  # It shows every kernel.
        return _kernels_outside_ops(trace, graph) if has_gpu_profile else _filled_unseen(graph)
    return [Notice("hidden_work", message)]


def _kernels_outside_ops(trace: Trace, graph: Graph) -> list[Notice]:
    """An extension that bypasses the dispatcher launches its kernels straight from a label."""
    hidden: dict[int, float] = defaultdict(float)
    for each in graph.missing:
        if each.timing and each.timing.device_us:
            hidden[each.node] += each.timing.device_us
    if not hidden:
        return []
    # NCCL's kernels spend most of their time waiting.
    shown_us = sum(kernel.duration_us for op in graph.ops if not op.collective for kernel in op.kernels)
    share = sum(hidden.values()) / (sum(hidden.values()) + shown_us)
    if share < _LEAST_SHARE:
        return []
    largest = max(hidden, key=hidden.__getitem__)
    where = next((node.name for node in trace.nodes if node.id == largest), "no label")
    message = (
        f"{share:.0%} of the original's GPU time was in kernels that no operator launched, most of it under "
        f"{excerpt(where)}. A replay cannot run those. Register such code with torch.library, and "
        "record again."
    )
    return [Notice("hidden_work", message)]


def _filled_unseen(graph: Graph) -> list[Notice]:
    """Arithmetic on a buffer that no op has written shows that something outside the trace wrote it."""
    if graph.left_out:
        return []
    blank: set[Buffer] = set()
    readers = []
    for op in graph.ops:
        touched = [value for value in op.reads if value.buffer in blank] if blank else ()
        if touched and uses_contents(op):
            if _computes(op) and not any(value in op.writes for value in touched):
                readers.append(op)
            blank -= {value.buffer for value in touched}
        if op.operator.name in traits.ALLOCATES:
            blank |= {v.buffer for v in leaves(op.results, Value) if v.numel > _SMALL and op.allocates(v)}
    if not readers:
        return []
    message = (
        f"{len(readers):,} op(s) read a tensor that no op wrote, first "
        f"{readers[0].describe()}. Code outside the trace filled it, such as an extension's kernel, and the "
        "replay lacks that work. Register such code with torch.library, and use `etreplay record`."
    )
    return [Notice("hidden_work", message)]


def _computes(op: Op) -> bool:
    """Whether the op's result must depend on all its operands. A custom op may write without saying so."""
    is_torchs = op.kind == COMPUTE and op.name.startswith(traits.ATEN)
    return is_torchs and op.name not in traits.MAY_TAKE_A_BLANK and op.call().get("beta") != 0


def unused_rules(trace: Trace, has_imports: bool) -> list[Notice]:
    """Without --import, rules may be left from other work in a notebook, and only a near miss is reported."""
    unknown = sorted(name for name in rules.names_in_user_rules() if not _is_registered(name))
    if not unknown:
        return []
    called = {schema.partition("(")[0] for schema in {node.schema for node in trace.nodes} if schema}
    called |= {name.partition(".")[0] if "." in name else f"{name}.default" for name in called}
    notices = []
    for name in unknown:
        meant = get_close_matches(name, called, 1, 0.85)
        if name not in called and (meant or has_imports):
            hint = f"Did you mean {excerpt(meant[0])}?" if meant else "Check its spelling."
            message = f"A rule is for {excerpt(name)}, which neither this trace nor torch has. {hint}"
            notices.append(Notice("unused_rule", message))
    return notices


def _is_registered(rule_name: str) -> bool:
    name, _, overload = rule_name.partition(".")
    known = {each or "default" for each in dispatcher.overloads_of(name)}
    return overload in known if overload else bool(known)
