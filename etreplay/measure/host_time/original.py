"""The original's gaps between the ops of a graph, or the reason why its profile cannot give them."""

from collections import Counter, deque
from itertools import count, pairwise
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from etreplay.core.intervals import Interval, Intervals
from etreplay.core.notice import Notice
from etreplay.graph.coverage import COMPILED_REGION
from etreplay.graph.model import Graph
from etreplay.graph.work import synchronised
from etreplay.measure.host_time.gaps import END, Gap, HostWaits, in_a_row, measure_gaps
from etreplay.timeline.waits import Sync, find_syncs
from etreplay.trace.events import ProfiledStep
from etreplay.trace.model import GRAPH_LABEL, STEP_LABEL, Trace

_LEAST_LINKED = 0.95  # An op that is not found in the profile would pass for the host's work.
_UNEVEN = 1.03  # The mean step over the usual one, from which the difference matters.
_MOST_BARE_LAUNCHES = 1 << 24  # Between two ops.


def why_no_gaps(trace: Trace, graph: Graph) -> str | None:
    baseline = trace.baseline
    if baseline is None or not baseline.has_timeline:
        return "no profile shows when the original's ops ran; `etreplay record` takes one"
    if not baseline.profiled_steps:
        return "the trace observer slowed the original's host; `etreplay record` profiles without it"
    if graph.left_out:
        return "--ops or --skip left out a part of the step"
    if sum(op.node.timing is not None for op in graph.ops) < _LEAST_LINKED * len(graph.ops):
        return "too many of the ops are not in the profile; record again"
    if not baseline.launches and any(op.uses_gpu for op in graph.ops):
        return "the profile has no GPU activity, so it cannot tell the host's work from its waiting"
    return None


def gap_notices(trace: Trace, graph: Graph) -> list[Notice]:
    steps, notices = trace.baseline.profiled_steps if trace.baseline else [], []
    if any(step.python_calls for runs in steps for step in runs):
        message = (
            "The profile was taken with `with_stack`, which slows Python down. The original's time includes "
            "that, and the replay takes out an estimate of it. Profile without it for a closer figure."
        )
        notices.append(Notice("python_traced", message))
    if cause := _unevenness(trace, graph):
        which = "the original's usual step"
        if trace.recording and trace.recording.variation:
            which = "that one"
        elif trace.share_like_traced < 0.5:
            which = "that step; for a usual one, record with --warmup one higher"
        notices.append(Notice("uneven_steps", f"{cause} The replay is of {which}."))
    return notices


def _unevenness(trace: Trace, graph: Graph) -> str | None:
    """How some of a GPU loop's steps differ from the others in a way that a replay will not."""
    kinds, has_unknown_wait = original_steps(trace, graph) if _has_syncs(trace) else ([], False)
    recording, advice = (
        trace.recording,
        "`etreplay record` finds a cycle if the script runs five rounds of it.",
    )
    if graph.step_count > 1:
        return None
    if recording and recording.variation and len(graph.steps) == 1:
        return "The original's steps differ, and only one was traced. `record --steps N` traces several."
    if recording and (cycle := recording.cycle):
        if len(kinds) > 1:
            return None
        cause = "It does other work" if cycle.is_profiled else "It was not profiled"
        return (
            f"One step in {cycle.steps} is slower, which adds {cycle.extra_ms:.3g} ms to the mean. {cause}."
        )
    if has_unknown_wait:
        return f"The original waits for the GPU in only some steps, and how often is not known. {advice}"
    times_ms = recording.step_ms if recording and "cuda" in recording.environment else []
    if (
        times_ms
        and median(times_ms) <= _UNEVEN * min(times_ms)
        and fmean(times_ms) > _UNEVEN * median(times_ms)
    ):
        return f"The original's steps are steady, but one took {max(times_ms):.4g} ms. {advice}"
    return None


def waiting_ops(graph: Graph) -> set[int]:
    """The ids of the ops before which the host waits for a collective, and END if it does so at the end."""
    waiting = {op.id for op in graph.ops if op.waits} | ({END} if graph.final_waits else set())
    following = [op.id for op in graph.ops[1:]] + [END]
    for op, after in zip(graph.ops, following, strict=False):
        if op.collective and not op.collective.is_async:
            waiting.add(after)
    return waiting


class OriginalSteps(NamedTuple):
    """The gaps by node id, for each time that the step was profiled."""

    kinds: list[list[dict[int, Gap]]]  # The usual steps, and then those that wait once in a known cycle.
    has_unknown_wait: bool  # Some steps waited otherwise, but the cycle is not known.


def original_steps(trace: Trace, graph: Graph) -> OriginalSteps:
    samples = _original_gaps(trace, graph)
    patterns = [tuple((op, wait.scope) for op, gap in each.items() for wait in gap.waits) for each in samples]
    counts = Counter(patterns)
    ranked = sorted(counts, key=lambda pattern: (-counts[pattern], len(pattern)))
    has_cycle = bool(trace.recording and trace.recording.cycle and trace.recording.cycle.is_profiled)
    kinds = []
    for pattern in ranked[: 2 if has_cycle and trace.share_like_traced == 1 else 1]:
        alike = [each for each, own in zip(samples, patterns, strict=True) if own == pattern]
        # The first step cannot show a wait for an event that is older than the profile.
        has_events = any(scope == "event" for _, scope in pattern)
        kinds.append([each for each in alike if not has_events or each is not samples[0]] or alike)
    usual = set(ranked[0])
    return OriginalSteps(kinds, not has_cycle and any(set(pattern) != usual for pattern in patterns[1:]))


