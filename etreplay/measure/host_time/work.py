"""The original's host work: what its profile shows between ops, less what the replay's profile shows there.

That difference takes out the profiler's cost, and the calls and frees that a replay pays for anyway.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from etreplay.core.collector import collector_paused
from etreplay.core.yardstick import Settled
from etreplay.graph.autograd import autograd_nodes, ops_with_hooks
from etreplay.graph.model import Graph
from etreplay.measure.host_time.gaps import END, Gap, Wait
from etreplay.measure.host_time.original import original_steps, waiting_ops
from etreplay.measure.host_time.own import Costs, own_gaps
from etreplay.measure.host_time.spend import HostWork
from etreplay.measure.host_time.unprofiled import (
    Gaps,
    can_measure,
    host_us,
    settled_step,
    share_left,
    warmest,
)
from etreplay.measure.loop import Loop
from etreplay.measure.peers import Peers
from etreplay.program.instructions import CALL, Instruction
from etreplay.program.model import Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize, time_once
from etreplay.trace.model import Trace

# The replay is profiled for as many steps as these allow, and at least for one.
_MOST_PROFILED_STEPS, _PROFILED_MS, _PROFILED_OPS = 3, 2000.0, 6000
_SETTLING_S = 0.25  # It then runs unprofiled for so long.

_NO_GAP = Gap(0.0, 0.0, 0.0)
_LONG_US = 200.0  # A longer gap may be a sleep or a read, which a faster host would not shorten.
_FEW_ELEMENTS = 32_768  # torch does not think so little work worth a second thread.
_NEGLIGIBLE_ELEMENTS = 512  # An op on so few takes as long as it did at another size.
_DOUBT = 4  # A few small ops say little of the host's speed: it is as if so many more showed no difference.
_MOST_SLOWDOWN = 4.0  # An op that differs by more was interrupted.


class StepsWork(NamedTuple):
    kinds: list[list[HostWork]]  # For the usual step, and for any that waits every few steps.
    yardstick_us: float  # The host's speed for which it holds.
    fixed_us: float  # Its part in long gaps, which does not change with that speed.

    def stretch(self, yardstick_us: float) -> float:
        """How many times longer the work takes on a host of that speed."""
        busy_share = 1 - self.fixed_us / max(sum(each.us for each in self.kinds[0]), self.fixed_us, 1.0)
        return 1 + busy_share * (yardstick_us / self.yardstick_us - 1)


@collector_paused()
def measure_host_work(trace: Trace, graph: Graph, eager: Program, inputs: Inputs, peers: Peers) -> StepsWork:
    """The original's host work. It is found against eager mode, which makes the same calls."""
    assert trace.baseline is not None
    devices = eager.placement.devices

    def prepare() -> None:
        inputs.restore()
        synchronize(devices)
        peers.start_together()

    def run(function: Callable) -> None:
        function(inputs.tensors)

    step = partial(run, eager.code.function)
    prepare()
    step_ms = time_once(step, devices)
    affordable = min(_PROFILED_MS / max(step_ms, 1e-3), _PROFILED_OPS / max(len(graph.ops), 1))
    [steps] = peers.combine([max(1, min(int(affordable), _MOST_PROFILED_STEPS))], "min")
    kinds = original_steps(trace, graph).kinds
    own, costs = own_gaps(eager, run, prepare, int(steps), waiting_ops(graph), trace.baseline.has_shapes)
    small = small_ops(eager, is_resized=not trace.knows.own_run)
    settled, theirs = settled_step(trace, graph, kinds[0]), warmest(kinds[0])
    [on_all_ranks] = peers.combine([bool(settled and can_measure(theirs, small, settled.step_ms))], "min")
    if settled and on_all_ranks:
        ours = Loop(eager, inputs, peers).settled(step, _SETTLING_S)
        work = measured_host_work(small, theirs, settled, warmest(own), ours)
    else:
        nodes, hooked = autograd_nodes(graph), ops_with_hooks(graph)
        found = [host_work(small, nodes, hooked, each, own, costs) for each in kinds]
        work = StepsWork(found, costs.yardstick_us, sum(each.us for each in found[0] if each.us > _LONG_US))
    return without_credit(work, {op.id for op in graph.ops if op.node.attr("graph")})


def without_credit(work: StepsWork, in_graphs: set[int]) -> StepsWork:
    """The original's host never called the ops of its CUDA graphs, so the cost of those calls stays."""
    kinds = [
        [each._replace(us=0.0) if each.node in in_graphs else each for each in own] for own in work.kinds
    ]
    return work._replace(kinds=kinds)


def small_ops(program: Program, is_resized: bool) -> set[int]:
    """The ids of the ops with next to no work. Their time is the host's, so it shows the host's speed."""
    most = _NEGLIGIBLE_ELEMENTS if is_resized else _FEW_ELEMENTS
    calls = (each for each in program.instructions if each.role == CALL)
    return {each.op.id for each in calls if _is_small(each, program, most)}


