"""The rank that the others wait for, and what it does meanwhile.

Waiting alone names no one: the stages of a sound pipeline wait for each other all the time. So a rank is late
if it has more work of its own than the others, which is its step less the communication that nothing hid.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from etreplay.results.explanation import LateWork
from etreplay.timeline.activity import COMMUNICATION_PARTS, Account, Parts
from etreplay.timeline.model import RankProfile, Span

# It must have more by these shares of the step, in every step. Stages of a pipeline differ anyway.
_LEAST_SHARE, _LEAST_SHARE_IF_UNLIKE = 0.05, 0.10
_LEAST_US = 1000.0
_HOST_NOISE = 0.75  # Two processes can differ by this share of their time on the host, spread over all of it.
_MOST_COMPARED, _MOST_PLACES = 8, 3


class Lateness(NamedTuple):
    rank: int
    extra_ms: float
    work: list[LateWork]


class _Where(NamedTuple):
    what: str
    phase: str
    module: str | None
    source: str | None


def find_late_rank(accounts: Sequence[Account]) -> Lateness | None:
    if len(accounts) < 2:
        return None
    parts_us = {each: [each.parts_us(each.rank.steps[at]) for at in each.loop.steps] for each in accounts}
    own_us = {each: [_own_us(parts) for parts in parts_us[each]] for each in accounts}
    *others, late = sorted(accounts, key=lambda each: median(own_us[each]))
    usual = others[(len(others) - 1) // 2]
    extra_us = median(own_us[late]) - median(own_us[usual])
    is_alike = late.loop.contents[0].is_like(usual.loop.contents[0])
    share = _LEAST_SHARE if is_alike else _LEAST_SHARE_IF_UNLIKE
    least_us = max(share * late.loop.period(late.periods_us), _LEAST_US)
    in_step_us = [
        mine - theirs for mine, theirs in zip(own_us[late][::-1], own_us[usual][::-1], strict=False)
    ]
    waited_us = median(parts["waiting"] for parts in parts_us[usual])
    if min(extra_us, waited_us) < least_us or 2 * min(in_step_us) < least_us:
        return None
    compared = [_by_place(each) for each in others[:: -(-len(others) // _MOST_COMPARED)]]
    extras = [
        (where, time_us - median(each.get(where, 0.0) for each in compared))
        for where, time_us in _by_place(late).items()
    ]
    on_host_us = median(_host_us(parts, usual.profile) for parts in parts_us[usual])
    places = sorted(extras, key=lambda extra: -extra[1])[:_MOST_PLACES]
    is_in_one_place = bool(places) and places[0][1] >= max(least_us, extra_us / 2)
    if not (is_in_one_place or (is_alike and median_low(in_step_us) >= least_us + _HOST_NOISE * on_host_us)):
        return None
    work = [LateWork(*where, us / 1e3) for where, us in places if us >= places[0][1] / 10]
    if not is_in_one_place:
        on_host = median(_host_us(parts, late.profile) for parts in parts_us[late]) - on_host_us
        what, spread_us = max(
            ("host work", on_host), ("kernels", extra_us - on_host), key=lambda each: each[1]
        )
        work.insert(
            0, LateWork(f"{what} all through the step", None, None, None, min(spread_us, extra_us) / 1e3)
        )
    return Lateness(late.profile.rank, extra_us / 1e3, work)


def _own_us(parts_us: Parts) -> float:
    return sum(us for name, us in parts_us.items() if name not in (*COMMUNICATION_PARTS, "profiler"))


def _host_us(parts_us: Parts, profile: RankProfile) -> float:
    return parts_us["host"] + parts_us["loading"] + (0.0 if profile.events.on_gpu else parts_us["compute"])


def _by_place(account: Account) -> dict[_Where, float]:
    """The rank's own work in a step. What only some steps had at a place does not count."""
    times_us: dict[_Where, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for at in account.loop.steps:
        for span, time_us in account.own_work(account.rank.steps[at]):
            times_us[_where(span, account.profile)][at] += time_us
    places = account.loop.places
    return {
        where: fmean(median_low(own[at] for at in steps) for steps in places)
        for where, own in times_us.items()
    }


def _where(span: Span, profile: RankProfile) -> _Where:
    place, site = span.place, profile.site(span.place)
    if span.kind == "loading":
        return _Where("loading", "data", None, None)
    what = place.op or span.name
    if span.kind == "host":
        what = f"host work {place.relation} {place.op}" if place.op else "host work"
    return _Where(what, place.phase, site.module_path, site.source)
