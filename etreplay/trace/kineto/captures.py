"""Opening CUDA graphs: a launch gets the ops of its capture, if some profile shows that for certain."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, mul
from typing import NamedTuple

from etreplay.core.recorded import Kernel
from etreplay.operators import traits
from etreplay.trace.kineto.read import Event, integer
from etreplay.trace.kineto.threads import ROUNDING_US, Call, KinetoProfile, ProfiledLaunch, calls_at

_START = attrgetter("start_us")
_ADDS_WORK = re.compile(r"Launch.*Kernel|(Memcpy|Memset)\w*Async")
_COPY = re.compile(r"mem(cpy|set)|rocclr_(copy|fill)", re.IGNORECASE)
_POINTWISE = "elementwise"  # In the names of torch's kernels.
# How SGLang and vLLM label a capture or a step with its size. Older vLLM gives two sizes, which add up.
_SIZE = re.compile(
    r"\b(?:bs|batch_size)[=_ ]?(\d{1,9})|^(?:capture|execute)_(\d{1,9})"
    r"|\((\d{1,9})\)_generation_\d+\((\d{1,9})\)"
)


class _Captured(NamedTuple):
    """A launch during a capture, which added a node to the graph."""

    event: Event
    calls: list[Call]  # Those of the capture around it, the innermost first.

    @property
    def name(self) -> str | None:
        """Its kernel's. ROCm's profiles give it, and Inductor names a call after it."""
        if _COPY.search(self.event.name):
            return None
        is_named = self.calls and self.calls[0].name.startswith("triton_")
        return self.event.args.get("kernel") or (self.calls[0].name if is_named else None)


@dataclass(eq=False)
class Capture:
    calls: list[Call]  # In start order.
    launches: list[_Captured]
    size: int | None

    @property
    def work(self) -> tuple:
        return tuple((call.name, call.arguments) for each in self.launches for call in each.calls)


class OpenedGraphs(NamedTuple):
    threads: list[list[Call]]  # With the copies of captured calls, and without the captures themselves.
    launches: list[ProfiledLaunch]  # Each opened one as those of its kernels.
    graphs: dict[Call, int]  # For each copy, the number of the launch that it belongs to.
    refusals: Counter[str]  # Why the others stay closed.


def captures_in(profile: KinetoProfile) -> Iterator[Capture]:
    begun = None
    for at, event in enumerate(profile.runtime_calls):
        if "BeginCapture" in event.name:
            begun = at
        elif "EndCapture" in event.name and begun is not None:
            yield _capture(profile, profile.runtime_calls[begun:at], event.start_us)
            begun = None


def open_graphs(
    profile: KinetoProfile, threads: list[list[Call]], others: Callable[[], Sequence[Capture]]
) -> OpenedGraphs:
    """`others` reads the captures of other files, which is slow."""
    found = OpenedGraphs(threads, profile.launches, {}, Counter())
    graph_launches = [each for each in profile.launches if each.is_graph and each.launcher]
    if not (graph_launches and (captures := [*captures_in(profile), *others()])):
        return found
    copies: dict[int | None, list[Call]] = defaultdict(list)  # By thread.
    launches, used = [each for each in profile.launches if not (each.is_graph and each.launcher)], set()
    for number, launch in enumerate(graph_launches, start=1):
        match = _match(launch, captures)
        if isinstance(match, str):
            found.refusals[match] += 1
            launches.append(launch)
            continue
        made, own = as_launched(match[0].calls, [each.calls for each in match[0].launches], match[1], launch)
        calls = list(made.values())
        launches += own
        used.update(match[0].calls)
        found.graphs.update(dict.fromkeys(calls, number))
        copies[calls[0].thread if calls else None] += calls
    # Capturing ran nothing.
    kept = [[*(c for c in calls if c not in used), *copies.pop(calls[0].thread, ())] for calls in threads]
    kept = [sorted(calls, key=_START) for calls in (*kept, *copies.values()) if calls]
    return found._replace(threads=kept, launches=sorted(launches, key=attrgetter("at_us")))


def _capture(profile: KinetoProfile, runtime: list[Event], end_us: float) -> Capture:
    start_us = runtime[0].start_us
    calls = [
        call
        for own in profile.threads
        for call in own[bisect_left(own, start_us, key=_START) : bisect_right(own, end_us, key=_START)]
        if call.end_us <= end_us
    ]
    inside, adding = set(calls), (event for event in runtime if _ADDS_WORK.search(event.name))
    launches = [_Captured(each, [c for c in calls_at(profile, each) if c in inside]) for each in adding]
    return Capture(sorted(calls, key=_START), launches, _size(calls_at(profile, runtime[0])))


def _size(around: list[Call]) -> int | None:
    sizes = (_SIZE.search(call.name) for call in reversed(around) if call.is_label)
    return next((sum(int(each or 0) for each in found.groups()) for found in sizes if found), None)


def _match(launch: ProfiledLaunch, captures: Sequence[Capture]) -> tuple[Capture, list[Kernel]] | str:
    """The capture, with a kernel for each of its launches, or else the reason why none is certain."""
    kernels = sorted(launch.kernels, key=_START)
    fitting = [(each, paired) for each in captures if (paired := _paired(each.launches, kernels))]
    if not fitting:
        return "no capture has their kernels"
    if (size := _size(launch.calls)) and all(each.size for each, _ in fitting):
        # A server pads a batch to the next size that it has captured, which is at most twice as large.
        padded = min((own for each, _ in fitting if size <= (own := each.size or 0) <= 2 * size), default=0)
        if not (fitting := [pair for pair in fitting if pair[0].size == padded]):
            return "no capture with their kernels has their batch size"
    if len({each.work for each, _ in fitting}) > 1:
        return "several captures with other ops or shapes have their kernels"
    return fitting[0]


def _paired(launches: list[_Captured], kernels: list[Kernel]) -> list[Kernel] | None:
    if len(launches) != len(kernels):
        return None
    if all(
        each.event.args.get("kernel") for each in launches
    ):  # Then a graph's branches may run in any order.
        by_name: dict[str | None, list[Kernel]] = defaultdict(list)
        for kernel in reversed(kernels):
            by_name[kernel.name].append(kernel)
        kernels = [by_name[each.name].pop() for each in launches if by_name[each.name]]
    if len(launches) != len(kernels) or not all(map(_may_have_launched, launches, kernels)):
        return None
    # A call launches the same kernels whenever it has the same arguments.
    names: dict[Call, list[str]] = defaultdict(list)
    for each, kernel in zip(launches, kernels, strict=True):
        for call in each.calls[:1]:
            names[call].append(kernel.name)
    usual: dict[tuple[str, bytes], list[str]] = {}
    are_consistent = (
        usual.setdefault((call.name, call.arguments), own) == own
        for call, own in names.items()
        if call.name.startswith(traits.ATEN) and call.arguments and call.name not in traits.TRANSFERS
    )
    return kernels if all(are_consistent) else None


def _may_have_launched(captured: _Captured, kernel: Kernel) -> bool:
    if _COPY.search(captured.event.name) or _COPY.match(kernel.name):
        return bool(_COPY.search(captured.event.name) and _COPY.search(kernel.name))
    grid, block = (captured.event.args.get(key) for key in ("grid", "block"))
    if kernel.grid and type(grid) is list:
        # ROCm gives some launches' grids in threads.
        in_threads = list(map(mul, kernel.grid[:3], kernel.grid[3:]))
        if grid not in (list(kernel.grid[:3]), in_threads) or block != list(kernel.grid[3:]):
            return False
    if captured.name is not None:
        return captured.name == kernel.name
    is_product = bool(captured.calls) and captured.calls[0].name in traits.MATRIX_PRODUCTS
    return not (is_product and _POINTWISE in kernel.name)


def as_launched(
    captured: list[Call], launchers: list[list[Call]], kernels: list[Kernel], launch: ProfiledLaunch
) -> tuple[dict[Call, Call], list[ProfiledLaunch]]:
    """Copies of a capture's calls, as if the launch had made them in no time as it returned.

    `launchers` has the calls around each kernel, the innermost first.
    """
    assert launch.launcher is not None
    at_us, around = launch.launcher.start_us + launch.launcher.duration_us, next(iter(launch.calls), None)
    thread = around.thread if around else integer(launch.launcher.tid)
    copies: dict[Call, Call] = {}
    for call in captured:
        outer = call.outer
        while outer and outer in copies and outer.end_us < call.end_us - ROUNDING_US:
            outer = outer.outer
        copy = replace(call, start_us=at_us, duration_us=0.0, thread=thread, record_id=None)
        copy.outer, copy.kernels, copy.lost_kernels = copies.get(outer or call, around), None, False
        copies[call] = copy
    launches = []
    for own, kernel in zip(launchers, kernels, strict=True):
        calls = [copies[call] for call in own]
        for call in calls:
            call.kernels = [*(call.kernels or ()), kernel]
        launches.append(replace(launch, kernels=[kernel], calls=[*calls, *launch.calls], is_graph=False))
    return copies, launches
