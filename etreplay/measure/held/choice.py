"""Which work is held: what --hold names, a lone rank's collectives, and on like hardware what cannot run."""

import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from etreplay.core.errors import InputError
from etreplay.core.host import DEVICE_TYPE, are_different_devices
from etreplay.core.options import Options
from etreplay.core.text import excerpt, first_few
from etreplay.graph.model import WAIT, Graph, Op
from etreplay.graph.original_costs import op_costs
from etreplay.measure.host_time.original import why_no_gaps
from etreplay.operators.traits import C10D
from etreplay.program.placement import Placement
from etreplay.results.model import HELD_BY_REQUEST
from etreplay.runtime.machine import environment
from etreplay.trace.model import Node, Trace


class Globs:
    def __init__(self, globs: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(map(translate, globs)) or "(?!)", re.IGNORECASE)

    def fit(self, names: Iterable[str]) -> bool:
        return any(map(self._pattern.match, names))

    def fit_op(self, op: Op) -> bool:
        """By its name, that of an op around it, or that of one of its kernels."""
        return self.fit([op.name, *_ops_around(op.node), *(kernel.name for kernel in op.kernels)])


def asked_for(graph: Graph, options: Options) -> dict[int, str]:
    """The ops that --hold names, with that as the reason not to run them."""
    globs = Globs(options.hold)
    return (
        {op.id: HELD_BY_REQUEST for op in graph.ops if op.kind != WAIT and globs.fit_op(op)}
        if options.hold
        else {}
    )


def check_request(
    trace: Trace, graph: Graph, options: Options, anywhere: Callable[[list[float]], list[float]]
) -> bool:
    """Whether the job's collectives are to be held. Raises InputError for what cannot be held as asked.

    `anywhere` gives the largest of each number over the ranks.
    """
    if not (options.hold or options.network):
        return False
    if (reason := why_no_gaps(trace, graph)) and not options.dry_run:
        flag = "--hold" if options.hold else "--network"
        raise InputError(f"{graph.path}: {flag} is for a whole step, which cannot be timed: {reason}.")
    if options.network and not any(
        len(op.collective.groups[0].ranks) > 1 for op in graph.ops if op.collective
    ):
        raise InputError(
            f"{graph.path}: --network has nothing to time: the step has no collective, or the file does not "
            "say which ranks took part. Leave it out."
        )
    missing = [each.name for each in graph.missing]
    missing += [kernel.name for each in graph.missing if each.timing for kernel in each.timing.kernels]
    each_glob = [Globs([glob]) for glob in options.hold]
    fitting = [globs.fit(missing) or any(map(globs.fit_op, graph.ops)) for globs in each_glob]
    asked = asked_for(graph, options)
    calls = [op.id in asked for op in graph.ops if op.collective]
    some_held, some_run, *fits = anywhere([any(calls), not all(calls), *fitting])
    for glob in (glob for glob, fit in zip(options.hold, fits, strict=True) if not fit):
        some = first_few(list(dict.fromkeys(excerpt(each.name) for each in op_costs(graph))), 4)
        raise InputError(
            f"{graph.path}: --hold {excerpt(glob)} matches no op or kernel of the step, such as {some}."
        )
    if some_held and some_run and options.rank is None and graph.world_size > 1:
        raise InputError(
            f"{graph.path}: --hold matches only some of the job's collectives, which could hang it. "
            f"Hold all of them with --hold '{C10D}*', or replay one rank with --rank N."
        )
    return bool(some_held)


def is_like_hardware(trace: Trace, placement: Placement) -> bool:
    """Whether the original is known to have had this model of device, and on a CPU as many threads."""
    saved, here = trace.recording.environment if trace.recording else {}, environment(placement.target)
    name = saved.get("device") or (trace.baseline and trace.baseline.device)
    if not (isinstance(name, str) and name and placement.as_recorded and trace.knows.own_run):
        return False
    if DEVICE_TYPE.fullmatch(name) or are_different_devices(name, here["device"]):
        return False
    return placement.target.type != "cpu" or saved.get("threads") == here["threads"]


def _ops_around(node: Node) -> Iterable[str]:
    outer = node.parent
    while outer is not None:
        if outer.schema:
            yield outer.name
        outer = outer.parent
