"""The step if some of its parts were faster or slower."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import translate
from functools import cache, cached_property
from glob import escape
from math import inf
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.core.options import check_factors
from etreplay.core.text import excerpt, first_few
from etreplay.results.explanation import MOST_ERROR, Saving, WhatIf
from etreplay.timeline.activity import Account
from etreplay.timeline.model import Kind, Place, Span
from etreplay.timeline.schedule import Scheduler

_NAMED: dict[str, tuple[Kind, ...]] = {
    "gpu": ("kernel", "unseen"),
    "host": ("host", "call"),
    "network": ("transfer", "collective"),
    "loading": ("loading",),
}
_WORK: tuple[Kind, ...] = ("kernel", "op", "call", "transfer", "collective")
_RANKED_OPS, _MOST_SAVINGS, _LEAST_SAVING = 3, 5, 0.02
_NOTABLE_SHARE = 0.05  # Of the step.
_SLOWED = 1.02  # A profiled step that is longer than the unprofiled one by less may be so by chance.
SHORT_US = 200.0  # Longer work of the host's may be a sleep or a read, which no profiler lengthens.
_FIRST_SHARE, MOST_PROFILERS_SHARE, _MOST_TRIES = 0.01, 0.75, 4  # Of that work, what may be the profiler's.


class CollectiveTimes(NamedTuple):
    """Those on another network."""

    name: str
    calls: Mapping[tuple[int, int], tuple[int, float]]  # By rank and node: the id and the time of its op.


class Predictor:
    def __init__(self, accounts: Sequence[Account]) -> None:
        self._accounts, self._timeline = accounts, accounts[0].timeline
        self._scheduler = Scheduler(self._timeline)
        self._slowest = max(accounts, key=lambda each: each.loop.period(each.periods_us))
        self._profiled_us = self._slowest.loop.period(self._slowest.periods_us)
        unprofiled_ms = None if self._slowest.profile.only_chosen else self._slowest.profile.unprofiled_ms
        # Unless the recorder saw the steps differ, its time is that of the usual one.
        is_of_all = len(self._slowest.loop.places) == 1 or self._slowest.profile.variation
        self.step_us = unprofiled_ms * 1e3 if unprofiled_ms and is_of_all else self._profiled_us

    @cached_property
    def error(self) -> float:
        """With the recorded lengths, on the rank that is furthest off."""
        periods_us = self._periods_us(self._scheduler.ends_us(self._scheduler.recorded_us))
        recorded_us = (each.loop.period(each.periods_us) for each in self._accounts)
        return max(
            (ours / theirs - 1 for ours, theirs in zip(periods_us, recorded_us, strict=True) if theirs),
            key=abs,
            default=0.0,
        )

    def what_if(self, factors: Mapping[str, float], network: CollectiveTimes | None = None) -> WhatIf:
        """Raises InputError for a glob that matches nothing."""
        check_factors(factors)
        changed = {name: self._matching(name) for name in factors}
        found = WhatIf(self.step_us / 1e3, None, dict(factors), network=network and network.name)
        if abs(self.error) > MOST_ERROR:
            return found
        given_us = self._given_us(network) if network else {}
        changes = [(changed[name], factor) for name, factor in factors.items()]
        found.predicted_ms = self._predicted_us(changes, given_us) / 1e3
        found.caveats = [
            f"The profile shows no time for `{name}`." for name, own in changed.items() if not own
        ]
        found.caveats += self._caveats(has_network=bool(given_us))
        launched = (at for at in self._matching("network") if self._timeline.spans[at].launch)
        if network and (kept := sum(at not in given_us for at in launched)):
            found.caveats.append(f"{kept:,} transfer(s) of unknown size keep their recorded time.")
        return found

    def savings(self) -> list[Saving]:
        """Of the parts and the costliest ops on the critical path, those that would save most."""
        if abs(self.error) > MOST_ERROR:
            return []
        kinds: Counter[str] = Counter()
        ops: Counter[str] = Counter()
        for step, weight in self._slowest.typical:
            for span, start_us, end_us, is_gap in self._slowest.path(step, across_ranks=True):
                time_us = 0 if is_gap else round(weight * (end_us - start_us) * 1e3)
                kinds[span.kind] += time_us
                if span.kind in ("kernel", "op"):
                    ops[span.place.op or span.name] += time_us
        least = _LEAST_SAVING * self._profiled_us * 1e3  # Nothing saves more than its time on the path.
        names = [name for name, own in _NAMED.items() if sum(kinds[kind] for kind in own) >= least]
        names += [escape(name) for name, time in ops.most_common(_RANKED_OPS) if name and time >= least]
        saved_us = {name: self.step_us - self._predicted_us([(self._matching(name), inf)]) for name in names}
        ranked = sorted(saved_us, key=lambda name: -saved_us[name])[:_MOST_SAVINGS]
        return [
            Saving(name, saved_us[name] / 1e3)
            for name in ranked
            if saved_us[name] >= _LEAST_SAVING * self.step_us
        ]

    def _given_us(self, network: CollectiveTimes) -> dict[int, float]:
        """By position. A call's kernels share its time."""
        spans, calls = self._timeline.spans, defaultdict(list)
        for at in self._matching("network"):
            if (launch := spans[at].launch) and (call := network.calls.get((spans[at].rank, launch.node))):
                steps = self._timeline.ranks[spans[at].rank].steps
                step = bisect_right(steps, launch.start_us, key=lambda each: each.host_start_us)
                calls[spans[at].rank, step, call].append(at)
        if not calls:
            raise InputError(
                "--network: the profile shows no transfer of known size whose time could change. For a "
                "recording under the fake process group, pass --network to a replay."
            )
        return {at: call[1] / len(own) for (_, _, call), own in calls.items() for at in own}

    def _predicted_us(
        self, changes: list[tuple[list[int], float]], given_us: Mapping[int, float] = {}
    ) -> float:
        lengths_us, unchanged_us = self._unprofiled
        lengths_us = (
            [given_us.get(at, us) for at, us in enumerate(lengths_us)] if given_us else lengths_us.copy()
        )
        for positions, factor in changes:
            for position in positions:
                lengths_us[position] /= factor
        return self.step_us * self._period_us(lengths_us) / unchanged_us if unchanged_us else 0.0

    @cached_property
    def _unprofiled(self) -> tuple[list[float], float]:
        """The lengths without the profiler's cost, and the step that they give.

        That cost lies in the host's short spans. It shows only if the host set the pace, as the difference
        between the profiled step and the unprofiled one.
        """
        lengths_us = recorded_us = self._scheduler.recorded_us
        period_us = self._period_us(lengths_us)
        if self._profiled_us > _SLOWED * self.step_us:
            spans = self._timeline.spans
            slowed_us = [
                us * (span.kind in _NAMED["host"] and us < SHORT_US)
                for span, us in zip(spans, recorded_us, strict=True)
            ]
            # The secant method. The step falls ever less steeply, so this never takes out too much.
            share, next_share = 0.0, _FIRST_SHARE
            for _ in range(_MOST_TRIES):
                lengths_us = [us - next_share * own for us, own in zip(recorded_us, slowed_us, strict=True)]
                before_us, period_us = period_us, self._period_us(lengths_us)
                if not self.step_us * 1.002 < period_us < before_us or next_share >= MOST_PROFILERS_SHARE:
                    break
                more = (next_share - share) * (period_us - self.step_us) / (before_us - period_us)
                share, next_share = next_share, min(next_share + more, MOST_PROFILERS_SHARE)
        return lengths_us, period_us

    def _period_us(self, lengths_us: Sequence[float]) -> float:
        """A GPU with work in hand would take many steps to settle, so it starts with none."""
        is_one_step = any(0 in each.loop.steps for each in self._accounts)
        return max(self._periods_us(self._scheduler.ends_us(lengths_us, with_leftovers=is_one_step)))

    def _periods_us(self, ends_us: list[float]) -> list[float]:
        at = self._timeline.positions
        return [
            each.loop.period([ends_us[at[step.end]] - ends_us[at[step.start]] for step in each.rank.steps])
            for each in self._accounts
        ]

    def _matching(self, name: str) -> list[int]:
        """The positions of the spans that a what-if changes. A glob means the host only if no op fits."""
        spans = self._timeline.spans
        if name in _NAMED:
            return [at for at, span in enumerate(spans) if span.kind in _NAMED[name] and span.length_us]
        fits = self._test(name)
        for kinds in (_WORK, ("host", "loading")):
            if found := [at for at, span in enumerate(spans) if span.kind in kinds and fits(span)]:
                return found
        ops = Counter(span.place.op or span.name for span in spans if span.kind in _WORK)
        some = first_few([excerpt(op) for op, _ in ops.most_common()], 6)
        raise InputError(
            f"the what-if {excerpt(name)} matches no op, kernel, label or module of the profile. Use "
            f"{', '.join(_NAMED)}, or a glob for such as: {some}."
        )

    def _test(self, glob: str) -> Callable[[Span], bool]:
        matches = cache(re.compile(translate(glob), re.IGNORECASE).match)

        @cache
        def is_within(rank: int, place: Place) -> bool:
            module = self._timeline.ranks[rank].profile.site(place).module
            modules = module.lineage() if module and place.relation == "inside" else []
            return any(map(matches, (*place.within, *(name for each in modules for name in each[:2]))))

        return lambda span: bool(matches(span.name)) or is_within(span.rank, span.place)

    def _caveats(self, has_network: bool) -> list[str]:
        steps_us = [self._slowest.parts_us(step) for step, _ in self._slowest.typical]
        least_us = _NOTABLE_SHARE * self._profiled_us
        notable = [part for part in _CAVEATS if any(parts[part] > least_us for parts in steps_us)]
        if has_network and "collective" in notable:
            return [_NO_WAITING, *(_CAVEATS[part] for part in notable if part != "collective")]
        return [_CAVEATS[part] for part in notable]


_NO_WAITING = "Without the other ranks' files, no time is left for waiting for them."
_CAVEATS = {
    "collective": "Without the other ranks' files, a collective's time includes waiting for them, which is "
    "taken to change only with `network`.",
    "unknown": "The profile lacks some kernels. Only `gpu` changes their time, and only within a CUDA graph.",
    "profiler": "The profiler stalled the host, and both figures include that.",
}
