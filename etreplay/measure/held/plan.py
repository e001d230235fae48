"""The times of held work, and what it waits for and holds up, as the original's timeline has them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from operator import attrgetter

from etreplay.core.intervals import Interval, Intervals
from etreplay.core.options import Options
from etreplay.core.recorded import JITTER_US, Kernel, is_transfer
from etreplay.graph.model import Graph, Op
from etreplay.measure.held.choice import Globs, asked_for, is_like_hardware
from etreplay.measure.held.network import OnNetwork
from etreplay.measure.host_time.original import op_before, profiled_work
from etreplay.operators.resolve import Operator
from etreplay.program.holds import Holds, Transfer
from etreplay.program.instructions import Hold, OpInfo
from etreplay.program.lowering.builder import op_info
from etreplay.program.lowering.lower import STAND_IN_COLLECTIVE
from etreplay.program.model import Program
from etreplay.timeline.build import build_timeline
from etreplay.timeline.model import Span
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.model import Trace

_START = attrgetter("start_us")
_Work = Hold | int  # Or the id of an op that runs.


@dataclass
class Held:
    holds: Holds = field(default_factory=Holds)
    op_us: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # By node id.
    missing_us: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # By position.
    main_us: float = 0.0  # On the busiest stream, or on a CPU.
    other_us: float = 0.0

    def part_of(self, whole_ms: float, ops_ms: float) -> float:
        """Work on other streams may be hidden, so it counts as far as the ops leave the step unexplained."""
        main_ms = min(self.main_us / 1e3, whole_ms)
        return main_ms + min(self.other_us / 1e3, max(whole_ms - main_ms - ops_ms, 0.0))


def plan_holds(
    trace: Trace, graph: Graph, program: Program, options: Options, network: OnNetwork | None
) -> Held:
    """`network` has the collectives' times, if they are not to be the recorded ones."""
    is_like = is_like_hardware(trace, program.placement)
    alone = {node for node, by in program.substituted.items() if by == STAND_IN_COLLECTIVE}
    ops = {*asked_for(graph, options), *alone, *(program.skipped if is_like else ())}
    has_lost = is_like and trace.baseline and any(call.is_lost for call in trace.baseline.events.runtime)
    if not (ops or options.hold or (is_like and graph.missing) or has_lost):
        return Held()
    return _Planner(trace, graph, program, Globs(options.hold), is_like, alone, network).plan(ops)


