"""Reading a Kineto profile with shapes as a Trace. Its calls share no tensors and have no outputs."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, count, islice
from math import prod
from pathlib import Path
from typing import Any

import orjson

from etreplay.dtypes import DTYPES, NUMBER_DTYPES
from etreplay.errors import InputError, checked
from etreplay.files import uncompressed_name
from etreplay.recorded import TensorRef, Timing
from etreplay.results.collector import collector_paused
from etreplay.results.notice import Notice
from etreplay.text import excerpt, printable
from etreplay.trace.kineto import HOST_CATEGORIES, OPERATOR_NAME, Event, KinetoFile, integer
from etreplay.trace.kineto_arguments import (
    Overload,
    Recovered,
    Shape,
    Shown,
    guess_devices,
    index_list,
    recover,
    shown_arguments,
    tensors_of,
    true_elements,
)
from etreplay.trace.link import no_kernels
from etreplay.trace.listing import TRACE_KINDS, list_path
from etreplay.trace.model import PARAM_COMMS, SCOPE_USER, Baseline, Launch, Node, Trace, walk
from etreplay.trace.ranks import Profile, profiles_among
from etreplay.trace.timeline import NO_HOST_ACTIVITY, ROUNDING_US, Call, read_timeline

_KEPT = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs", "Sequence number")
OverloadsOf = Callable[[str], list[Overload]]  # By an operator's name.

_COUNTS_TRUE = ("aten::nonzero", "aten::masked_select")


def profiles_in(path: Path) -> list[Profile]:
    """The Kineto profiles in `path`, or none if it holds a trace too."""
    entries = list_path(path).entries
    if any(entry.kind in TRACE_KINDS for entry in entries):
        return []
    return profiles_among(entries)


def read_calls(path: Path, profiles: list[Profile], rank: int | None, overloads_of: OverloadsOf) -> Trace:
    ranks = [profile.likely_rank or 0 for profile in profiles]
    rank = min(ranks) if rank is None else rank
    if rank not in ranks:
        found = ", ".join(map(str, sorted(set(ranks))[:16]))
        raise InputError(f"{printable(path)}: there is no profile of rank {rank}. Its ranks are {found}.")
    profile = profiles[ranks.index(rank)]
    file = _FileWithArguments(profile.source)
    with collector_paused():
        timeline = read_timeline(file, None)
        if not timeline.threads:
            causes = "".join(f"\n{notice.message}" for notice in file.damage.notices)
            raise InputError(f"{profile.source.label}: {NO_HOST_ACTIVITY}.{causes}")
        by_call, shown = _tree(
            _without_worker_threads(timeline.threads), file.arguments, used_gpu=bool(timeline.launches)
        )
        nodes = list(by_call.values())
        if not any(shown.values()):
            raise InputError(
                f"{profile.source.label}: this Kineto profile was recorded without shapes, so its ops cannot "
                "be called. Pass record_shapes=True to torch.profiler.profile, or use `etreplay record`."
            )
        graphs = [
            Launch(by_call.get(each.calls[0]) if each.calls else None, each.at_us, tuple(each.kernels), True)
            for each in timeline.launches
            if each.is_graph
        ]
        reader = _Reader(shown, bool(timeline.launches), {launch.node for launch in graphs}, overloads_of)
        for node in nodes:
            reader.read(node)
    name = re.sub(r"(\.(json|kineto|pt|trace))+$", "", uncompressed_name(profile.source.path.name))
    roots = [node for node in nodes if node.parent is None]
    trace = Trace(
        printable(name), profile.source.path, "kineto", None, nodes, roots, rank, profile.world_size
    )
    kept = set(walk(roots))  # Without the calls inside those that cannot be replayed.
    _ = trace.digest  # It is cached, and covers those calls too.
    trace.nodes = [node for node in nodes if node in kept]
    observed = any(call.record_id for calls in timeline.threads for call in calls)
    trace.baseline = Baseline("kineto+observer" if observed else "kineto", trace.path, timeline.device)
    trace.baseline.launches = graphs
    trace.warnings = [*file.damage.notices, reader.notice()]
    if not timeline.launches and any(call.lost_kernels for call in by_call):
        trace.warnings.append(no_kernels(profile.source.label))
    if ranks.count(rank) > 1:
        message = (
            f"{printable(path)} holds several profiles of rank {rank}; {profile.source.label} was taken."
        )
        trace.warnings.append(Notice("several_profiles", message))
    return checked(trace)


class _FileWithArguments(KinetoFile):
    """Also keeps each call's arguments, which a timeline drops, so that the file is read only once."""

    def events(self) -> Iterator[Event]:
        self.arguments: dict[tuple, dict[str, Any]] = {}
        for event in super().events():
            if event.category in HOST_CATEGORIES:
                key = event.name, event.start_us, integer(event.args.get("External id")) or 0
                self.arguments[key] = {name: event.args[name] for name in _KEPT if name in event.args}
            yield event


