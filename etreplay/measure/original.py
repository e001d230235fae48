"""The original beside a replay or an inspection: its step, and what its timeline tells."""

from bisect import bisect_right
from collections.abc import Sequence

from etreplay.core.collector import long_lived
from etreplay.core.options import Options
from etreplay.graph.allocations import is_what_was_timed
from etreplay.graph.model import Graph
from etreplay.graph.original_costs import memory_bound_names, step_intervals
from etreplay.results.model import Original, Result
from etreplay.timeline.explain import ChosenStep, explain
from etreplay.timeline.model import RankProfile
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.model import Trace


def original(trace: Trace, graph: Graph) -> Original:
    """The original's time for the selected step, and where that comes from."""
    if not trace.knows.own_run:
        return Original(source="resized")
    found = Original(peak_bytes=graph.memory.peak_bytes if graph.memory else None)
    timings = [op.node.timing for op in graph.ops if op.node.timing]
    if trace.baseline and (timings or not trace.knows.true_dataflow):
        found.source = found.op_source = trace.baseline.source
        found.linked = len(timings) / len(graph.ops) if graph.ops else None
        found.device, found.steps = trace.baseline.device, trace.baseline.steps
        if trace.baseline.has_timeline and (intervals := step_intervals(trace, graph)):
            found.step_ms = found.profiled_step_ms = (
                sum(end - start for start, end in intervals) / 1e3 / graph.step_count
            )
    found.mode = trace.timed_mode if graph.subgraph is None else None
    if trace.recording:
        saved = trace.recording.environment
        found.device = saved["device"] if isinstance(saved.get("device"), str) else found.device
        found.threads = saved["threads"] if type(saved.get("threads")) is int else None
        found.gpu_state = trace.recording.gpu_state
        if (typical_ms := trace.recording.typical_ms) and is_what_was_timed(trace, graph):
            found.step_ms, found.steps = typical_ms, len(trace.recording.step_ms)
            if (cycle := trace.recording.cycle) and trace.share_like_traced == 1:
                found.step_ms, found.cycle_steps = found.step_ms + cycle.extra_ms, cycle.steps
            elif cycle and trace.share_like_traced < 0.5:
                found.step_ms += cycle.steps * cycle.extra_ms
            found.samples_ms = trace.recording.samples_ms
            found.waited = trace.recording.waited
            found.source, found.page_faults = "unprofiled", trace.recording.page_faults
    return found


@long_lived()
def profile_of(trace: Trace, graph: Graph, options: Options, rank: int | None = None) -> RankProfile | None:
    """With the step that the graph stands for, if it is all of one of the profile's."""
    if not (profile := rank_profile(trace, rank)):
        return None
    profile.is_memory_bound = memory_bound_names(graph)
    profile.phases = {op.id: op.context.phase for op in graph.ops if op.context.phase != "forward"}
    timings = [*(op.node.timing for op in graph.ops), *(each.timing for each in graph.missing if each.node)]
    starts_us = sorted(each.start_us for each in timings[: len(graph.ops) or None] if each)
    if graph.subgraph is None and (graph.step is not None or len(graph.steps) < 2):
        profile.chosen_us = starts_us[0] if starts_us else profile.events.steps[0].start_us
        step, profile.chosen_count = profile.chosen_step, graph.step_count
        is_longer = step is not None and starts_us and starts_us[-1] > profile.events.steps[step].end_us
        if step is None or (is_longer and graph.step_count == 1):
            profile.chosen_us = None
        profile.only_chosen = isinstance(options.step, int) and not (
            trace.recording and is_what_was_timed(trace, graph)
        )
    return profile


def set_period(found: Original, chosen: ChosenStep | None) -> None:
    """A whole step is a period, which the timeline gives."""
    if chosen and found.profiled_step_ms is not None:
        found.profiled_step_ms = chosen.period_ms
        found.step_ms = found.step_ms if found.source == "unprofiled" else chosen.period_ms


@long_lived()
def add_timeline(result: Result, profiles: Sequence[RankProfile | None]) -> Result:
    """`result` is that of all these ranks."""
    result.timeline, chosen, warnings = explain([each for each in profiles if each])
    set_period(result.original, max(chosen.values(), key=lambda each: each.period_ms, default=None))
    result.warnings += warnings
    for rank, step in chosen.items() if result.timeline else ():
        rows = sorted((row for row in result.ops if row.rank == rank), key=lambda row: row.node)
        # The nodes inside an op are numbered between its own and the next op's.
        critical = {bisect_right(rows, node, key=lambda row: row.node) - 1 for node in step.critical_nodes}
        for position, row in enumerate(rows):
            row.critical = position in critical
    return result
