"""A lone rank's collectives on another network: their transfers change, and their waiting stays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from etreplay.core.recorded import Kernel, KernelKey
from etreplay.results.model import CollectiveRow
from etreplay.timeline.build import build_timeline
from etreplay.timeline.model import RankProfile
from etreplay.timeline.network import NetworkTimes
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.model import Trace


class OnNetwork(NamedTuple):
    transfer_us: dict[int, float]  # By node id.
    recorded_transfer_us: dict[KernelKey, float]  # Only where the other ranks' files tell it from waiting.

    def waiting_us(self, kernels: Iterable[Kernel]) -> float:
        known = self.recorded_transfer_us
        return sum(max(each.duration_us - known[each.key], 0.0) for each in kernels if each.key in known)


def on_network(
    network: NetworkTimes, calls: Iterable[CollectiveRow], trace: Trace, others: Sequence[RankProfile]
) -> OnNetwork:
    found = OnNetwork({row.node: network.time_us(row) for row in calls}, {})
    if others and (own := rank_profile(trace)):
        spans = build_timeline(sorted([own, *others], key=lambda each: each.rank)).ranks[own.rank].kernels
        found.recorded_transfer_us.update(
            {key: span.length_us for key, span in spans.items() if span.kind == "transfer"}
        )
    return found