def _without_worker_threads(threads: list[list[Call]]) -> list[list[Call]]:
    """Drop what workers did for another thread's op: gloo's threads, and those of a parallel loop."""
    has_gloo = any(call.name.startswith("gloo:") for calls in threads for call in calls)
    threads = [kept for calls in threads if (kept := [c for c in calls if not c.name.startswith("gloo:")])]
    threads.sort(key=lambda calls: calls[0].start_us)
    # A thread with labels is no worker: labels come from Python and autograd, never from a kernel.
    own = [
        calls
        for calls in threads
        if calls is threads[0] or any(not OPERATOR_NAME.fullmatch(c.name) or "c10d" in c.name for c in calls)
    ]
    ops = sorted((c.start_us, c.end_us) for calls in own for c in calls if OPERATOR_NAME.fullmatch(c.name))
    busy_until = list(accumulate((end_us for _, end_us in ops), max, initial=float("-inf")))

    def is_for_another_thread(call: Call) -> bool:
        return has_gloo or busy_until[bisect_right(ops, (call.start_us, float("inf")))] >= call.end_us

    return [
        calls
        for calls in threads
        if any(calls is each for each in own) or not all(map(is_for_another_thread, calls))
    ]


def _tree(
    threads: list[list[Call]], arguments: dict[tuple, dict[str, Any]], used_gpu: bool
) -> tuple[dict[Call, Node], dict[int, list[Shown] | None]]:
    calls = [(call, thread) for thread, own in enumerate(threads, start=1) for call in own]
    calls.sort(key=lambda pair: pair[0].start_us)
    nodes: dict[Call, Node] = {}
    shown: dict[int, list[Shown] | None] = {}
    parsed: dict[bytes, list[Shown] | None] = {}
    for id, (call, thread) in enumerate(calls, start=1):
        args = dict(arguments.get((call.name, call.start_us, call.external_id), {}))
        sequence = args.pop("Sequence number", -1)
        # The record of a collective has arguments only in an Execution Trace.
        name = f"{PARAM_COMMS}:" if call.name == PARAM_COMMS else call.name
        node = nodes[call] = Node(id, name, 1, scope=SCOPE_USER if call.is_label else 0, thread=thread)
        node.sequence, node.raw_inputs = sequence if type(sequence) is int else -1, orjson.dumps(args)
        kernels = tuple(call.kernels or ())
        device_us = sum(kernel.duration_us for kernel in kernels) if used_gpu else None
        if kernels or not call.lost_kernels:
            node.timing = Timing(
                call.start_us, call.duration_us, None if call.lost_kernels else device_us, kernels
            )
        if node.raw_inputs not in parsed:
            parsed[node.raw_inputs] = shown_arguments(args)
        shown[id] = parsed[node.raw_inputs]
        outer = call.outer
        while outer and (outer.end_us + ROUNDING_US < call.end_us or outer.end_us <= call.start_us):
            outer = outer.outer
        if outer and outer in nodes:
            node.parent, node.parent_id = nodes[outer], nodes[outer].id
            nodes[outer].children.append(node)
    return nodes, shown


