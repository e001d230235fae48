"""Reading a Kineto profile as a Trace. Its nodes have no schemas, outputs or tensor ids until `infer`."""

import math
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, compress
from operator import attrgetter
from typing import Any

from etreplay.core.dtypes import DTYPES, dtype_name
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.recorded import Timing
from etreplay.core.text import printable
from etreplay.operators import traits
from etreplay.trace import limits
from etreplay.trace.kineto.arguments import Layout, shown_tensors
from etreplay.trace.kineto.captures import Capture, OpenedGraphs, captures_in, open_graphs
from etreplay.trace.kineto.events import events_of, is_gloos
from etreplay.trace.kineto.implied_calls import with_implied_calls
from etreplay.trace.kineto.impossible_times import no_kernels
from etreplay.trace.kineto.read import OPERATOR_NAME, Event, KinetoFile, integer
from etreplay.trace.kineto.threads import ROUNDING_US, Call, KinetoProfile, read_threads
from etreplay.trace.model import (
    EVALUATE_LABEL,
    PARAM_COMMS,
    PROFILE_SCHEMA,
    SCOPE_BACKWARD,
    SCOPE_USER,
    Baseline,
    Block,
    Knows,
    Launch,
    Node,
    Trace,
)
from etreplay.trace.parsing.groups import parse_groups
from etreplay.trace.parsing.source import Source
from etreplay.trace.steps import step_bounds

_NO_PARENT = -1  # A parent id of 0 would mean that the observer gave up on the node.
_NEVER_AWAITED = ("init", "coalesced", "split", "send", "recv")
_SPLITS = re.compile(r"\[(\d{1,18}(, ?\d{1,18})*)?\]", re.ASCII)


def read_profile_as_trace(
    name: str, source: Source, rank: int | None, world_size: int, captures: Sequence[Source] = ()
) -> Trace:
    """`captures` may hold the profile of its graphs' capture."""
    file = KinetoFile(source)
    profile = read_threads(file, None, with_memory=True)
    if not (profile.threads or profile.launches):
        causes = "".join(f"\n{notice.message}" for notice in file.damage.notices)
        raise InputError(
            f"{source.label}: this Kineto profile has no operator calls and no kernels. Check that the model "
            f"ran while the profiler was active, or use `etreplay record`.{causes}"
        )
    if profile.is_merged:
        raise InputError(
            f"{source.label}: this Kineto profile merges {len(profile.pids)} processes. Give a folder with "
            "each rank's own file."
        )
    on_gpu = bool(profile.launches) or any(call.lost_kernels for call in chain(*profile.threads))
    if profile.accelerator and not on_gpu:  # The profiler saw none of its kernels.
        on_gpu = True
        for call in chain(*profile.threads):
            call.lost_kernels = True
    notices: list[Notice] = []
    threads = with_implied_calls(profile, _without_worker_threads(profile.threads))
    opened = open_graphs(profile, threads, partial(_captures, captures, notices))
    by_call = _nodes(opened, on_gpu)
    describe_collectives(by_call, profile)
    nodes = list(by_call.values())
    roots = [node for node in nodes if node.parent is None]
    trace = Trace(name, source.path, PROFILE_SCHEMA, None, nodes, roots, rank, world_size)
    info = file.header("distributedInfo")
    if type(info) is dict and type(table := info.get("pg_config")) is list:
        trace.groups = parse_groups(table, source.label)
    trace.baseline = _baseline(by_call, profile, opened, source)
    trace.warnings = file.damage.notices + notices
    for cause, count in opened.refusals.items():
        where = printable(captures[0].path.parent) if captures else "the profile"
        message = (
            f"{source.label}: {count:,} launch(es) of CUDA graphs stay closed, since in {where} {cause}."
        )
        trace.warnings.append(Notice("capture_unused", message))
    has_kernels = bool(profile.launches) or not on_gpu
    trace.knows = Knows("unknown", not file.damage.has_losses, inner_calls=False, kernels=has_kernels)
    if not has_kernels:
        trace.warnings.append(no_kernels(source.label, profile.accelerator))
    return trace


def _captures(sources: Sequence[Source], notices: list[Notice]) -> list[Capture]:
    """A damaged file may have lost ops from any of its captures, so it gives none."""
    found: list[Capture] = []
    for source in sources:
        file, own = KinetoFile(source), []
        try:
            own = list(captures_in(read_threads(file, None)))
            cause = f"{source.label}: it shows no capture. Profile the GPU too, while graphs are captured"
            if own and not any(call.arguments for each in own for call in each.calls):
                own, cause = [], f"{source.label}: it was recorded without shapes"
            if file.damage.has_losses:
                own, cause = [], f"{source.label}: it is cut off or damaged. Copy it again"
        except InputError as error:
            cause = str(error).removesuffix(".")
        notices += [] if own else [Notice("capture_unused", f"{cause}. Its graphs stay closed.")]
        found += own
    return found


