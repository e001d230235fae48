"""The mean step of one side of a comparison, as costs: from a replay, or from what was recorded."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import median

from etreplay.analysis.diff.batches import Steps, masked
from etreplay.analysis.diff.match import in_columns
from etreplay.results.costs import LOADING, UNNAMED, Cost, CostKind
from etreplay.results.explanation import Activity
from etreplay.results.model import CollectiveRow, OpRow, Result, held_ms, step_count

_STEP_COUNTER = re.compile(r"#\d+$")  # As in "step#12", which names one iteration.
_HOST, _REST = "between the ops", "time that no op accounts for"


def mean_step(steps: Sequence[Sequence[Cost]], weights: Sequence[float], copies: int = 1) -> list[Cost]:
    """`copies` is the number of ranks among the steps."""
    if len(steps) == 1:
        return list(steps[0])
    found = []
    for column in in_columns(steps, _identity):
        first, own = next(iter(column.values())), [weights[at] for at in column]
        times = zip(
            *((each.total_us, each.critical_us, *each.samples_us) for each in column.values()), strict=False
        )
        total_us, critical_us, *samples_us = (sum(map(float.__mul__, own, each)) for each in times)
        shapes = masked(each.shapes for each in column.values())
        cost = first._replace(total_us=total_us, critical_us=critical_us, shapes=shapes)
        found.append(cost._replace(share=sum(own), calls=sum(own) * copies, samples_us=tuple(samples_us)))
    return found


def median_step(steps: Sequence[Sequence[Cost]]) -> list[Cost]:
    """Of steps that are alike, call by call, so that no interruption counts."""
    if len(steps) == 1:
        return list(steps[0])
    found = []
    for column in in_columns(steps, _identity):
        absent = [0.0] * (len(steps) - len(column))
        total_us = median([each.total_us for each in column.values()] + absent)
        critical_us = median([each.critical_us for each in column.values()] + absent)
        if 2 * len(column) >= len(steps):
            typical = min(column.values(), key=lambda each: abs(each.total_us - total_us))
            found.append(typical._replace(total_us=total_us, critical_us=critical_us))
    # What comes in every step, but at another call each time, is still a part of the step.
    sums_us, own_us = [_by_kind(step) for step in steps], _by_kind(found)
    factors = {
        kind: median(each[kind] for each in sums_us) / us if us else 1.0 for kind, us in own_us.items()
    }
    return [cost.times(factors[cost.kind]) for cost in found]


def _by_kind(costs: Sequence[Cost]) -> dict[CostKind, float]:
    sums_us: dict[CostKind, float] = defaultdict(float)
    for cost in costs:
        sums_us[cost.kind] += cost.critical_us
    return sums_us


def _identity(cost: Cost) -> tuple[str, ...]:
    return cost.kind, cost.name, cost.module, cost.source


def steps_of(result: Result, rank: int) -> tuple[list[list[OpRow]], Steps]:
    """One rank's rows in each step, and the same as `weigh` takes them."""
    rows: dict[int | None, list[OpRow]] = {number: [] for number in result.trace.steps or [0]}
    for op in result.ops:
        if op.rank == rank:
            rows.get(op.step, next(iter(rows.values()))).append(op)
    calls = [[(op.name, op.shapes) for op in own] for own in rows.values()]
    return list(rows.values()), Steps(calls, result.trace.varies)


