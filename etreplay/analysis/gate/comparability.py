"""Checks beside step time: can two results be compared, how do their set-ups differ, did one do less?"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from etreplay.analysis.breakdown.original import coverage_by_time, share_that_ran
from etreplay.analysis.stats import ADVISED_PROCESSES, MIN_PROCESSES, repeat_medians
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.text import first_few
from etreplay.results.model import Result, lost_ops, site_texts, step_count

VARYING_BATCHES = "The batches vary, and the two sides had other ones."
MORE_STEPS = "Seed the data, or record more steps with --steps."
_NAMED_OPS = 5
_MIN_COVERAGE = 0.8  # The share of the work that must replay for a verdict of `unchanged`.
_MAX_COVERAGE_DROP = 0.1  # Shares of time come from one profile each, so a smaller drop may be noise.


@dataclass(frozen=True)
class SetupDifference:
    name: str  # Its place in the result file, such as environment.torch.
    base: Any
    new: Any


def check_comparable(result: Result, source: str) -> None:
    medians = repeat_medians(result)
    if result.settings.get("dry_run") or not medians:
        what = "is a dry run" if result.settings.get("dry_run") else "holds no step times, like a dry run,"
        raise InputError(
            f"{source} {what} and cannot be compared by time. Use --by work, or replay with --repeats "
            f"{ADVISED_PROCESSES} and without --dry-run."
        )
    if len(medians) < MIN_PROCESSES:
        repeats = "repeat" if len(medians) == 1 else "repeats"
        raise InputError(
            f"{source} has {len(medians)} {repeats}, too few to tell a regression "
            f"from the noise between processes. It takes at least {MIN_PROCESSES}; replay with "
            f"--repeats {ADVISED_PROCESSES}, or use --by work."
        )
    if min(medians) < 1e-9:
        raise InputError(f"{source} has steps that took no time, so no ratio can be formed. Replay it again.")


def setup_differences(base: Result, new: Result) -> list[SetupDifference]:
    return differing(_setup(base), _setup(new))


def differing(before: dict[str, Any], after: dict[str, Any]) -> list[SetupDifference]:
    return [
        SetupDifference(name, before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def replay_failures(base: Result, new: Result) -> list[Notice]:
    """Failures whatever the step time is: the new run did less work, or its work cannot be trusted."""
    lost = None if _lost_coverage(base, new) else _lost_time(base, new)
    return [*filter(None, [lost, _lost_communication(base, new)]), *trace_failures(base, new)]


def trace_failures(base: Result, new: Result) -> list[Notice]:
    """The failures that need no timing: lost coverage, mismatches and salvaged traces."""
    found = [_lost_coverage(base, new), _mismatches(new)]
    for side, result in (("base", base), ("new", new)):
        if result.trace.salvaged:
            message = f"The {side} result comes from a salvaged trace, which may lack ops. Record it again."
            found.append(Notice("salvaged", message))
    return [notice for notice in found if notice]


def low_coverage(base: Result, new: Result) -> Notice | None:
    """A notice if too little of the original replays to call it unchanged: the rest may have changed."""
    shares = [share_that_ran(result) for result in (base, new)]
    if all(share is not None and share >= _MIN_COVERAGE for share in shares):
        return None
    amount = "an unknown part" if None in shares else f"{min(filter(None, shares), default=0):.0%}"
    message = (
        f"What replays is unchanged, but that is only {amount} of the original's work, and a change in the "
        "rest would not show. The results list what is skipped, and why."
    )
    return Notice("inconclusive", message)


def other_shapes(base: Result, new: Result) -> list[Notice]:
    """A batch of another shape looks like a change in the model."""
    found = []
    if not (base.trace.steps or new.trace.steps) and [op.name for op in base.ops] == [
        op.name for op in new.ops
    ]:
        reshaped = [
            (old, now) for old, now in zip(base.ops, new.ops, strict=True) if old.shapes != now.shapes
        ]
        if len(reshaped) > len(base.ops) / 4:
            old, now = reshaped[0]
            message = (
                f"Both traces have the same ops, but {len(reshaped):,} have other shapes, first {old.name}: "
                f"{old.shapes} before, {now.shapes} now. If the model is the same, the batches differ: "
                "seed the data or pad it to a fixed length."
            )
            found.append(Notice("other_shapes", message))
    return found


def knows_more_memory(base: Result, new: Result) -> bool:
    """A true peak above a lower bound is no sign of a change."""
    rose = (new.memory.peak_bytes or 0) > (base.memory.peak_bytes or math.inf)
    return rose and base.memory.lower_bound and not new.memory.lower_bound


def inherited_warnings(base: list[Notice], new: list[Notice]) -> list[Notice]:
    """The two sides' own warnings, each with its side."""
    warnings = []
    for notice in dict.fromkeys([*base, *new]):
        side = "Base" if notice not in new else "New" if notice not in base else "Both"
        warnings.append(Notice(notice.code, f"{side}: {notice.message}"))
    return warnings


