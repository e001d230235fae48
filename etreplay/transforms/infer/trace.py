"""From the trace of a Kineto profile to one that has all that an Execution Trace has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

from etreplay.core.collector import long_lived
from etreplay.core.dtypes import is_inexact
from etreplay.core.errors import InputError, checked
from etreplay.core.notice import Notice
from etreplay.core.recorded import TensorRef, leaves, map_leaves
from etreplay.core.text import first_few, printable
from etreplay.operators import traits
from etreplay.trace.job import Job
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.loop import default_steps
from etreplay.trace.model import PARAM_COMMS, STEP_LABEL, Node, Trace, walk
from etreplay.trace.nesting import end_of_step
from etreplay.trace.steps import labelled_steps, step_number
from etreplay.transforms.infer.dataflow import Call, Dataflow, DistinctCalls
from etreplay.transforms.infer.inner_calls import true_elements
from etreplay.transforms.infer.offloading import lift_offloads
from etreplay.transforms.infer.overloads import Overloads
from etreplay.transforms.infer.results import PythonNumber, device_positions
from etreplay.transforms.infer.tensors import Numbering, Storage, Tensor

_LISTED = 6
_HOW_TO_PROFILE = (
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True)"
)


def open_trace(
    job: Job,
    rank: int | None = None,
    step: int | str | None = "all",
    *,
    needs_shapes: bool = True,
    known: DistinctCalls | None = None,
) -> Trace:
    """A rank's finished trace, from files of any kind. Load the user's libraries first.

    Of a profile, only the calls in `step` get their arguments, so build its graph for the same. Without
    `needs_shapes`, a profile that lacks them gives ops that can be ranked, but not called. Ranks that
    share `known` work each distinct call out once.
    """
    trace = job.read(rank)
    if reason := why_not_replayable(trace):
        if needs_shapes:
            raise InputError(reason)
        return _without_arguments(trace)
    return (
        _with_dataflow(trace, step, known or DistinctCalls()) if trace.knows.dataflow == "unknown" else trace
    )


def why_not_replayable(trace: Trace) -> str | None:
    """Why a profile cannot be replayed, if it does not show its calls' arguments."""
    if trace.knows.true_dataflow or (trace.baseline and trace.baseline.has_shapes):
        return None
    fault = "was recorded without shapes" if trace.nodes else "shows only the GPU, and no operator calls"
    return (
        f"{printable(trace.path)}: this Kineto profile {fault}, so it cannot be replayed. Profile with "
        f"{_HOW_TO_PROFILE}, or use `etreplay record`."
    )


def _with_dataflow(trace: Trace, step: int | str | None, known: DistinctCalls) -> Trace:
    with long_lived():
        digest, trace, overloads = trace.digest, trace.copy(), known.overloads
        if step is None:
            trace.job_steps = default_steps(trace, labelled_steps(trace))
        lift_offloads(trace)
        flow = Dataflow(trace, known)
        flow.run(_nodes_in(trace, trace.job_steps if step is None else [step]))
        numbering = Numbering(flow.device.replace("cuda", trace.accelerator or "cuda"))
        for node in flow.opened:
            node.schema = ""
        for node, call in flow.calls.items():
            if node.schema or node.name == PARAM_COMMS or call.problem:
                _write(call, numbering)
        _write_inner_calls(trace, flow.calls, overloads, numbering)
        _remove(trace, flow.dropped)
    trace.digest, trace.knows.dataflow = digest, "inferred"
    trace.warnings = [*trace.warnings, *_guesses(flow.arguments.assumed, flow.opened, overloads)]
    return checked(trace)


def _nodes_in(trace: Trace, steps: Sequence[int | str]) -> list[Node]:
    """From the first one's label to the last one's end. All, if no label has such a number."""
    labels = [node for node in trace.nodes if node.name.startswith(STEP_LABEL) and step_number(node) in steps]
    start, end = (labels[0].id, end_of_step(labels[-1], trace)) if labels else (-inf, inf)
    return [node for node in trace.nodes if start <= node.id < end]


