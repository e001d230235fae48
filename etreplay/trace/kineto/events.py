"""A Kineto profile's Events."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import Any

from etreplay.core.collectives import POINT_TO_POINT
from etreplay.core.recorded import Kernel, is_transfer
from etreplay.trace.events import LONG_CALL_US, Channel, Events, HostCall, RuntimeCall
from etreplay.trace.kineto.read import OPERATOR_NAME, Event, integer
from etreplay.trace.kineto.threads import Call, KinetoProfile, ProfiledLaunch
from etreplay.trace.model import PARAM_COMMS

_START = attrgetter("start_us")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def events_of(profile: KinetoProfile, nodes: Mapping[Call, int]) -> Events:
    """`nodes` has the ids of those calls that the trace has. The steps are left to the caller."""
    calls = sorted((each for thread in profile.threads for each in _host_calls(thread, nodes)), key=_START)
    threads, channels = _host_threads(profile), _channels(profile)
    launches = {id(each.launcher): each for each in profile.launches if each.launcher and each.is_placed}
    lost, chains = set(map(id, profile.lost_launches)), _Chains()

    def launching(
        name: str, start_us: float, end_us: float, thread: int, each: ProfiledLaunch
    ) -> RuntimeCall:
        kernels = tuple(sorted(each.kernels, key=_START) if len(each.kernels) > 1 else each.kernels)
        node, within = next(filter(None, map(nodes.get, each.calls)), 0), chains.of(each.calls)
        return RuntimeCall(
            name, start_us, end_us, thread, kernels, node, within, channels.get(kernels[0], ())
        )

    runtime = []
    for event in profile.runtime_calls:
        call = event.name, event.start_us, event.start_us + event.duration_us, threads[event.tid]
        launch = launches.get(id(event))
        runtime.append(launching(*call, launch) if launch else RuntimeCall(*call, is_lost=id(event) in lost))
    unlaunched: list[Kernel] = []
    for each in profile.launches:
        if not each.is_placed:
            unlaunched += each.kernels
        elif not each.launcher:  # Only the op that launched it is known.
            runtime.append(launching("launch", each.at_us, each.at_us, each.calls[0].thread or 0, each))
    for issuer in (call for thread in profile.threads for call in thread if call.gloo_spans):
        spans, within = tuple(issuer.gloo_spans or ()), chains.of(_calls_around(issuer))
        called = issuer.name, issuer.start_us, min(issuer.end_us, spans[0].start_us), issuer.thread or 0
        runtime.append(
            RuntimeCall(*called, spans, nodes.get(issuer, 0), within, (_gloo_channel(issuer, spans[0]),))
        )
    return Events(calls, sorted(runtime, key=_START), sorted(unlaunched, key=_START), profile.stalls)


def _host_calls(thread: list[Call], nodes: Mapping[Call, int]) -> list[HostCall]:
    if is_gloos(thread):
        return []
    kept, labels = [], set[Call | None]([None])
    for call in thread:
        outer = call.outer
        while outer and outer.start_us + outer.duration_us <= call.start_us:  # It ended in the same tick.
            outer = outer.outer
        if call.duration_us >= LONG_CALL_US or outer in labels:
            is_op = not call.is_label and _names_an_op(call.name)
            if not call.name.startswith("gloo:"):
                times = call.start_us, call.start_us + call.duration_us
                shapes = call.shapes if is_op and outer in labels else ""
                kept.append(HostCall(call.name, *times, call.thread or 0, is_op, nodes.get(call, 0), shapes))
            if not is_op:
                labels.add(call)
    return kept


def is_gloos(thread: list[Call]) -> bool:
    """The label of a send or a receive is on the thread that called it."""
    prefixes = {call.name[:5] for call in thread}
    return "gloo:" in prefixes and "c10d:" not in prefixes


@lru_cache(maxsize=4096)
def _names_an_op(name: str) -> bool:
    return bool(OPERATOR_NAME.fullmatch(name))


class _Chains(dict[tuple[str, ...], tuple[str, ...]]):
    """One object for equal chains of names."""

    def of(self, innermost_first: list[Call]) -> tuple[str, ...]:
        names = tuple([call.name for call in reversed(innermost_first)])
        return self.setdefault(names, names)


def _calls_around(call: Call) -> list[Call]:
    around = [call]
    while outer := around[-1].outer:
        around.append(outer)
    return [each for each in around if each.end_us >= call.end_us and not each.name.startswith("gloo:")]


def _host_threads(profile: KinetoProfile) -> dict[int | str, int]:
    """The thread of each runtime call, by its tid. Old releases number those otherwise than the ops'."""
    threads = {event.tid: integer(event.tid) or 0 for event in profile.runtime_calls}
    if {calls[0].thread for calls in profile.threads}.isdisjoint(threads.values()):
        votes: dict[int | str, Counter[int]] = defaultdict(Counter)
        for event in profile.runtime_calls:
            votes[event.tid].update(calls[0].thread or 0 for calls in profile.threads if _holds(calls, event))
        threads |= {tid: own.most_common(1)[0][0] for tid, own in votes.items() if own}
    return threads