def _setup(result: Result) -> dict[str, Any]:
    trace = {name: getattr(result.trace, name) for name in ("name", "digest", "world_size", "step")}
    environment: dict[str, Any] = dict(result.environment)
    variables = environment.pop("variables", {})
    settings = {"hold": [], **result.settings}
    parts = {"trace": trace, "environment": environment, "env": variables, "settings": settings}
    return {f"{part}.{name}": value for part, values in parts.items() for name, value in values.items()}


def _lost_coverage(base: Result, new: Result) -> Notice | None:
    before, after = (Counter(skip.name for skip in lost_ops(result)) for result in (base, new))
    lost = after - Counter(
        {name: count * step_count(new) // step_count(base) for name, count in before.items()}
    )
    if base.trace.varies or new.trace.varies:  # A longer batch may call them more often.
        lost = Counter({name: count for name, count in after.items() if name not in before})
    if lost:
        sites = site_texts(new)
        first = {skip.name: sites.get((skip.rank, skip.node), "") for skip in reversed(new.coverage.skipped)}
        names = first_few(
            [f"{name} ({count:,}){first[name]}" for name, count in lost.most_common()], _NAMED_OPS
        )
        return Notice(
            "lost_coverage", f"Coverage fell: the new run skips ops that the base did not: {names}."
        )

    # A different trace may rightly have fewer ops, so there the selection flags are compared too.
    fewer = _not_lost(new) < _not_lost(base)
    same_trace = base.trace.digest == new.trace.digest
    narrowed = not same_trace and _is_narrower(new, base) and (fewer or new.coverage.partial)
    if narrowed or (same_trace and fewer):
        counts = f"{new.coverage.replayed:,} ops where the base replayed {base.coverage.replayed:,}"
        advice = "Give both runs the same --ops, --subgraph, --skip, --hold, --step and --rank"
        return Notice(
            "lost_coverage", f"Coverage fell: the new run left work out, replaying {counts}. {advice}."
        )
    return None


def _not_lost(result: Result) -> int:
    """An earlier release counted a lone rank's collectives as replayed."""
    return result.coverage.replayed + len(result.coverage.skipped) - len(lost_ops(result))


def _lost_time(base: Result, new: Result) -> Notice | None:
    shares = coverage_by_time(base), coverage_by_time(new)
    if shares[0] is not None and shares[1] is not None and shares[0] - shares[1] > _MAX_COVERAGE_DROP:
        message = f"Coverage fell from {shares[0]:.0%} of the original's time to {shares[1]:.0%}."
        return Notice("lost_coverage", message)
    return None


def _is_narrower(new: Result, base: Result) -> bool:
    choices = [(new.settings.get(name), base.settings.get(name)) for name in ("ops", "subgraph", "skip")]
    return any(now and now not in ("all", before) for now, before in choices)


def _lost_communication(base: Result, new: Result) -> Notice | None:
    if new.trace.world_size > 1 and base.step.rank_median_ms and not new.step.rank_median_ms:
        return Notice("lost_coverage", "The new run is one rank alone, so its communication was not timed.")
    return None


def _mismatches(new: Result) -> Notice | None:
    if not new.verification or not new.verification.mismatches:
        return None
    first = new.verification.mismatches[0]
    op = first.name + site_texts(new).get((first.rank, first.node), "")
    return Notice("mismatch", f"The new run failed --verify, first on the {first.what} of {op}.")