def _without_arguments(trace: Trace) -> Trace:
    trace = trace.copy()
    for node in trace.nodes:
        if node.schema:
            node.attrs["problem"] = "the profile has no shapes"
    return trace


def _write(call: Call, numbering: Numbering) -> None:
    node, operator = call.node, call.found.operator

    def number(each: PythonNumber) -> TensorRef:
        return numbering.ref(Tensor(each.dtype, (), (), Storage("cpu")))

    node.inputs = map_leaves(map_leaves(call.arguments, Tensor, numbering.ref), PythonNumber, number)
    node.outputs = map_leaves(call.results, Tensor, numbering.ref)
    node.schema = call.found.schema
    if call.problem:
        node.attrs["problem"] = call.problem
    elif operator and (positions := device_positions(operator, node.inputs)):
        given, made = (leaves(side, TensorRef) for side in (node.inputs, node.outputs))
        device = (made or given)[0].device if made or given else numbering.default_device
        # A blank is also what None looks like, and only a factory or a transfer needs more.
        if operator.recorded[positions[0]].type == "Device" or not given or given[0].device != device:
            node.inputs[positions[0]] = device


def _write_inner_calls(
    trace: Trace, calls: dict[Node, Call], overloads: Overloads, numbering: Numbering
) -> None:
    """The calls inside a kernel never run alone. Few are ever looked at, so their arguments are made late."""
    outer: dict[Node | None, Node] = {}
    for node in trace.nodes:
        if node in calls:
            outer[node] = node
        elif kernel := outer.get(node.parent):
            outer[node] = kernel
            if node.schema:
                found = overloads.of(node)
                node.schema = found.schema
                arguments = [] if found.missing else found.arguments
                node.decoder = partial(_inner_arguments, arguments, kernel, numbering)


def _inner_arguments(
    arguments: list[Any], kernel: Node, numbering: Numbering, node: Node, raw: bytes
) -> list[Any]:
    """An integer tensor of the size of one of the kernel's own is taken for that, so that its rules apply."""
    own = leaves(kernel.inputs, TensorRef)
    device = own[0].device if own else numbering.default_device

    def ref(layout: Layout) -> TensorRef:
        is_sparse = layout.strides is None and any(
            each.shape == layout.shape and not each.storage for each in own
        )
        tensor = Tensor(
            layout.dtype or "float32", layout.shape, layout.strides, Storage(device), 0, is_sparse
        )
        new = numbering.ref(tensor)
        alike = (each for each in own if (each.dtype, each.numel) == (new.dtype, new.numel))
        same = None if is_inexact(new.dtype) else next(alike, None)
        return new._replace(storage=same.storage) if same else new

    if raw:
        return map_leaves(arguments, Layout, ref)
    return [ref(Layout("int64", (true_elements(node) or 0, 1), None))] if node.name == traits.NONZERO else []


def _remove(trace: Trace, nodes: list[Node]) -> None:
    gone = set(walk(nodes))
    for node in nodes:
        (node.parent.children if node.parent else trace.roots).remove(node)
    trace.nodes = [node for node in trace.nodes if node not in gone] if gone else trace.nodes


def _guesses(assumed: Counter[str], opened: list[Node], overloads: Overloads) -> Iterator[Notice]:
    if assumed:
        listed = first_few([what for what, _ in assumed.most_common()], _LISTED, "; ")
        yield Notice("kineto_only", f"The profile lacks some arguments, so these were assumed: {listed}.")
    if unknown := list(dict.fromkeys(node.name for node in opened if not overloads.of(node).is_known)):
        message = (
            f"These are not registered, and ran as the calls inside them: {first_few(unknown, _LISTED)}."
        )
        yield Notice("ran_as_children", message)
