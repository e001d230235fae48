"""From a job to a copy that is fit to send. It is built anew, so whatever is not named here stays behind."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from etreplay.core import switches
from etreplay.core.errors import checked
from etreplay.core.files import filling
from etreplay.core.notice import Code, Notice, once_each
from etreplay.core.progress import progress
from etreplay.core.recorded import NO_SITE, CallSite, TensorRef, leaves
from etreplay.operators.traits import is_custom
from etreplay.results.transformed import Disclosure
from etreplay.trace.chakra.proto import COMM_TYPES
from etreplay.trace.job import Job
from etreplay.trace.model import PROFILE_SCHEMA, Node, Recording, Trace, is_kernel
from etreplay.trace.new_folder import earlier_output, file_stem
from etreplay.trace.recording.write import write_recording
from etreplay.transforms.infer.trace import open_trace
from etreplay.transforms.scrub import scrub
from etreplay.transforms.share.arguments import Arguments
from etreplay.transforms.share.names import Names, device_name, is_operator
from etreplay.transforms.share.times import copy_times, operators_kernels

_SCHEMA = re.compile(rf"{PROFILE_SCHEMA}|\d\.\d\.\d(-chakra\.\d\.\d\.\d)?")
# A private build may have any suffix.
_RELEASE = re.compile(r"\d+\.\d+[\w.]*(\+(cpu|xpu|cu\d+|rocm[\d.]+)$)?")
_NUMERIC_ATTRS = (
    "pinned",
    "data_deps",
    "comm_size",
    "comm_src",
    "comm_dst",
    "comm_tag",
    "stand_ins",
    "graph",
    "starts_graph",
)
_ROLES = ("compute", "collective", "send", "recv")
_COMPILED = CallSite(compiled=True)

# The warnings that a copy would not give by itself. Their own messages name files and ops.
_INHERITED: dict[Code, str] = {
    "salvaged": "a part of the original trace was lost.",
    "kineto_only": "the original is a profile that lacks some arguments, which were assumed.",
    "short_recording": "the script ended early, so the trace is of a step in its warm-up.",
    "shapes_vary": "the original's profiled steps had other shapes than its traced one.",
    "impossible_times": "some of the original's times could not be true, and were left out.",
    "estimated_shapes": "some of the original's shapes were scaled from other recordings, and are estimates.",
    "no_kernels": "the ops ran on a GPU, but the original's profile has no kernels.",
}


def shareable(trace: Trace, rank: int, names: Names, disclosure: Disclosure) -> Trace:
    """Adds to `disclosure` what the copy still tells."""
    arguments = Arguments(names)
    threads = {
        thread: number for number, thread in enumerate(sorted({0, *(node.thread for node in trace.nodes)}))
    }
    copies = {node: _bare_copy(node, names, threads[node.thread]) for node in trace.nodes}
    for node, copy in copies.items():
        copy.parent, copy.children = (
            node.parent and copies[node.parent],
            [copies[each] for each in node.children],
        )
        arguments.fill(copy, node)
    found = _SCHEMA.fullmatch(trace.schema)
    schema = found[0] if found else "1" if trace.knows.inner_calls else ""
    roots = [copies[root] for root in trace.roots]
    shared = Trace("", trace.path, schema, rank + 1, list(copies.values()), roots, rank, trace.world_size)
    shared.resized, shared.knows = trace.resized, replace(trace.knows, names=False)
    shared.groups = list(map(names.group, trace.groups))
    shared.baseline = trace.baseline and copy_times(trace, trace.baseline, copies, names)
    shared.recording = trace.recording and _recording(trace.recording)
    codes = {notice.code for notice in trace.warnings}
    shared.warnings = [Notice(code, text) for code, text in _INHERITED.items() if code in codes]
    scrub(shared.nodes)
    _disclose(shared, arguments, disclosure)
    return checked(shared)


def _bare_copy(node: Node, names: Names, thread: int) -> Node:
    name = names.of_node(node)
    schema = node.schema if is_operator(node) or not node.schema else name
    copy = Node(node.id, name, node.parent_id, node.record_id, node.sequence, node.scope, thread, schema)
    copy.end_order, copy.site = node.end_order, _COMPILED if node.site.compiled else NO_SITE
    copy.attrs.update({key: value for key in _NUMERIC_ATTRS if _is_numeric(value := node.attr(key))})
    for key in ("pg_name", "reduce_op"):
        if node.attr(key) is not None:
            copy.attrs[key] = names.group_name(str(node.attr(key)))
    for key, choices in (("chakra_type", _ROLES), ("comm_type", COMM_TYPES)):
        if node.attr(key) in choices:
            copy.attrs[key] = node.attr(key)
    if type(node.attr("switches")) is dict:
        copy.attrs["switches"] = switches.among(node.attr("switches"))
    if lengths := node.attr("lengths"):  # Its keys are parameters, which the schema shows anyway.
        copy.attrs["lengths"] = {name: each for name, each in lengths.items() if f" {name}" in schema}
    if node.attr("problem"):
        copy.attrs["problem"] = "the original is a profile, which does not show enough of this call"
    if is_kernel(node):
        copy.attrs.update(kernel_backend="triton", kernel_file="left-out.py")
    return copy


def _is_numeric(value: Any) -> bool:
    return all(isinstance(each, int) for each in (value if type(value) is list else [value]))


def _recording(recording: Recording) -> Recording:
    saved = recording.environment
    environment = switches.among(saved)
    environment |= {key: saved[key] for key in ("threads", "cudnn") if type(saved.get(key)) is int}
    for key in ("torch", "cuda", "etreplay"):
        if release := _RELEASE.match(str(saved.get(key))):
            environment[key] = release[0]
    if isinstance(saved.get("device"), str):
        environment["device"] = saved["device"]
    memory = {device_name(device): each for device, each in recording.memory.items()}
    return Recording(
        recording.step_ms,
        environment,
        recording.page_faults,
        recording.may_have_raised,
        memory,
        recording.timed_mode,
        waited=recording.waited,
        cycle=recording.cycle,
        variation=recording.variation,
        magnitudes=recording.magnitudes,
        settled=recording.settled,
    )


def _disclose(shared: Trace, arguments: Arguments, disclosure: Disclosure) -> None:
    ops = list(filter(is_operator, shared.nodes))
    environment = shared.recording.environment if shared.recording else {}
    disclosure.ranks += 1
    disclosure.calls += len(ops)
    disclosure.custom_operators |= {node.schema for node in ops if is_custom(node.name)}
    disclosure.kernels |= operators_kernels(shared)
    disclosure.has_times |= bool(shared.baseline or shared.recording)
    machine = environment.get("device"), shared.baseline and shared.baseline.device
    disclosure.machines |= {each for each in machine if isinstance(each, str)}
    disclosure.releases |= {
        f"{key} {environment[key]}" for key in ("torch", "cuda", "cudnn") if key in environment
    }
    disclosure.read_back |= {
        each for each in arguments.read_back.intersection(_integers(ops)) if abs(each) > 4
    }
    disclosure.lost_strings |= arguments.lost_strings
    disclosure.lost_kernels += sum(map(is_kernel, shared.nodes))


def _integers(ops: list[Node]) -> Iterator[int]:
    for op in ops:
        yield from leaves(op.inputs, int)
        for ref in leaves([op.inputs, op.outputs], TensorRef):
            yield from (*ref.shape, ref.offset)


def share_job(job: Job, folder: Path) -> tuple[Disclosure, list[Notice]]:
    """Write the copy. Returns what it discloses, and the warnings about the original."""
    names, disclosure, warnings = Names(), Disclosure(), list(job.warnings)
    with filling(folder, earlier_output(folder, [job], "share")) as scratch:
        for rank in progress(job.ranks, "Copying", unit="rank"):
            trace = open_trace(job, rank, needs_shapes=False)
            shared = shareable(trace, rank, names, disclosure)
            write_recording(shared, scratch / file_stem(job, rank, trace), "share")
            warnings += trace.warnings
    return disclosure, once_each(warnings)
