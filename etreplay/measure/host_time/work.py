"""Working out the original's host work, which takes a profile of the replay."""

from collections.abc import Callable
from functools import partial

from etreplay.core.collector import collector_paused
from etreplay.graph.model import Graph
from etreplay.measure.host_time.corrections import (
    host_work,
    rough_host_work,
    small_ops,
    without_python_tracing,
)
from etreplay.measure.host_time.original import autograd_nodes, ops_with_hooks, original_steps, waiting_ops
from etreplay.measure.host_time.own import own_gaps
from etreplay.measure.host_time.spend import HostWork, spend_host_time
from etreplay.measure.peers import Peers
from etreplay.program.codegen import generate
from etreplay.program.model import Program
from etreplay.program.passes import MODES, run_passes
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize, time_once
from etreplay.trace.model import Trace

# The replay is profiled for as many steps as these allow, and at least for one.
_MOST_PROFILED_STEPS, _PROFILED_MS, _PROFILED_OPS = 3, 2000.0, 6000

# That of the usual step, and then that of the step which waits once in a cycle, if there is one.
StepsWork = list[list[HostWork]]


def measure_host_work(
    trace: Trace, graph: Graph, lowered: Program, inputs: Inputs, peers: Peers
) -> StepsWork:
    """The original's host work. It is found against eager mode, which makes the same calls."""
    assert trace.baseline is not None
    eager, devices = run_passes(lowered, MODES["eager"]), lowered.placement.devices

    def prepare() -> None:
        inputs.restore()
        synchronize(devices)
        peers.start_together()

    def run(function: Callable) -> None:
        function(inputs.tensors)

    prepare()
    step_ms = time_once(partial(run, generate(eager).function), devices)
    affordable = min(_PROFILED_MS / max(step_ms, 1e-3), _PROFILED_OPS / max(len(graph.ops), 1))
    [steps] = peers.combine([max(1, min(int(affordable), _MOST_PROFILED_STEPS))], "min")
    with collector_paused():
        kinds = [without_python_tracing(each, eager.on_gpu) for each in original_steps(trace, graph).kinds]
        paused = spend_host_time(eager, rough_host_work([op.id for op in graph.ops], kinds[0]))
        own, costs = own_gaps(paused, run, prepare, int(steps), waiting_ops(graph), trace.baseline.has_shapes)
        small, nodes = small_ops(eager, is_resized=not trace.knows.own_run), autograd_nodes(graph)
        return [host_work(small, nodes, ops_with_hooks(graph), each, own, costs) for each in kinds]