def replayed_costs(
    result: Result, weights: Sequence[float], ops_ms: float, with_ops: bool, with_host: bool
) -> list[Cost]:
    """They add up to `ops_ms`, and `with_host` to that and the host's work. `weights` are those of the steps.

    A collective counts once, by its latency, which includes its launch op and its wait op.
    """
    collectives, places = defaultdict(list), {number: at for at, number in enumerate(result.trace.steps)}
    for row in result.collectives:
        collectives[row.rank, row.node].append(row)
    steps: dict[tuple[int, int], list[Cost]] = defaultdict(list)
    on_gpu = any(op.clock == "device" for op in result.ops)
    for op in result.ops:
        own = steps[op.rank, places.get(op.step or 0, 0)]
        timed = [row for row in collectives.pop((op.rank, op.node), ()) if row.replay_us is not None]
        own += (_collective(row, _scope(op)) for row in timed)
        if not timed and with_ops and op.replay_us is not None and op.kind != "wait":
            own.append(
                _op_cost(op, op.replay_us, on_gpu)._replace(samples_us=tuple(op.repeats_us or [op.replay_us]))
            )
    for row in (row for own in collectives.values() for row in own if row.replay_us is not None):
        steps[row.rank, 0].append(_collective(row, ""))
    ranks = len({rank for rank, _ in steps}) or 1
    costs = mean_step(list(steps.values()) or [[]], [weights[place] / ranks for _, place in steps], ranks)
    exposed_us = sum(row.exposed_us or 0.0 for row in result.collectives) / ranks / step_count(result)
    waiting_us = min(exposed_us, ops_ms * 1e3) - sum(
        each.critical_us for each in costs if each.kind == "transfer"
    )
    costs += [Cost("waiting", "waiting for other ranks", waiting_us, waiting_us)] if waiting_us > 0 else []
    costs = _fitted(costs, ops_ms * 1e3)
    if with_host and (whole := result.whole_step):
        exposed_ms = max(whole.median_ms - held_ms(result) - (result.step.median_ms or 0.0), 0.0)
        host_ms = (whole.host_ms or 0.0) + (whole.page_fault_ms or 0.0)
        costs.append(
            Cost("host", _HOST, host_ms * 1e3, (min(exposed_ms, host_ms) if on_gpu else host_ms) * 1e3)
        )
    return costs


def _collective(row: CollectiveRow, scope: str) -> Cost:
    shapes, time_us = f"{row.bytes:,} bytes on {len(row.group):,} ranks", row.replay_us or 0.0
    critical_us = time_us if row.exposed_us is None else min(row.exposed_us, time_us)
    return Cost(
        "transfer",
        row.kind,
        time_us,
        critical_us,
        shapes,
        scope,
        samples_us=tuple(row.repeats_us or [time_us]),
    )


def _op_cost(op: OpRow, time_us: float, on_gpu: bool) -> Cost:
    place = op.shapes, _scope(op), op.module or "", op.source or "", op.phase
    return Cost(
        "op",
        op.name,
        time_us,
        time_us,
        *place,
        kernels=(UNNAMED,) * on_gpu,
        is_fused=op.name.startswith("triton_"),
    )


def _scope(op: OpRow) -> str:
    return " / ".join(_STEP_COUNTER.sub("", label) for label in op.scope)


def _fitted(costs: list[Cost], step_us: float) -> list[Cost]:
    """Ops are timed apart from the step. They may overlap in it, or leave some of it."""
    critical_us = sum(each.critical_us for each in costs)
    if critical_us > step_us:
        return [each._replace(critical_us=each.critical_us * step_us / critical_us) for each in costs]
    return [*costs, Cost("other", _REST, step_us - critical_us, step_us - critical_us)]


def as_activity(ops: Iterable[Cost], activity: Activity, share: float = 1.0) -> list[Cost]:
    """A step as coarsely as a result keeps it: its ops, and one cost for each other part.

    `share` is that of its ops' time against the mean step's.
    """
    costs = [cost._replace(critical_us=cost.total_us) for cost in ops if cost.total_us]
    waiting_ms = activity.waiting_ms or 0.0
    rest: list[tuple[CostKind, str, float]] = [
        ("host", _HOST, activity.host_ms),
        ("loading", LOADING, activity.loading_ms),
        ("transfer", "collectives", activity.communication_ms - waiting_ms),
        ("waiting", "waiting for other ranks", waiting_ms),
        ("other", _REST, activity.latency_ms + activity.unknown_ms + activity.profiler_ms),
    ]
    factor = activity.compute_ms * 1e3 * share / (sum(each.total_us for each in costs) or 1.0)
    return [cost.times(factor) for cost in costs] + [
        Cost(kind, name, ms * 1e3, ms * 1e3) for kind, name, ms in rest
    ]


def original_ops(rows: list[OpRow], on_gpu: bool) -> Iterator[Cost]:
    """The outermost ones, as a profile has them."""
    remaining, clock = iter(rows), "device" if on_gpu else "host"
    for op in remaining:
        own = [op, *islice(remaining, op.outer.rows - 1)] if op.outer else [op]
        times_us = [
            (row.original_clock == clock and row.kind == "compute" and row.original_us) or 0.0 for row in own
        ]
        cost = _op_cost(op, op.outer.host_us if op.outer and not on_gpu else sum(times_us), on_gpu)
        inner = own[times_us.index(max(times_us))].name
        yield cost._replace(name=op.outer.name, shapes=op.outer.shapes, inner=inner) if op.outer else cost