def _holds(thread: list[Call], event: Event) -> bool:
    """Whether the thread was inside an op then."""
    begun = bisect_right(thread, event.start_us, key=_START)
    call = thread[begun - 1] if begun else None
    while call and not (_names_an_op(call.name) and call.end_us >= event.start_us + event.duration_us):
        call = call.outer
    return call is not None


def _channels(profile: KinetoProfile) -> dict[Kernel, tuple[Channel, ...]]:
    """NCCL's records describe its kernels. A batch has a record for each call, and then its kernels."""
    records = (call for thread in profile.threads for call in thread if call.name == PARAM_COMMS)
    described = [(call.start_us, found) for call in records if (found := _nccl_channel(call.args or {}))]
    described.sort(key=lambda pair: pair[0])
    kernels: dict[int, list[Kernel]] = defaultdict(list)  # By how many records came before them.
    for launch in sorted(profile.launches, key=attrgetter("at_us")) if described else ():
        if launch.is_placed and not launch.is_graph and is_transfer(launch.kernels[0].name):
            kernels[bisect_right(described, launch.at_us, key=lambda pair: pair[0])].append(launch.kernels[0])
    channels: dict[Kernel, tuple[Channel, ...]] = {}
    for first, last in pairwise([0, *kernels]):
        records_before = [channel for _, channel in described[first:last]]
        batch = tuple(takewhile(lambda each: each.kind in POINT_TO_POINT, reversed(records_before)))[::-1]
        # If a batch takes several kernels, the first does the waiting for all.
        channels |= dict.fromkeys(kernels[last][1:] if batch else (), (Channel("all", "", 1),))
        channels[kernels[last][0]] = batch or tuple(records_before[-1:])
    return channels


def _nccl_channel(args: dict[str, Any]) -> Channel | None:
    name, listed = args.get("Collective name"), str(args.get("Process Group Ranks", ""))
    if name in (None, "wait", "init", "split", "coalesced"):
        return None
    group = f"{args.get('Process Group Name', '')} {listed}"
    if name not in POINT_TO_POINT:
        return Channel("rooted" if name in _ROOTED else "all", group, integer(args.get("Group size")))
    peer, first, stride = (
        integer(args.get(key)) for key in ("Rank", "Global rank start", "Global rank stride")
    )
    if peer is not None and first is not None and stride and min(first, stride) >= 0:
        peer = first + stride * peer
    else:
        peer = dict[int | None, int](enumerate(map(int, re.findall(r"\d{1,9}", listed)))).get(peer, peer)
    return Channel("send" if name == "send" else "recv", group, 2, peer)


def _gloo_channel(call: Call, span: Kernel) -> Channel:
    """A profile does not name gloo's groups, so a peer is taken to be a rank of the default one."""
    kind = span.name.removeprefix("gloo:")
    if not kind.startswith(("send", "recv")):
        return Channel("rooted" if kind in _ROOTED else "all", "")
    given = (call.args or {}).get("Concrete Inputs")
    peer = integer(given[2]) if type(given) is list and len(given) > 3 else None
    return Channel("send" if kind == "send" else "recv", "", 2, peer)
