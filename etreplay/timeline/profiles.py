"""What a timeline takes from a trace."""

from dataclasses import replace

from etreplay.core.recorded import NO_SITE
from etreplay.timeline.model import RankProfile
from etreplay.trace.events import Channel, RuntimeCall
from etreplay.trace.model import Node, Trace, uses_gpu


def rank_profile(trace: Trace, rank: int | None = None) -> RankProfile | None:
    """None if nothing shows when its work ran, or if the times are those of another size."""
    baseline = trace.baseline
    if not (baseline and baseline.events.steps and trace.knows.own_run):
        return None
    events = baseline.events
    if grouped := {node.id: name for node in trace.nodes if (name := _group_name(node))}:
        events = replace(
            events, runtime=[_in_group(call, grouped.get(call.node), trace) for call in events.runtime]
        )
    profile = RankProfile((trace.rank or 0) if rank is None else rank, trace.world_size, events)
    profile.shows_device = events.on_gpu or not (trace.accelerator or uses_gpu(trace))
    profile.sites = {node.id: node.site for node in trace.nodes if node.site is not NO_SITE}
    if recording := trace.recording:
        profile.variation = recording.variation
        profile.unprofiled_ms = None if recording.waited or recording.timed_mode else recording.typical_ms
    return profile


def _group_name(node: Node) -> str | None:
    return node.attr("pg_name") if node.schema else None


def _in_group(call: RuntimeCall, name: str | None, trace: Trace) -> RuntimeCall:
    """A profile does not name gloo's groups, but the recorder does."""
    if name is None or not call.channels or call.channels[0].group:
        return call
    ranks = next((group.ranks for group in trace.groups if group.name == name), ())
    kind, _, size, peer = call.channels[0]
    peer = dict[int | None, int](enumerate(ranks)).get(peer, peer)
    return call._replace(channels=(Channel(kind, f"{name} {ranks}", size or len(ranks) or None, peer),))
