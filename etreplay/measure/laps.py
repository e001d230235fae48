"""The parts of a replay that are reported apart: its several steps, and the tokens of a generation."""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import fmean, median

from etreplay.core.recorded import CALL_LABEL
from etreplay.graph.model import Graph
from etreplay.operators import traits
from etreplay.results.model import Generation, OpRow, Result, StepKind, StepTime, WholeStep
from etreplay.trace.model import Trace

_LEAST_TOKENS = 2


def lap_starts(graph: Graph) -> list[int]:
    """The ids of the ops at which a later step begins, or the work on a step's second token."""
    steps = [int(start) for start in list(graph.chosen.values())[1:]]
    return sorted([*steps, *(own[1] for own in _token_starts(graph))])


def add_steps(result: Result, trace: Trace, graph: Graph, laps_ms: list[float] | None = None) -> None:
    """`laps_ms` are the replay's times between `lap_starts`. Only their proportions count."""
    step_ms = laps_ms
    if tokens := _token_starts(graph):
        result.generation = _generation(trace, graph, tokens, result.original.step_ms, laps_ms)
        step_ms = laps_ms and [first + rest for first, rest in zip(laps_ms[::2], laps_ms[1::2], strict=True)]
    if graph.step_count == 1:
        return
    rows: dict[int | None, list[OpRow]] = defaultdict(list)
    for row in result.ops:
        rows[row.step].append(row)
    alike: dict[object, list[int]] = defaultdict(list)
    for at, number in enumerate(graph.chosen):
        alike[tuple((row.name, row.shapes) for row in rows[number])].append(at)
    numbers, original_ms = list(graph.chosen), _original_ms(trace, graph)
    for places in alike.values():
        own = rows[numbers[places[0]]]
        kind = StepKind([numbers[at] for at in places], len(own), sum(row.flops or 0 for row in own))
        kind.replay_ms, kind.original_ms = (
            fmean(times[at] for at in places) if times else None for times in (step_ms, original_ms)
        )
        kind.peak_bytes = (
            max((row.live_bytes or 0 for at in places for row in rows[numbers[at]]), default=0) or None
        )
        result.kinds.append(kind)


def per_step(result: Result, count: int) -> None:
    """From the figures of so many steps in a row to those of the mean step."""
    times: list[StepTime | WholeStep | None] = [result.step, result.whole_step]
    for step in filter(None, times):
        step.samples_ms = [[ms / count for ms in repeat] for repeat in step.samples_ms]
        step.page_faults = step.page_faults and step.page_faults // count
        for name, value in vars(step).items():
            if name.endswith("_ms") and isinstance(value, float):
                setattr(step, name, value / count)


def _original_ms(trace: Trace, graph: Graph) -> list[float] | None:
    """Of each step. A recording timed other steps than it traced, so only a cycle tells."""
    if recording := trace.recording:
        is_cycle = (
            recording.variation and recording.variation.period == graph.step_count and recording.step_ms
        )
        count = graph.step_count
        return [median(recording.step_ms[at::count]) for at in range(count)] if is_cycle else None
    events = trace.baseline.events if trace.baseline else None
    if not (events and trace.knows.own_run):
        return None
    reached = {n: [max(us, events.busy_until(us)) for us in bounds] for n, *bounds in events.steps}
    return (
        [(reached[n][1] - reached[n][0]) / 1e3 for n in graph.chosen]
        if reached.keys() >= graph.chosen.keys()
        else None
    )


def _token_starts(graph: Graph) -> list[list[int]]:
    """If each step calls a language model again and again: for each step, the first op of each call."""
    starts: dict[int | None, dict[str, int]] = defaultdict(dict)
    for op in graph.ops:
        if op.context.phase == "backward":
            return []
        for label in filter(CALL_LABEL.fullmatch, op.context.scope):
            starts[graph.step_of(op.id)].setdefault(label, op.id)
    if len(starts) < graph.step_count or not any(traits.LOOKS_UP_ROWS in op.name for op in graph.ops):
        return []
    # An encoder's one call is a part of the first token's time.
    [(model, _)] = Counter(label.rpartition("#")[0] for own in starts.values() for label in own).most_common(
        1
    )
    found = [[id for label, id in own.items() if label.startswith(f"{model}#")] for own in starts.values()]
    return found if min(map(len, found)) >= _LEAST_TOKENS else []


def _generation(
    trace: Trace,
    graph: Graph,
    tokens: list[list[int]],
    original_ms: float | None,
    laps_ms: list[float] | None,
) -> Generation:
    found = Generation(fmean(map(len, tokens)))
    if laps_ms:
        found.first_ms, found.next_ms = fmean(laps_ms[::2]), fmean(laps_ms[1::2]) / (found.tokens - 1)
    if original_ms and (share := _first_tokens_share(trace, graph, tokens)):
        found.original_first_ms = original_ms * share
        found.original_next_ms = original_ms * (1 - share) / (found.tokens - 1)
    return found


def _first_tokens_share(trace: Trace, graph: Graph, tokens: list[list[int]]) -> float | None:
    """Of the profiled original's steps."""
    timed = [(op.id, op.timing) for op in graph.ops if op.timing]
    labels = [label.timing for label in graph.spans if label.timing]
    if not (trace.baseline and graph.has_timeline and len(labels) == len(tokens) and timed):
        return None
    laps_us = []
    for label, own in zip(labels, tokens, strict=True):
        last_of_first = timed[max(bisect_left(timed, own[1], key=lambda pair: pair[0]) - 1, 0)][1]
        moments_us = (
            label.start_us,
            last_of_first.start_us + last_of_first.host_us,
            label.start_us + label.host_us,
        )
        reached_us = [max(us, trace.baseline.events.busy_until(us)) for us in moments_us]
        laps_us += [later - earlier for earlier, later in pairwise(reached_us)]
    return sum(laps_us[::2]) / sum(laps_us) if min(laps_us) > 0 else None
