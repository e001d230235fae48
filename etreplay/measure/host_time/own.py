"""Profiling the replay as the original was profiled, to see what its own gaps hold."""

import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch.profiler import record_function

from etreplay.core.yardstick import yardstick_us
from etreplay.measure.host_time.gaps import Gap, HostWaits, measure_gaps
from etreplay.program.instructions import CALL, ISSUE, WAIT, Instruction
from etreplay.program.model import Program
from etreplay.runtime.profiling import Call, calls_of, profiling
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.dispatcher import backward
from etreplay.torch_private.recording import mark, set_observed
from etreplay.trace.kineto.events import events_of
from etreplay.trace.kineto.threads import KinetoProfile

_STEP, _MARK = "etreplay#step", "etreplay#mark"
_COST_SAMPLES = 8  # Before the steps that count, and again after them.
_CHAIN_LENGTH = 40
_LONG_STEP = 20_000  # Instructions.


class Costs(NamedTuple):
    label_us: float  # The profiler's, for one label.
    autograd_us: float  # Of making one node of autograd's graph, which happens inside a forward op.
    yardstick_us: float  # The host's speed meanwhile.


def own_gaps(
    program: Program,
    run: Callable[[Callable], object],
    prepare: Callable[[], None],
    steps: int,
    waiting: Collection[int],
    with_shapes: bool,
) -> tuple[list[dict[int, Gap]], Costs]:
    """The gaps of each step by node id, and the costs that were measured around the steps.

    `prepare` comes before each step, and `run` calls a generated function on the inputs.
    """
    # Marks would widen the gaps, so only a first step has them. It tells which calls each instruction makes.
    rounds = [program.clocked_code.calling(partial(mark, _MARK))], [program.code.function] * steps
    costs: list[Costs] = []

    def profiled(rounds: Sequence[list[Callable]], with_shapes: bool) -> KinetoProfile:
        with profiling(program.on_gpu, with_shapes) as profiler:
            # The plain steps follow each other, as the original's did. Other code would leave caches cold.
            for functions in rounds:
                for function in functions:
                    prepare()
                    with record_function(_STEP):
                        run(function)
                    synchronize(program.placement.devices)
                costs.extend(sample_costs() for _ in range(_COST_SAMPLES))
        return calls_of(profiler)

    # The marked step also warms the profiler up. A long step does without that, to halve the memory.
    if len(program.instructions) > _LONG_STEP:
        marked, plain = profiled(rounds[:1], False), profiled(rounds[1:], with_shapes)
        (first,), others = _by_step(marked), _by_step(plain)
    else:
        marked = plain = profiled(rounds, with_shapes)
        first, *others = _by_step(plain)
    owners = _owners(_outermost(first), program)
    unmarked = [owner for owner in owners if owner is not None]
    alike = [(calls, unmarked) for calls in others if len(_outermost(calls)) == len(unmarked)]

    ops, found = list(dict.fromkeys(filter(None, owners))), []
    profile = plain if alike else marked
    host = HostWaits(events_of(profile, {(others[0] if alike else first)[0]: 1}))
    # A substitute may make other calls in each step. The marks then count as labels.
    for calls, ids in alike or [(first, [owner or 0 for owner in owners])]:
        nodes = dict.fromkeys(calls, 0) | dict(zip(_outermost(calls), ids, strict=True))
        bounds = calls[0].start_us, calls[0].end_us
        spans = (step := profile.profiled_step(nodes)).spans()
        timed = {op: spans[op] for op in ops if op in spans}
        found.append(measure_gaps(step, host, host.syncs_within(bounds), timed, bounds, waiting))
    return found, typical_costs(costs)


def _by_step(profile: KinetoProfile) -> list[list[Call]]:
    """Each step's label and calls. gloo's label for a send or receive is no call: it ends with the wait."""
    steps: list[list[Call]] = []
    for call in next(calls for calls in profile.threads if any(call.name == _STEP for call in calls)):
        if call.name == _STEP:
            steps.append([call])
        elif steps and call.start_us < steps[-1][0].end_us and not call.name.startswith("gloo:"):
            steps[-1].append(call)
    return steps


def _outermost(step: list[Call]) -> list[Call]:
    calls: list[Call] = []
    for call in step[1:]:
        if not calls or call.start_us >= calls[-1].end_us:
            calls.append(call)
    return calls


def _owners(marked: list[Call], program: Program) -> list[int | None]:
    """For each call, the id of its op: 0 for what the replay adds, and None for a mark."""
    ids = iter([*(each.op.id if _is_recorded(each) else 0 for each in program.instructions), 0])
    owners: list[int | None] = []
    current = 0
    for call in marked:
        if call.name == _MARK:
            current = next(ids)
        owners.append(None if call.name == _MARK else current)
    return owners


def _is_recorded(instruction: Instruction) -> bool:
    return instruction.role in (CALL, ISSUE) or (instruction.role == WAIT and instruction.op.is_wait)


def sample_costs() -> Costs:
    """Call it under the profiler."""
    set_observed(False)
    try:
        plain_us, tracked_us = (_time_us(_chain, torch.tanh, tracked) for tracked in (False, True))
        # The backward pass of `clone` has two labels for each function, and no op.
        unobserved_end, observed_end = (_chain(torch.clone, True) for _ in range(2))
        gradient = torch.ones(())
        unobserved_us = _time_us(backward, unobserved_end, gradient)
    finally:
        set_observed(True)
    observed_us = _time_us(backward, observed_end, gradient)
    label_us = (observed_us - unobserved_us) / (2 * (_CHAIN_LENGTH + 1))
    return Costs(label_us, (tracked_us - plain_us) / _CHAIN_LENGTH, yardstick_us())


def typical_costs(samples: list[Costs]) -> Costs:
    return Costs(*(max(median(column), 0.0) for column in zip(*samples, strict=True)))


def _chain(function: Callable[[torch.Tensor], torch.Tensor], tracked: bool) -> torch.Tensor:
    with torch.enable_grad():
        end = torch.zeros((), requires_grad=tracked)
        for _ in range(_CHAIN_LENGTH):
            end = function(end)
    return end


def _time_us(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter_ns()
    _kept = function(*args)  # Freeing it is no part of the time.
    return (time.perf_counter_ns() - start) / 1e3
