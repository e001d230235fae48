"""One result from the results of several ranks or repeats."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from statistics import median, median_low
from typing import Any, TypeVar

from etreplay.analysis.breakdown.bandwidth import fill_bandwidth
from etreplay.analysis.stats import median_of_known
from etreplay.core.gpu_state import typical_state
from etreplay.core.notice import once_each
from etreplay.results.model import (
    CollectiveRow,
    Coverage,
    InputCounts,
    Memory,
    OpRow,
    Original,
    ReferenceTurn,
    Result,
    StepTime,
    Verification,
    WholeStep,
)

AnyResult = TypeVar("AnyResult", bound=Result)
Row = TypeVar("Row", OpRow, CollectiveRow)
Item = TypeVar("Item")

_OP_TIMES = ("replay_us", "replay_host_us", "replay_start_us")
_COLLECTIVE_TIMES = ("replay_us", "exposed_us", "custom_us")


def merge_ranks(results: Sequence[AnyResult]) -> AnyResult:
    """Join one repeat's ranks, given in rank order. A step is over when its slowest rank is."""
    if len(results) == 1:
        return results[0]
    return replace(
        results[0],
        trace=replace(results[0].trace, salvaged=any(result.trace.salvaged for result in results)),
        coverage=_summed_coverage([result.coverage for result in results]),
        step=_slowest_steps([result.step for result in results]),
        whole_step=_slowest_whole_step(results),
        memory=_largest_memory(results),
        original=_job_original(results),
        inputs=InputCounts(*map(sum, zip(*(astuple(result.inputs) for result in results), strict=True))),
        ops=[op for result in results for op in result.ops],
        modules=list({row.path: row for result in results for row in result.modules}.values()),
        collectives=[row for result in results for row in result.collectives],
        verification=_joined_verification(results),
        gpu_state=typical_state(result.gpu_state for result in results),
        warnings=once_each(notice for result in results for notice in result.warnings),
    )


def merge_repeats(results: Sequence[AnyResult]) -> AnyResult:
    """Join replays of one trace made in separate processes, keeping each one's samples apart."""
    least_covered = min(results, key=lambda result: result.coverage.replayed)
    samples = [list(repeat) for result in results for repeat in result.step.samples_ms]
    by_rank = [result.step.rank_median_ms for result in results if result.step.rank_median_ms]
    turns = [repeat for result in results for repeat in result.step.reference or ()]
    merged = replace(
        least_covered,
        step=StepTime(
            median_ms=median_of_known(sample for repeat in samples for sample in repeat),
            samples_ms=samples,
            setup_s=_reduce_known(max, (result.step.setup_s for result in results)),  # Later ones hit caches.
            rank_median_ms=[median(times) for times in zip(*by_rank, strict=True)] or None,
            page_faults=_reduce_known(median_low, (result.step.page_faults for result in results)),
            reference=turns if len(turns) == len(samples) else None,
            restore_ms=median_of_known(result.step.restore_ms for result in results),
        ),
        whole_step=_pooled_whole_step(results),
        memory=_largest_memory(results),
        ops=_median_rows(least_covered.ops, [result.ops for result in results], _OP_TIMES),
        collectives=_median_rows(
            least_covered.collectives, [result.collectives for result in results], _COLLECTIVE_TIMES
        ),
        verification=_joined_verification(results),
        gpu_state=typical_state(result.gpu_state for result in results),
        warnings=_distinct(notice for result in results for notice in result.warnings),
    )
    fill_bandwidth(merged)
    return merged


def _reduce_known(reduce: Callable[[list[Any]], Any], values: Iterable[Any]) -> Any:
    """`reduce` of the values that were measured, or None if none was."""
    known = [value for value in values if value is not None]
    return reduce(known) if known else None


def _distinct(items: Iterable[Item]) -> list[Item]:
    return list({repr(item): item for item in items}.values())


def _summed_coverage(parts: list[Coverage]) -> Coverage:
    return Coverage(
        ops=sum(part.ops for part in parts),
        replayed=sum(part.replayed for part in parts),
        substituted=sum(part.substituted for part in parts),
        skipped=[skip for part in parts for skip in part.skipped],
        substitutions=[substitution for part in parts for substitution in part.substitutions],
        outside=dict(sum((Counter(part.outside) for part in parts), Counter())),
        skipped_kernels=[kernel for part in parts for kernel in part.skipped_kernels],
        partial=any(part.partial for part in parts),
        hidden_work=any(part.hidden_work for part in parts),
    )


def _slowest_steps(steps: list[StepTime]) -> StepTime:
    setup_s = _reduce_known(max, (step.setup_s for step in steps))
    by_rank = [[sample for repeat in step.samples_ms for sample in repeat] for step in steps]
    if not all(by_rank):
        return StepTime(setup_s=setup_s)
    slowest = [max(samples) for samples in zip(*by_rank, strict=True)]
    faults = _reduce_known(max, (step.page_faults for step in steps))
    restore_ms = _reduce_known(max, (step.restore_ms for step in steps))
    medians = [median(samples) for samples in by_rank]
    return StepTime(median(slowest), [slowest], setup_s, medians, faults, _slowest_turns(steps), restore_ms)