def _without_worker_threads(threads: list[list[Call]]) -> list[list[Call]]:
    """Drop what workers did for another thread's op: gloo's threads, and those of a parallel loop."""
    threads = sorted((calls for calls in threads if not is_gloos(calls)), key=lambda calls: calls[0].start_us)
    threads = [kept for calls in threads if (kept := [c for c in calls if not c.name.startswith("gloo:")])]
    if len(threads) < 2:
        return threads
    # A thread with labels is no worker: labels come from Python and autograd, never from a kernel.
    is_own = [
        calls is threads[0] or any(not OPERATOR_NAME.fullmatch(c.name) or "c10d" in c.name for c in calls)
        for calls in threads
    ]
    own = chain(*compress(threads, is_own))
    ops = sorted((call.start_us, call.end_us) for call in own if OPERATOR_NAME.fullmatch(call.name))
    busy_until = list(accumulate((end_us for _, end_us in ops), max, initial=-math.inf))

    def is_inside_an_op(call: Call) -> bool:
        return busy_until[bisect_right(ops, (call.start_us, math.inf))] >= call.end_us

    return [
        calls
        for calls, keep in zip(threads, is_own, strict=True)
        if keep or not all(map(is_inside_an_op, calls))
    ]


def _nodes(opened: OpenedGraphs, on_gpu: bool) -> dict[Call, Node]:
    """A node for each call, in start order."""
    graphs = opened.graphs
    thread_of = {call: thread for thread, own in enumerate(opened.threads, start=1) for call in own}
    calls = sorted(thread_of, key=attrgetter("start_us"))
    schemas = {name: name if OPERATOR_NAME.fullmatch(name) else "" for name in {call.name for call in calls}}
    nodes: dict[Call, Node] = {}
    for id, call in enumerate(calls, start=1):
        name, start_us, sequence = call.name, call.start_us, -1 if call.sequence is None else call.sequence
        scope, schema = (SCOPE_USER, "") if call.is_label else (0, schemas[name])
        node = Node(id, name, _NO_PARENT, 0, sequence, scope, thread_of[call], schema, None, call.arguments)
        nodes[call], node.timing, node.site = node, _timing(call, on_gpu), call.site
        if is_captured := call in graphs:
            node.attrs["graph"] = graphs[call]
        outer, end_us = call.outer, start_us + call.duration_us - ROUNDING_US
        while outer:
            outer_end_us = outer.start_us + outer.duration_us
            if (is_captured or (end_us <= outer_end_us and start_us < outer_end_us)) and outer in nodes:
                parent = node.parent = nodes[outer]
                node.parent_id = parent.id
                parent.children.append(node)
                if not parent.schema and parent.name == f"{EVALUATE_LABEL}: {name}":
                    node.scope = SCOPE_BACKWARD
                break
            outer = outer.outer
    return nodes


def _timing(call: Call, on_gpu: bool) -> Timing:
    timing = Timing(call.start_us, call.duration_us, 0.0 if on_gpu else None)
    if work := call.kernels or call.gloo_spans:
        timing.kernels = tuple(sorted(work, key=attrgetter("start_us")) if len(work) > 1 else work)
    if call.lost_kernels:
        timing.device_us = None
    elif call.kernels:
        timing.device_us = sum(map(attrgetter("duration_us"), call.kernels))
    return timing


def _baseline(
    nodes: dict[Call, Node], profile: KinetoProfile, opened: OpenedGraphs, source: Source
) -> Baseline:
    observed = any(call.record_id for call in nodes)
    baseline = Baseline("kineto+observer" if observed else "kineto", source.path, profile.device)
    baseline.accelerator = profile.accelerator
    baseline.has_shapes = any(node.raw_inputs for node in nodes.values())
    baseline.launches = [
        Launch(
            next(filter(None, map(nodes.get, each.calls)), None),
            each.at_us,
            tuple(each.kernels),
            each.is_graph,
        )
        for each in opened.launches
        if each.is_placed or not profile.runtime_calls
    ]
    ids = {call: node.id for call, node in nodes.items()}
    if nodes and not observed:
        baseline.profiled_steps = [[profile.profiled_step(ids)]]
    baseline.events, baseline.blocks = events_of(profile, ids), _blocks(profile.memory_events)
    baseline.events.steps = step_bounds(baseline.events)
    return baseline


def _blocks(events: list[Event]) -> list[Block]:
    """The blocks of memory that were allocated within the profile, in that order."""
    blocks, alive = [], {}
    for event in sorted(
        (each for each in events if math.isfinite(each.start_us)), key=attrgetter("start_us")
    ):
        address, nbytes = integer(event.args.get("Addr")), integer(event.args.get("Bytes")) or 0
        if nbytes > 0:
            alive[address] = event.start_us, nbytes
        elif address in alive:
            blocks.append(Block(*alive.pop(address), event.start_us))
    return sorted(blocks + [Block(*each, math.inf) for each in alive.values()])