class _Reader:
    """Gives nodes their schemas and inputs, in start order."""

    def __init__(
        self,
        shown: dict[int, list[Shown] | None],
        used_gpu: bool,
        launch_graphs: set[Node | None],
        overloads_of: OverloadsOf,
    ) -> None:
        self._shown, self._used_gpu, self._launch_graphs = shown, used_gpu, launch_graphs
        self._overloads_of = cache(overloads_of)
        self._recovered: dict[tuple[str, bytes], Recovered] = {}
        self._dtypes: dict[tuple[int, ...], str] = {}  # The dtype last seen with each shape.
        self._tensors: dict[tuple, TensorRef] = {}  # Shared by an outermost op and the ops inside it.
        self._ids = count(1)
        self._assumed: Counter[str] = Counter()
        for shape in (shape for each in reversed(shown.values()) for shape in tensors_of(each)):
            self._dtypes[shape.sizes] = shape.dtype or "float32"

    def notice(self) -> Notice:
        message = (
            "A Kineto profile shows less than an Execution Trace: no strings, no Python numbers, no dtypes "
            "within lists of tensors, and no ranges of indices."
        )
        assumed = ", ".join(name for name, _ in self._assumed.most_common(6))
        return Notice("kineto_only", f"{message} These were assumed: {assumed}." if assumed else message)

    def read(self, node: Node) -> None:
        shown = self._shown[node.id]
        if node.scope == SCOPE_USER or not OPERATOR_NAME.fullmatch(node.name):
            is_op = node.parent is not None and node.parent.schema
            is_kernel = node.timing and node.timing.kernels and not (node.children or is_op)
            if is_kernel and not node.name.startswith("nccl") and node not in self._launch_graphs:
                self._mark_unreplayable(node, "it is a kernel, such as Triton's, and no operator")
            return
        if node.parent is None or not node.parent.schema:
            self._tensors = {}
        if not self._overloads_of(node.name) or "c10d" in node.name:
            node.schema, node.children = node.name, []
            return
        key = node.name, node.raw_inputs
        if key not in self._recovered:
            self._recovered[key] = recover(self._overloads_of(node.name), shown or [])
        self._bind(node, self._recovered[key])
        self._dtypes.update({shape.sizes: shape.dtype or "float32" for shape in tensors_of(shown)})

    def _bind(self, node: Node, found: Recovered) -> None:
        arguments, missing = list(found.arguments), list(found.missing)
        if missing == ["indices"] and (indices := index_list(node, self._shown)):
            arguments[1], missing = indices, []
        if found.overload is None or missing:
            # Composites, and the loops behind _foreach_ ops on a CPU, are the sum of the ops that they call.
            overloads = [found.overload] if found.overload else self._overloads_of(node.name)
            if node.children and ("_foreach_" in node.name or all(each.is_composite for each in overloads)):
                self._assumed[f"that {node.name} costs what the calls inside it do"] += 1
            else:
                fault = "shows arguments that fit no overload"
                if missing:
                    fault = f"lacks its argument '{missing[0]}'"
                self._mark_unreplayable(node, f"the Kineto profile {fault}; an Execution Trace has them all")
            return
        overload = found.overload
        node.schema = overload.schema
        first, other, target = guess_devices(node, overload.launches_nothing, self._used_gpu)
        seen: Counter[Shape] = Counter()
        devices = [
            first,
            *("cpu" if each.name in overload.on_host else other for each in overload.parameters[1:]),
        ]
        inputs = [self._argument(node, *pair, seen) for pair in zip(arguments, devices, strict=False)]
        for position, parameter in enumerate(overload.parameters[: len(inputs)]):
            # A blank is also what None looks like, and only a factory or a transfer needs more.
            is_needed = parameter.type == "Device" or not seen or first != target
            if parameter.bare_type == "Device" and is_needed:
                inputs[position] = target
        node.inputs = inputs
        self._assumed.update(f"the default '{name}' of {excerpt(node.name)}" for name in found.assumed)
        if node.name in _COUNTS_TRUE and type(source := inputs[0]) is TensorRef:
            node.outputs = [self._true_elements(node, source)]

    def _mark_unreplayable(self, node: Node, reason: str) -> None:
        node.schema, node.children = "lost::call", []
        node.attrs["lost_call"] = reason
        shapes = tensors_of(self._shown[node.id])
        node.inputs = [self._tensor(shape, shape.dtype or "float32", "cpu") for shape in shapes]

    def _argument(self, node: Node, value: Any, device: str, seen: Counter[Shape]) -> Any:
        if type(value) is list:
            return [self._argument(node, item, device, seen) for item in value]
        if type(value) is not Shape:
            return value
        shape = value if value.dtype else value._replace(dtype=self._dtype_in_list(node, value))
        assert shape.dtype is not None
        is_scalar = not shape.sizes and shape.dtype in NUMBER_DTYPES
        if is_scalar and self._overloads_of(node.name)[0].takes_numbers:
            device = "cpu" if seen else device  # That is how a Python number is shown.
        seen[shape] += 1
        key = shape, device, seen[shape]
        if key not in self._tensors:
            self._tensors[key] = self._tensor(shape, shape.dtype, device)
        return self._tensors[key]

    def _dtype_in_list(self, node: Node, shape: Shape) -> str:
        for inner in islice(walk(node.children), 200):
            for other in tensors_of(self._shown[inner.id])[:1]:
                if other.sizes == shape.sizes and other.dtype:
                    return other.dtype
        # A lone number in a list is a norm or a step count, and not the Python number seen last.
        return self._dtypes.get(shape.sizes, "float32") if shape.sizes else "float32"

    def _tensor(self, shape: Shape, dtype: str, device: str) -> TensorRef:
        id = next(self._ids)
        numel, itemsize = prod(shape.sizes), DTYPES[dtype].itemsize
        return TensorRef(id, id, 0, numel, itemsize, device, dtype, shape.sizes, shape.strides)

    def _true_elements(self, node: Node, source: TensorRef) -> TensorRef:
        found = true_elements(node, self._shown)
        if found is None or found > source.numel:
            found = (source.numel + 1) // 2
            self._assumed[f"that {node.name} finds half of the elements"] += 1
        if node.name == "aten::nonzero":
            return self._tensor(Shape(None, (found, len(source.shape)), None), "int64", source.device)
        return self._tensor(Shape(None, (found,), None), source.dtype, source.device)
