"""The original's times for a shared copy: counted from the start of the trace, and with the copy's names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from etreplay.core.recorded import Kernel, Timing
from etreplay.trace.events import Events, HostCall, ProfiledStep, RuntimeCall, StepBounds
from etreplay.trace.model import PARAM_COMMS, Baseline, Launch, Node, Trace, Untraced
from etreplay.transforms.share.names import Names, is_operator

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z][A-Za-z0-9_]{1,80}")


def copy_times(trace: Trace, baseline: Baseline, copies: dict[Node, Node], names: Names) -> Baseline:
    """Gives the copied nodes their timings too. A profile's clock tells the date, or the machine's uptime."""
    timings = [
        *(node.timing for node in trace.nodes if node.timing),
        *(each.timing for each in baseline.untraced),
    ]
    events = baseline.events
    launching = (*timings, *baseline.launches, *events.runtime)
    kernels = {*events.unlaunched, *(kernel for each in launching for kernel in each.kernels)}  # type: ignore[attr-defined]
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

    # A thread's number is that of its process, or near it.
    threads = {thread: number for number, thread in enumerate(sorted(_threads(events)), start=1)}

    def runtime_call(each: RuntimeCall) -> RuntimeCall:
        is_plain = _RUNTIME_CALL.fullmatch(each.name)
        # Only whether one of gloo's spans is on the caller's thread matters here, and which share a worker.
        workers = (
            None if one.thread in (None, each.thread) else -1 - (kernel(one).thread or 0)
            for one in each.kernels
        )
        channels = (
            one._replace(group=one.group and names.stand_in("group", one.group)) for one in each.channels
        )
        return RuntimeCall(
            each.name if is_plain else call_name(each.name),
            at(each.start_us),
            at(each.end_us),
            threads[each.thread],
            tuple(
                kernel(one)._replace(thread=worker) for one, worker in zip(each.kernels, workers, strict=True)
            ),
            each.node,
            tuple(map(call_name, each.within)),
            tuple(channels),
            each.is_lost,
        )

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
        Events(
            [
                HostCall(call_name(name), at(start_us), at(end_us), threads[thread], is_op, node, shapes)
                for name, start_us, end_us, thread, is_op, node, shapes in events.calls
            ],
            list(map(runtime_call, events.runtime)),
            list(map(kernel, events.unlaunched)),
            [(at(start_us), at(end_us)) for start_us, end_us in events.stalls],
            [StepBounds(number, at(start_us), at(end_us)) for number, start_us, end_us in events.steps],
        ),
        accelerator=baseline.accelerator,
    )


def operators_kernels(trace: Trace) -> set[str]:
    """The names of the GPU kernels that operators launched, with which a replay compares its own."""
    timings = (
        node.timing for node in trace.nodes if node.timing and (is_operator(node) or node.name == PARAM_COMMS)
    )
    return {kernel.name for each in timings for kernel in each.kernels if kernel.stream is not None}


def _threads(events: Events) -> set[int]:
    return {each.thread for each in events.calls} | {each.thread for each in events.runtime}


def _starts(baseline: Baseline, timings: list[Timing], kernels: set[Kernel]) -> Iterator[float]:
    yield from (each.start_us for each in timings)
    yield from (each.start_us for each in kernels)
    yield from (each.at_us for each in baseline.launches)
    yield from (each.start_us for each in baseline.events.calls[:1])
    yield from (each.start_us for each in baseline.events.runtime[:1])
    for steps in baseline.profiled_steps:
        yield from (min(each.starts_us, default=0.0) for each in steps)


def _step(step: ProfiledStep, at: Callable[[float], float], call_name: Callable[[str], str]) -> ProfiledStep:
    return ProfiledStep(
        step.nodes,
        list(map(call_name, step.names)),
        list(map(at, step.starts_us)),
        list(map(at, step.ends_us)),
        [(at(start), at(end)) for start, end in step.untraced],
        list(map(at, step.python_calls)),
    )