class _Planner:
    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        program: Program,
        globs: Globs,
        is_like: bool,
        alone: set[int],
        network: OnNetwork | None,
    ) -> None:
        self._trace, self._graph, self._program = trace, graph, program
        self._globs, self._is_like, self._alone, self._network = globs, is_like, alone, network
        self._held, self._items = Held(), list[Hold]()
        self._owners: dict[Span, _Work] = {}
        self._spans: dict[_Work, list[Span]] = defaultdict(list)
        self._rows = {
            kernel.key: at
            for at, each in enumerate(graph.missing)
            if each.timing
            for kernel in each.timing.kernels
        }
        # A replay's graphs have such ops of their own.
        self._graph_starts = {node.id for node in trace.nodes if node.attr("starts_graph")}
        profile = rank_profile(trace)
        self._timeline = build_timeline([profile] if profile else [])
        spans = [span for rank in self._timeline.ranks.values() for span in rank.spans]
        launched = [span for span in spans if span.launch and span.lane.startswith("stream")]
        self._launched = sorted(launched, key=lambda span: (_launch_us(span), span.start_us))
        self._keys = {
            span: key for rank in self._timeline.ranks.values() for key, span in rank.kernels.items()
        }
        self._awaited = {one for span in launched for one, reason in span.after if reason == "event"}
        blocked = [span for span in spans if span.kind == "blocked" and span.name != "another thread"]
        self._not_working = Intervals((span.start_us, span.end_us) for span in blocked)
        self._syncs = sorted((span for span in blocked if span.name != "full launch queue"), key=_START)

    def plan(self, held_ops: set[int]) -> Held:
        graph, intervals = self._graph, profiled_work(self._trace, self._graph)
        bare: dict[int, list[int]] = defaultdict(list)
        for node in (node for node in intervals if node < 0):
            bare[op_before(node)].append(node)
        captured = self._captured_spans()
        for node in bare[0]:
            self._add_bare(node, intervals[node], None)
        for op in graph.ops:
            is_launched = op.id in intervals and not op.node.attr("graph")
            spans = self._launched_in(intervals[op.id]) if is_launched else captured[op.id]
            if op.id in held_ops:
                self._add_op(op, intervals.get(op.id), spans)
            else:
                self._own(op.id, spans)
            for node in bare[op.id]:
                self._add_bare(node, intervals[node], op)
        self._add_host_only_work()
        holds = self._held.holds
        holds.items, holds.follows = sorted(self._items, key=attrgetter("after")), self._follows()
        holds.early_streams = self._early_streams(
            min((start for start, _ in intervals.values()), default=inf)
        )
        self._add_up()
        return self._held

    def _captured_spans(self) -> dict[int, list[Span]]:
        """By op, those of the graphs that were opened. A pause within one goes with the kernel after it."""
        found: dict[int, list[Span]] = defaultdict(list)
        ops = {k.key: op.id for op in self._graph.ops if op.node.attr("graph") for k in op.kernels}
        for before, span in pairwise([None, *self._launched]) if ops else ():
            if span is not None and (node := ops.get(self._keys.get(span, (None, inf)))):
                pause = (
                    [before] if before and before.kind == "unseen" and before.launch is span.launch else []
                )
                found[node] += [*pause, span]
                self._owners.update(dict.fromkeys(found[node], node))
        return found

    def _launched_in(self, interval: Interval) -> list[Span]:
        first = bisect_left(self._launched, interval[0], key=_launch_us)
        spans = self._launched[first : bisect_right(self._launched, interval[1], key=_launch_us)]
        return [span for span in spans if span not in self._owners]

    def _own(self, work: _Work, spans: Sequence[Span]) -> None:
        self._owners.update(dict.fromkeys(spans, work))
        self._spans[work] += spans

    def _add_op(self, op: Op, interval: Interval | None, spans: list[Span]) -> None:
        held, network, given_us = self._held, self._network, None
        if network and op.id in network.transfer_us:
            given_us = network.transfer_us[op.id] + network.waiting_us(op.kernels)
        is_fake = self._trace.has_fake_ranks  # Then its kernels only make up its results.
        if op.id in self._alone and (is_fake or not (spans and self._program.on_gpu)):
            recorded_us = 0.0 if is_fake else sum(kernel.duration_us for kernel in op.kernels)
            time_us = recorded_us if given_us is None else given_us
            if time_us:
                held.holds.transfers[op.id], held.op_us[op.id] = Transfer(_lane_of(op), time_us), time_us
        elif interval:
            held.op_us[op.id] = self._add(op_info(op), op.id, interval, spans, given_us)

    def _add_bare(self, node: int, interval: Interval, previous: Op | None) -> None:
        """A launch that no op made."""
        spans = self._launched_in(interval)
        if not spans or (spans[0].launch and spans[0].launch.node in self._graph_starts):
            return
        rows = [self._rows.get(self._keys.get(span, (None, inf))) for span in spans]
        row = next((each for each in rows if each is not None), None)
        names = [
            *(self._graph.missing[at].name for at in set(rows) if at is not None),
            *(s.name for s in spans),
        ]
        info, after = OpInfo(node, names[0], Operator(names[0], "", ())), previous.id if previous else 0
        if row is None and is_transfer(names[0]) and previous and previous.collective:
            # A batch of sends and receives is launched after its ops have returned.
            if previous.id in self._alone and self._network is None:
                self._held.op_us[previous.id] += self._add(info, after, interval, spans, None)
            elif self._network and (last := self._held.holds.transfers.get(previous.id)):
                waiting_us = self._network.waiting_us(self._kernels(spans))
                self._held.holds.transfers[previous.id] = last._replace(time_us=last.time_us + waiting_us)
                self._held.op_us[previous.id] += waiting_us
        elif self._is_like or self._globs.fit(names):
            self._add(info, after, interval, spans, None)
            for span, own in zip(spans, rows, strict=True):
                if (at := row if own is None else own) is not None:
                    self._held.missing_us[at] += span.length_us

    def _kernels(self, spans: list[Span]) -> Iterator[Kernel]:
        for span in spans:
            stream, start_us = self._keys.get(span, (None, inf))
            yield Kernel(span.name, start_us, span.length_us, stream)

    def _add_host_only_work(self) -> None:
        """Fused code on a CPU, and ops that only the profile shows."""
        starts = [(op.timing.start_us, op.id) for op in self._graph.ops if op.timing]
        for at, each in enumerate(self._graph.missing):
            if each.timing and not each.timing.kernels and (self._is_like or self._globs.fit([each.name])):
                begun = bisect_left(starts, (each.timing.start_us,))
                info = OpInfo(0, each.name, Operator(each.name, "", ()))
                self._items.append(Hold(info, starts[begun - 1][1] if begun else 0, each.timing.host_us))
                self._held.missing_us[at] = each.timing.host_us

    def _add(
        self, op: OpInfo, after: int, interval: Interval, spans: list[Span], given_us: float | None
    ) -> float:
        """The holds for one op or launch. Returns the time that they stand for."""
        (reached_us, end_us), program = interval, self._program
        kernels_us = sum(span.length_us for span in spans)
        if not (spans and program.on_gpu):
            hold = Hold(op, after, kernels_us or self._working_us(*interval))
            if program.placement.moves_cpu:
                hold = Hold(op, after, 0.0, stream=0, busy_us=hold.before_us)
            self._items.append(hold)
            return hold.before_us + hold.busy_us
        scale, holds = 1.0 if given_us is None else given_us / (kernels_us or inf), []
        for run in self._runs(spans):
            assert run[0].launch is not None
            # A graph's first kernels start while it is still being launched.
            launched_us = min(max(min(run[0].launch.end_us, run[0].start_us), reached_us), end_us)
            hold = Hold(op, after, self._working_us(reached_us, launched_us), _stream_of(run[0]))
            hold.busy_us = sum(span.length_us * scale + self._latency_us(span) for span in run)
            holds.append((launched_us, hold))
            self._own(hold, run)
            reached_us = launched_us
        holds[-1][1].after_us = self._working_us(reached_us, end_us)
        first, last = (bisect_left(self._syncs, time_us, key=_START) for time_us in interval)
        # An allocator also asks for events, and does not wait for its own op's kernels.
        for sync in (
            each
            for each in self._syncs[first:last]
            if each.name != "event sync" or any(one in spans for one, _ in each.after)
        ):
            begun = [hold for launched_us, hold in holds if launched_us <= sync.end_us + JITTER_US]
            (begun or [holds[0][1]])[-1].blocks = True
        self._items += [hold for _, hold in holds]
        return kernels_us * scale

    def _runs(self, spans: list[Span]) -> list[list[Span]]:
        """The spans of each stream, cut wherever they wait for another stream or hold one up."""
        runs: list[list[Span]] = []
        latest: dict[str, list[Span]] = {}
        for span in spans:
            run = latest.get(span.lane)
            if run is None or run[-1] in self._awaited or any(reason == "event" for _, reason in span.after):
                runs.append(run := [])
                latest[span.lane] = run
            run.append(span)
        return runs

    def _latency_us(self, span: Span) -> float:
        orders = (reason for _, reason in span.after if reason not in ("event", "launch"))
        return self._timeline.delay_us(span, next(orders, "order"))

    def _working_us(self, start_us: float, end_us: float) -> float:
        return end_us - start_us - self._not_working.overlap_us(start_us, end_us)

    def _follows(self) -> dict[_Work, list[_Work]]:
        """The edges with a hold at either end. Those between ops that run follow from their tensors."""
        follows: dict[_Work, dict[_Work, None]] = defaultdict(dict)
        for earlier, later in (*self._recorded_edges(), *self._data_edges()):
            if earlier != later and (isinstance(earlier, Hold) or isinstance(later, Hold)):
                follows[later][earlier] = None
        return {later: list(own) for later, own in follows.items()}

    def _recorded_edges(self) -> Iterator[tuple[_Work, _Work]]:
        for span, work in self._owners.items():
            yield from ((self._owners[earlier], work) for earlier, _ in span.after if earlier in self._owners)

    def _data_edges(self) -> Iterator[tuple[_Work, _Work]]:
        """A profile's dataflow is a guess, so none is taken that the recorded times contradict."""
        works: dict[int, list[_Work]] = defaultdict(list)
        for work in (work for work, spans in self._spans.items() if spans):
            works[work.op.id if isinstance(work, Hold) else work].append(work)
        sources: dict[Op, dict[str, _Work]] = {}  # By lane, the latest work that each op is or passes on.
        for op in self._graph.ops:
            found = [work for earlier in op.after for work in sources.get(earlier, {}).values()]
            found.sort(key=lambda work: self._spans[work][-1].end_us)
            for own in works[op.id][:1]:
                begun_us = self._spans[own][0].start_us + JITTER_US
                yield from ((work, own) for work in found if self._spans[work][-1].end_us <= begun_us)
            sources[op] = {self._spans[work][-1].lane: work for work in works[op.id] or found}

    def _early_streams(self, start_us: float) -> frozenset[int]:
        """Those that began this step while another was still on the last."""
        assert self._trace.baseline is not None
        busy_until_us = self._trace.baseline.events.busy_until(start_us) - JITTER_US
        return frozenset(_stream_of(span) for span in self._owners if span.start_us < busy_until_us)

    def _add_up(self) -> None:
        held, streams = self._held, [*self._program.streams, *(hold.stream for hold in self._items)]
        main = next((each for each in streams if each is not None), None) if self._program.on_gpu else None
        held.holds.main_stream = main
        for hold in self._items:
            time_us = hold.before_us if hold.stream is None else hold.busy_us
            is_main = hold.stream == main and (main is not None or not self._program.on_gpu)
            held.main_us += time_us * is_main
            held.other_us += time_us * (not is_main)
        held.other_us += sum(each.time_us for each in held.holds.transfers.values())


def _launch_us(span: Span) -> float:
    return span.launch.start_us if span.launch else inf


def _stream_of(span: Span) -> int:
    return int(span.lane.removeprefix("stream "))


def _lane_of(op: Op) -> object:
    """A group's calls take turns. gloo has a few workers for them, and any number of messages in flight."""
    assert op.collective is not None
    if op.collective.peer is not None and op.collective.kind in ("send", "recv"):
        return (op.collective.kind, op.collective.peer) if not op.kernels else op.id
    return op.collective.groups[:1], op.kernels[0].thread if op.kernels else None