def describe_collectives(nodes: dict[Call, Node], profile: KinetoProfile) -> None:
    """Give NCCL's records their inputs, and each c10d call the attributes `dtype` and `group_size`.

    Only recent profiles say which work a wait is for. In others it is taken to be the group's oldest.
    """
    gloo_calls = {c.start_us: c for calls in profile.threads for c in calls if c.name.startswith("gloo:")}
    in_flight: dict[str, deque[int]] = defaultdict(deque)
    is_transfer: dict[tuple[str, int], bool] = {}
    for call, node in nodes.items():
        if call.gloo_spans:
            types = (gloo_calls[call.gloo_spans[0].start_us].args or {}).get("Input type")
            node.attrs["dtype"] = _dtype(types[0]) if type(types) is list and types else None
        if node.name != PARAM_COMMS:
            continue
        args, issuer = (
            _record_arguments(call, node),
            node.parent if node.parent and node.parent.schema else None,
        )
        name, group = str(args.get("Collective name", "")), str(args.get("Process Group Name", ""))
        sequence, number = node.id, integer(args.get("Seq"))
        if number is not None:
            # Sends and receives are counted apart from the rest, and those of a batch share a number.
            key = group, number
            if name != "wait":
                is_transfer[key] = name in ("send", "recv")
            sequence = 2 * number + is_transfer.get(key, False)
        elif name == "wait":
            waiting = in_flight[group] or next(filter(None, in_flight.values()), deque())
            take = waiting.pop if issuer and issuer.name.startswith(traits.C10D) else waiting.popleft
            sequence, group = take() if waiting else 0, ""
        elif name not in _NEVER_AWAITED and _has_wait(call):
            in_flight[group].append(sequence)
        _describe(node, args, name, sequence, group)
        if issuer and name not in ("wait", "init"):
            issuer.attrs.update(dtype=_dtype(args.get("dtype")), group_size=_count(args, "Group size"))
            issuer.attrs["elements"] = integer(args.get("In msg nelems"))


def _record_arguments(call: Call, node: Node) -> dict[str, Any]:
    """An old record has none. NCCL's label inside it shows the call and its input; a wait has no label."""
    if "Collective name" in (call.args or {}):
        return call.args or {}
    label = next((child for child in node.children if child.name.startswith("nccl:")), None)
    if label is None:
        return {"Collective name": "wait"}
    name, *peers = re.split(r" |->|<-", label.name.removeprefix("nccl:"))
    args: dict[str, Any] = {"Collective name": name, "Rank": peers[-1] if peers else None}
    for dtype, shape, _ in shown_tensors(label)[:1]:
        args |= {"dtype": dtype, "In msg nelems": math.prod(shape)}
        # The size of any other result is lost with the group's.
        args |= {"Out msg nelems": math.prod(shape)} if name == "all_to_all" else {}
    return args


def _has_wait(record: Call) -> bool:
    """A synchronous call has none. DDP waits for its buckets through futures, which leave no record."""
    call = record.outer
    if call and call.name.startswith(traits.C10D) and b'"False"' in call.arguments:
        return False
    return not (call and call.outer and call.outer.name.startswith(f"{EVALUATE_LABEL}: torch::autograd::"))


def _describe(node: Node, args: dict[str, Any], name: str, sequence: int, group: str) -> None:
    dtype = _dtype(args.get("dtype")) or "float32"
    inputs, outputs = (
        [Layout(dtype, (count,), (1,))] if (count := _count(args, f"{side} msg nelems")) else []
        for side in ("In", "Out")
    )
    splits = [_splits(args.get(f"{side} split size")) for side in ("In", "Out")]
    members = [integer(args.get(key)) for key in ("Global rank start", "Global rank stride", "Group size")]
    node.inputs = [inputs, sequence, [group, ""], integer(args.get("Rank")), name, *splits, *members]
    node.outputs = [outputs]


def _count(args: dict[str, Any], key: str) -> int | None:
    count = integer(args.get(key))
    return count if count and 0 < count <= limits.TENSOR_ELEMENTS else None


def _splits(text: Any) -> list[int]:
    return list(map(int, re.findall(r"\d+", text))) if type(text) is str and _SPLITS.fullmatch(text) else []


def _dtype(spelling: Any) -> str | None:
    """NCCL's record has a ScalarType's name, such as BFloat16; gloo's label has a C++ type."""
    lower = str(spelling).lower()
    names = lower, *map(dtype_name, (lower, str(spelling), f"c10::{spelling}"))
    return next((name for name in names if name in DTYPES), None)
