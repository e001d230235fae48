"""The original's times for a shared copy: counted from the start of the trace, and with the copy's names."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from etreplay.core.recorded import Kernel, Timing
from etreplay.trace.model import PARAM_COMMS, Baseline, Launch, Node, Trace, Untraced
from etreplay.trace.profiled_step import ProfiledStep
from etreplay.transforms.share.names import Names, is_operator


def copy_times(trace: Trace, baseline: Baseline, copies: dict[Node, Node], names: Names) -> Baseline:
    """Gives the copied nodes their timings too. A profile's clock tells the date, or the machine's uptime."""
    timings = [
        *(node.timing for node in trace.nodes if node.timing),
        *(each.timing for each in baseline.untraced),
    ]
    kernels = {kernel for each in (*timings, *baseline.launches) for kernel in each.kernels}  # type: ignore[attr-defined]
    # A start of zero means that the file gave none.
    origin_us = min((time for time in _starts(baseline, timings, kernels) if time > 0), default=1.0) - 1
    first_thread = min((each.thread for each in kernels if each.thread is not None), default=0)
    renamed, comparable = {node.name: copy.name for node, copy in copies.items()}, operators_kernels(trace)

    def at(time_us: float) -> float:
        return max(time_us - origin_us, 0.0)

    @cache
    def call_name(name: str) -> str:
        return renamed.get(name) or names.label(name)

    @cache
    def kernel(each: Kernel) -> Kernel:
        name = call_name(each.name) if each.stream is None else each.name if each.name in comparable else None
        return each._replace(
            name=name or names.loose_kernel(each.name),
            start_us=at(each.start_us),
            # The distances between gloo's threads tell their groups.
            thread=None if each.thread is None else each.thread - first_thread,
            held_by=tuple((stream, at(start_us)) for stream, start_us in each.held_by),
        )

    def timing(each: Timing) -> Timing:
        return replace(each, start_us=at(each.start_us), kernels=tuple(map(kernel, each.kernels)))

    for node, copy in copies.items():
        copy.timing = node.timing and timing(node.timing)
    return Baseline(
        baseline.source,
        None,
        baseline.device,
        baseline.steps,
        baseline.has_timeline,
        [
            Launch(
                each.node and copies.get(each.node),
                at(each.at_us),
                tuple(map(kernel, each.kernels)),
                each.is_graph,
            )
            for each in baseline.launches
        ],
        [
            Untraced(
                each.node and copies.get(each.node), tuple(map(call_name, each.names)), timing(each.timing)
            )
            for each in baseline.untraced
        ],
        [[_step(each, at, call_name) for each in steps] for steps in baseline.profiled_steps],
        baseline.has_shapes,
        [(at(launched_us), at(done_us)) for launched_us, done_us in baseline.backlog],
        accelerator=baseline.accelerator,
    )


def operators_kernels(trace: Trace) -> set[str]:
    """The names of the GPU kernels that operators launched, with which a replay compares its own."""
    timings = (
        node.timing for node in trace.nodes if node.timing and (is_operator(node) or node.name == PARAM_COMMS)
    )
    return {kernel.name for each in timings for kernel in each.kernels if kernel.stream is not None}


def _starts(baseline: Baseline, timings: list[Timing], kernels: set[Kernel]) -> Iterator[float]:
    yield from (each.start_us for each in timings)
    yield from (each.start_us for each in kernels)
    yield from (each.at_us for each in baseline.launches)
    yield from (time for pair in baseline.backlog for time in pair)
    for steps in baseline.profiled_steps:
        yield from (min(each.starts_us, default=0.0) for each in steps)


def _step(step: ProfiledStep, at: Callable[[float], float], call_name: Callable[[str], str]) -> ProfiledStep:
    return ProfiledStep(
        step.nodes,
        list(map(call_name, step.names)),
        list(map(at, step.starts_us)),
        list(map(at, step.ends_us)),
        [(at(start), at(end)) for start, end in step.other_work],
        [each._replace(end_us=at(each.end_us)) for each in step.syncs],
        [(at(start), at(end)) for start, end in step.transfers],
        list(map(at, step.python_calls)),
        list(map(at, step.launches_us)),
    )