def measured_host_work(
    small: set[int], original: Gaps, theirs: Settled, replay: Gaps, ours: Settled
) -> StepsWork:
    """The host's work before each op, where both sides have been timed with the profiler and without.

    It includes what a small op took beyond the bare call, as for autograd, hooks or colder caches.
    """
    factor = share_left(original, small, theirs.step_ms) * ours.yardstick_us / theirs.yardstick_us
    own_factor = min(max(share_left(replay, small, ours.step_ms), 0.0), 1.0)
    work = []
    for node in sorted(original, key=lambda node: node == END):
        gap, is_small = original[node], node in small
        time_us = host_us(gap, is_small, factor) - host_us(replay.get(node, _NO_GAP), is_small, own_factor)
        work.append(_work(node, time_us, gap, factor if gap.before_us <= _LONG_US else 1.0))
    return StepsWork([work], ours.yardstick_us, sum(host_us(gap, False, 0.0) for gap in original.values()))


def host_work(
    small: set[int],
    autograd_counts: Mapping[int, int],
    hooked: set[int],
    original: Sequence[Gaps],
    replay: Sequence[Gaps],
    costs: Costs,
) -> list[HostWork]:
    """The host's work before each op, in the original's step with the median total.

    `autograd_counts` has the nodes that each op adds to autograd's graph. `small`
    and `hooked` are from `small_ops` and `ops_with_hooks`. The two sides have each profiled step's gaps.
    """
    autograd_us = {op: count * costs.autograd_us for op, count in autograd_counts.items()} | {END: 0.0}
    own = {node: _typical([step[node] for step in replay if node in step]) for node in replay[0]}
    # A replay has no autograd, so its ops would otherwise suggest a faster host.
    own = {node: gap._replace(op_us=gap.op_us + autograd_us.get(node, 0.0)) for node, gap in own.items()}
    steps = []
    for gaps in original:
        nodes = sorted(gaps, key=lambda node: node == END)
        slowdown, inside_us = _slowdown(gaps, own, small - hooked), defaultdict(float, autograd_us)
        for node in small & hooked & gaps.keys() & own.keys():  # What they took longer went to the hooks.
            inside_us[node] += min(max(gaps[node].op_us / slowdown - own[node].op_us, 0.0), _LONG_US)
        work = (_beyond(node, gaps[node], own.get(node), slowdown, costs.label_us) for node in nodes)
        steps.append([each._replace(us=each.us + inside_us[each.node]) for each in work])
    return sorted(steps, key=lambda step: sum(each.us for each in step))[(len(steps) - 1) // 2]


def _typical(gaps: list[Gap]) -> Gap:
    before, labels, inside = zip(*((gap.before_us, gap.labels, gap.op_us) for gap in gaps), strict=True)
    return Gap(median(before), median(labels), median(inside))


def _beyond(node: int, theirs: Gap, ours: Gap | None, slowdown: float, label_us: float) -> HostWork:
    ours, scale = ours or _NO_GAP, 1 / slowdown if theirs.before_us <= _LONG_US else 1.0
    time_us = theirs.before_us * scale - ours.before_us - label_us * (theirs.labels - ours.labels)
    return _work(node, time_us, theirs, scale)


def _work(node: int, time_us: float, theirs: Gap, scale: float) -> HostWork:
    waits, profiled_us = _scaled(theirs.waits, scale), theirs.before_us + theirs.runtime_us
    return HostWork(node, time_us, theirs.loading_us, theirs.optimizer_us, waits, profiled_us)


def _scaled(waits: tuple[Wait, ...], factor: float) -> tuple[Wait, ...]:
    return tuple(wait._replace(after_us=wait.after_us * factor) for wait in waits)


def _is_small(call: Instruction, program: Program, most_elements: int) -> bool:
    """Whether the call's time is all the host's: it is a view, launches a kernel, or has next to no work."""
    if call.has_no_effect or (call.returns_only_aliases and not call.writes):
        return True
    if not program.placement.as_recorded or call.op.id in program.substituted:
        return False
    return sum(var.ref.numel for var in (*call.reads, *call.defines) if not var.on_gpu) <= most_elements


def _slowdown(original: Gaps, replay: Gaps, small: set[int]) -> float:
    """How many times slower the original's host ran than this one does."""
    pairs = ((original[op].op_us, replay[op].op_us) for op in small & original.keys() & replay.keys())
    times = [
        (theirs, ours)
        for theirs, ours in pairs
        if 0 < ours < _LONG_US and 1 / _MOST_SLOWDOWN < theirs / ours < _MOST_SLOWDOWN
    ]
    if not times:
        return 1.0
    theirs_us, ours_us = map(sum, zip(*times, strict=True))
    return (theirs_us / ours_us) ** (len(times) / (len(times) + _DOUBT))