def ops_after_waits(trace: Trace, graph: Graph) -> list[int]:
    """The ids of the ops before which the host usually waited for the GPU, other than within an op."""
    if why_no_gaps(trace, graph) or not _has_syncs(trace):
        return []
    gaps = original_steps(trace, graph).kinds[0][0]
    waited = (op for op, gap in gaps.items() if op != END and any(wait.inside is None for wait in gap.waits))
    return sorted(op if op > 0 else op_before(op) + 1 for op in waited)


def _has_syncs(trace: Trace) -> bool:
    return bool(trace.baseline and trace.baseline.profiled_steps and find_syncs(trace.baseline.events))


def _original_gaps(trace: Trace, graph: Graph) -> list[dict[int, Gap]]:
    assert trace.baseline is not None
    steps, waiting, host = trace.baseline.profiled_steps, waiting_ops(graph), HostWaits(trace.baseline.events)
    waited = bool(trace.recording and trace.recording.waited)
    samples: list[dict[int, Gap]] = [{} for _ in range(max(map(len, steps)))]
    for number, sample in enumerate(samples):
        parts: list[dict[int, Gap]] = []
        for runs in steps:
            step = runs[number % len(runs)]
            syncs = host.syncs_within((min(step.starts_us), max(step.ends_us)), waited) if step.nodes else []
            parts += filter(None, [_gaps(step, host, syncs, graph, waiting)])
        sample.update(in_a_row(parts))
    return samples


def profiled_work(trace: Trace, graph: Graph) -> dict[int, Interval]:
    """When the host was in each op and bare launch, in the profiled step whose kernels the nodes have."""
    assert trace.baseline is not None
    host, found = HostWaits(trace.baseline.events), dict[int, Interval]()
    starts_us = {op.id: op.node.timing.start_us for op in graph.ops if op.node.timing}
    for runs in trace.baseline.profiled_steps:
        step = max(
            runs,
            key=lambda run: sum(
                starts_us.get(n) == us for n, us in zip(run.nodes, run.starts_us, strict=True)
            ),
        )
        spans = step.spans()
        if own := {op.id: spans[op.id] for op in graph.ops if op.id in spans}:
            found |= _with_bare_launches(own, host, *_selection(step, spans, host, graph))
    return found


def op_before(bare_launch: int) -> int:
    """The id of the op that it follows, or 0."""
    return (END - 1 - bare_launch) // _MOST_BARE_LAUNCHES


def _with_bare_launches(
    ops: dict[int, Interval], host: HostWaits, bounds: Interval, left_out: list[Interval]
) -> dict[int, Interval]:
    """A launch outside all ops, as of a graph, gets an id below END that is the same in every step."""
    covered = Intervals([*ops.values(), *left_out])
    bare = deque(
        call[1:3]
        for call in host.launching
        if bounds[0] <= call.start_us <= bounds[1] and not covered.holds(call.start_us)
    )
    found, previous = {}, 0
    for op, interval in (*ops.items(), (END, (inf, inf))):
        ids = count(END - 1 - previous * _MOST_BARE_LAUNCHES, -1)
        while bare and bare[0] < interval:
            found[next(ids)] = bare.popleft()
        found[previous := op] = interval
    del found[END]
    return found


def _selection(
    step: ProfiledStep, spans: dict[int, Interval], host: HostWaits, graph: Graph
) -> tuple[Interval, list[Interval]]:
    """Its bounds, and the stretches within them that are no part of it."""
    labels = [label.id for label in graph.spans]
    if graph.step is None and graph.subgraph is None:
        labels = [
            node for node, name in zip(step.nodes, step.names, strict=True) if name.startswith(STEP_LABEL)
        ]
    selected = sorted(spans[label] for label in labels if label in spans)
    for stretch in graph.stretches:
        if linked := [spans[node.id] for node in stretch if node.id in spans]:
            selected.append((linked[0][0], linked[-1][1]))
    every = [*selected, *(spans[op.id] for op in graph.ops if op.id in spans)]
    if graph.step is None and graph.subgraph is None:  # Its launches may lie outside all its ops.
        every += [(min(step.starts_us), max(step.ends_us))] * bool(graph.missing)
        every += [call[1:3] for call in host.launching if graph.missing and graph.inferred_dataflow]
    bounds = min(start for start, _ in every), max(end for _, end in every)
    return bounds, [(end, start) for (_, end), (start, _) in pairwise(selected) if end < start]


def _gaps(
    step: ProfiledStep, host: HostWaits, syncs: list[Sync], graph: Graph, waiting: set[int]
) -> dict[int, Gap]:
    spans = step.spans()
    if not (ops := {op.id: spans[op.id] for op in graph.ops if op.id in spans}):
        return {}
    bounds, left_out = _selection(step, spans, host, graph)
    ops = _with_bare_launches(ops, host, bounds, left_out)
    # Fused kernels leave no node, but they are no work of the host's.
    fused = [
        spans[each.node] for each in graph.missing if each.name == COMPILED_REGION and each.node in spans
    ]
    # A replay launches its own graphs, and the rest of the time under such a label is the recorder's.
    launches = step.calls_named(GRAPH_LABEL) if any(op.node.attr("graph") for op in graph.ops) else []
    gaps = measure_gaps(step, host, syncs, ops, bounds, waiting, [*left_out, *fused, *launches])
    for op, following in pairwise(graph.ops):
        if op.id in spans or following.id not in gaps or graph.step_of(op.id) != graph.step_of(following.id):
            continue
        # Its time lies in the next gap, unless it would have waited there: then it did not run in this step.
        if (waits := gaps[following.id].waits) or not synchronised(op):
            gaps[following.id] = Gap(0.0, 0.0, 0.0, waits=waits, elapsed_us=gaps[following.id].elapsed_us)
    return gaps
