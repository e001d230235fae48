"""All that a timeline tells of a job, as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import median
from typing import NamedTuple

from etreplay.core.collector import long_lived
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.text import printable
from etreplay.results.explanation import Explanation, leading
from etreplay.timeline.activity import Account
from etreplay.timeline.build import build_timeline
from etreplay.timeline.late import find_late_rank
from etreplay.timeline.model import RankProfile
from etreplay.timeline.schedule import Piece
from etreplay.timeline.spans import step_spans
from etreplay.timeline.what_if import CollectiveTimes, Predictor

_STALLED_SHARE = 0.05


class ChosenStep(NamedTuple):
    """The step that a replay runs, on one rank."""

    period_ms: float  # The median of the steps like it.
    critical_nodes: set[int]


class Explained(NamedTuple):
    explanation: Explanation | None
    chosen: dict[int, ChosenStep]  # By rank.
    warnings: list[Notice]


@long_lived()
def accounts_of(profiles: Sequence[RankProfile]) -> list[Account]:
    if not profiles:
        return []
    timeline = build_timeline(profiles)
    return [Account(timeline, rank) for rank in timeline.ranks.values()]


@long_lived()
def explain(
    profiles: Sequence[RankProfile],
    factors: Mapping[str, float] | None = None,
    job_name: str = "",
    network: CollectiveTimes | None = None,
    with_spans: bool = True,
) -> Explained:
    """`factors` and `network` are those of a what-if."""
    accounts = accounts_of(profiles)
    chosen = {each.profile.rank: step for each in accounts if (step := _chosen(each))}
    if not (factors or network or _can_explain(accounts)):
        return Explained(None, chosen, [])
    predictor = Predictor(required(accounts, job_name))
    found = Explanation([each.activity() for each in accounts])
    found.what_if = predictor.what_if(factors or {}, network) if factors or network else None
    found.timeline_error, found.savings = predictor.error, predictor.savings()
    if late := find_late_rank(accounts):
        found.late_rank, found.late_by_ms, found.late_work = late
    if with_spans and (first := leading(found)):
        found.spans = step_spans(accounts, first.rank)
    return Explained(found, chosen, _warnings(found, all(each.chosen_count == 1 for each in profiles)))


def required(accounts: list[Account], job_name: str, advice: str = "") -> list[Account]:
    if not _can_explain(accounts):
        raise InputError(f"{no_timeline(job_name)}{advice}")
    return accounts


def no_timeline(job_name: str) -> InputError:
    return InputError(
        f"{printable(job_name)}: no profile shows when its work ran, kernels included, so it has no "
        "timeline. Use `etreplay record`, or pass --kineto FILE. A resized recording has none."
    )


def _can_explain(accounts: Sequence[Account]) -> bool:
    return bool(accounts) and all(
        each.profile.shows_device and each.loop.period(each.periods_us) > 0 for each in accounts
    )


def _chosen(account: Account) -> ChosenStep | None:
    if (step := account.profile.chosen_step) is None:
        return None
    if account.profile.chosen_count > 1:
        paths = (account.path(each, across_ranks=False) for each, _ in account.typical)
        return ChosenStep(account.loop.period(account.periods_us) / 1e3, _nodes(chain(*paths)))
    alike = sorted(account.loop.like(step), key=account.periods_us.__getitem__)
    # In a recording every step has the trace's nodes, and its first may not count.
    shown = step if account.profile.unprofiled_ms is None else alike[(len(alike) - 1) // 2]
    nodes = _nodes(account.path(account.rank.steps[shown], across_ranks=False))
    periods_us = [account.periods_us[at] for at in alike]
    if account.profile.events.on_gpu and len(alike) % 2 == 0:  # Of two middle steps, the one nearer to it.
        periods_us.append(account.periods_us[step])
    return ChosenStep(median(periods_us) / 1e3, nodes)


def _nodes(path: Iterable[Piece]) -> set[int]:
    return {piece.span.place.node for piece in path if piece.span.place.relation == "inside"}


def _warnings(found: Explanation, runs_one: bool) -> list[Notice]:
    activity, warnings = leading(found), []
    assert activity is not None
    if activity.profiler_ms > _STALLED_SHARE * activity.step_ms:
        message = (
            f"The profiler's own overhead stalled the host for {activity.profiler_ms:.3g} ms of the step's "
            f"{activity.step_ms:.3g}. Profile more steps, after some that warm the profiler up."
        )
        warnings.append(Notice("profiler_stalled", message))
    if activity.cycle_steps and runs_one:
        updates = "one optimizer update" if activity.cycle_updates == 1 else "updates in several"
        cycle = f"{activity.cycle_steps} of them make a cycle" + f", with {updates}" * (
            0 < (activity.cycle_updates or 0) < activity.cycle_steps
        )
        message = f"The original's steps differ: {cycle}. A replay runs one of them, and --step picks which."
        warnings.append(Notice("uneven_steps", message))
    return warnings