def _slowest_turns(steps: list[StepTime]) -> list[list[ReferenceTurn]] | None:
    by_rank = [map(astuple, step.reference[0]) for step in steps if step.reference]
    turns = [ReferenceTurn(*map(max, zip(*own, strict=True))) for own in zip(*by_rank, strict=True)]
    return [turns] if turns else None


def _slowest_whole_step(results: Sequence[Result]) -> WholeStep | None:
    """The parts are those of the rank with the most host work. Every rank's time includes waiting for it."""
    ranks = [result.whole_step for result in results if result.whole_step]
    if len(ranks) < len(results):
        return None
    slowest = [max(samples) for samples in zip(*(rank.samples_ms[0] for rank in ranks), strict=True)]
    busiest = max(range(len(ranks)), key=lambda rank: ranks[rank].host_ms or 0.0)
    return replace(
        ranks[busiest],
        rank=busiest,
        held_ms=_reduce_known(max, (rank.held_ms for rank in ranks)),
        median_ms=median(slowest),
        samples_ms=[slowest],
        rank_median_ms=[rank.median_ms for rank in ranks],
    )


def _pooled_whole_step(results: Sequence[Result]) -> WholeStep | None:
    repeats = [result.whole_step for result in results if result.whole_step]
    if not repeats:
        return None
    samples = [list(own) for repeat in repeats for own in repeat.samples_ms]
    by_rank = [repeat.rank_median_ms for repeat in repeats if repeat.rank_median_ms]
    return WholeStep(
        median(sample for own in samples for sample in own),
        samples,
        [median(times) for times in zip(*by_rank, strict=True)] or None,
        median_of_known(repeat.host_ms for repeat in repeats),
        _reduce_known(median_low, (repeat.page_faults for repeat in repeats)),
        median_of_known(repeat.page_fault_ms for repeat in repeats),
        median_of_known(repeat.device_busy_ms for repeat in repeats),
        repeats[0].rank,
        median_of_known(repeat.held_ms for repeat in repeats),
    )


def _largest_memory(results: Sequence[Result]) -> Memory:
    """What the peak consists of comes from the fullest."""
    parts = [result.memory for result in results]
    return replace(
        max(parts, key=lambda memory: memory.peak_bytes or memory.estimated_peak_bytes or 0),
        estimated_peak_bytes=_reduce_known(max, (memory.estimated_peak_bytes for memory in parts)),
        input_bytes=_reduce_known(max, (memory.input_bytes for memory in parts)),
        lower_bound=any(memory.lower_bound for memory in parts),
    )


def _job_original(results: Sequence[Result]) -> Original:
    """The slowest rank's original. Ranks without a profile count as unlinked."""
    slowest = max((result.original for result in results), key=lambda original: original.step_ms or 0)
    state = typical_state(result.original.gpu_state for result in results)
    peak_bytes = _reduce_known(max, (result.original.peak_bytes for result in results))
    slowest = replace(slowest, peak_bytes=peak_bytes, gpu_state=state)
    ops = sum(result.coverage.ops for result in results)
    if not ops or all(result.original.linked is None for result in results):
        return slowest
    linked = sum((result.original.linked or 0) * result.coverage.ops for result in results) / ops
    op_source = slowest.op_source or _reduce_known(max, (result.original.op_source for result in results))
    return replace(slowest, linked=linked, op_source=op_source)


def _joined_verification(results: Sequence[Result]) -> Verification | None:
    parts = [result.verification for result in results if result.verification]
    if not parts:
        return None
    scalars = {(row.rank, row.node): row for part in parts for row in part.scalars}
    return Verification(
        mismatches=_distinct(mismatch for part in parts for mismatch in part.mismatches),
        scalars=list(scalars.values()),
        checks=_distinct(check for part in parts for check in part.checks),
    )


def _median_rows(rows: list[Row], repeats: list[list[Row]], times: tuple[str, ...]) -> list[Row]:
    """`rows`, with each field in `times` replaced by its median over the repeats."""
    tables = [_by_node(repeat) for repeat in repeats]
    merged = []
    for key, row in _by_node(rows).items():
        skipped = isinstance(row, OpRow) and row.status == "skipped"
        matches = [row] if skipped else [table[key] for table in tables if key in table]
        changes: dict[str, Any] = {
            name: median_of_known(getattr(match, name) for match in matches) for name in times
        }
        changes["repeats_us"] = [match.replay_us for match in matches if match.replay_us is not None] or None
        if isinstance(row, CollectiveRow):
            verdicts = [vars(match)["custom_matches"] for match in matches]
            changes["custom_matches"] = _reduce_known(all, verdicts)
        merged.append(replace(row, **changes))
    return merged


def _by_node(rows: list[Row]) -> dict[tuple[int, int, int], Row]:
    """Rows by rank, node and occurrence. A node can have several rows, as a batch of sends does."""
    seen: Counter[tuple[int, int]] = Counter()
    table = {}
    for row in rows:
        seen[row.rank, row.node] += 1
        table[row.rank, row.node, seen[row.rank, row.node]] = row
    return table
