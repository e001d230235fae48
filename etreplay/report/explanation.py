"""What the reports say of the original's timeline."""

import shlex

from etreplay.core.recorded import describe_site
from etreplay.report.demangling import demangled
from etreplay.report.document import Document, Section, Table, clipped, part_note
from etreplay.report.units import counted, duration, durations, percent, step_time
from etreplay.results.explanation import (
    MOST_ERROR,
    Activity,
    Explanation,
    JobFindings,
    LateWork,
    WhatIf,
    leading,
)

_DOMINANT_SHARE = 0.25
_LEAST_SHARE = 0.0005  # A smaller part would read as nothing.
_NAME_WIDTH, _RANK_ROWS = 70, 16
_PARTS = {"gpu": "every kernel", "host": "the host's work", "network": "transfers", "loading": "loading"}


def explanation_document(found: Explanation) -> Document:
    activity = leading(found)
    assert activity is not None
    facts = [*activity_facts(activity, found), ("Bound by", describe_bound(activity))]
    facts += [("Host", describe_host_work(activity)), ("Late rank", describe_late_rank(found))]
    tables: list[Section] = [savings_table(found), ranks_table(found.activities, found.late_rank, _RANK_ROWS)]
    subject = f"on rank {activity.rank}" if len(found.activities) > 1 else ""
    return Document(f"A step takes {step_time(activity.step_ms)}", subject, "neutral", facts, tables)


def activity_facts(activity: Activity, findings: JobFindings, whose: str = "") -> list[tuple[str, str]]:
    """`whose` begins the labels, where they could be taken for the replay's."""
    facts = [("step", describe_step(activity)), ("time", describe_parts(activity))]
    if (error := findings.timeline_error) and abs(error) > MOST_ERROR:
        text = (
            f"gives the step back {error:+.1%} off, so what-ifs are withheld: some wait is not in the profile"
        )
        facts.append(("timeline", text))
    return [(f"{whose} {label}".strip().capitalize(), text) for label, text in facts]


def describe_step(activity: Activity) -> str:
    text, periods_ms = f"{step_time(activity.step_ms)} in the profile", activity.periods_ms
    if len(periods_ms) < 2:
        return f"{text}, from one step"
    spread = f"{step_time(min(periods_ms))} to {step_time(max(periods_ms))}"
    text += f", from one step's end to the next ({spread} over {len(periods_ms):,})"
    if activity.cycle_steps:
        text += f"; the mean over a cycle of {activity.cycle_steps} steps that differ"
        if activity.cycle_updates and activity.cycle_updates < activity.cycle_steps:
            text += f", with {counted(activity.cycle_updates, 'optimizer update')}"
    return text


def _parts_ms(activity: Activity) -> dict[str, float]:
    """They add up to the step."""
    communication = {"communication": activity.communication_ms}
    if activity.transfer_ms is not None and activity.waiting_ms is not None:
        communication = {"transfer": activity.transfer_ms, "waiting for other ranks": activity.waiting_ms}
    return {
        "compute": activity.compute_ms,
        **communication,
        "host work": activity.host_ms,
        "loading": activity.loading_ms,
        "starting kernels": activity.latency_ms,
        "the profiler's overhead": activity.profiler_ms,
        "unknown": activity.unknown_ms,
    }


def visible_parts_ms(activity: Activity) -> dict[str, float]:
    return {name: ms for name, ms in _parts_ms(activity).items() if ms >= _LEAST_SHARE * activity.step_ms}


def describe_parts(activity: Activity) -> str:
    parts = visible_parts_ms(activity)
    text = ", ".join(
        f"{name} {duration(ms * 1e3)} ({percent(min(ms / activity.step_ms, 1))})"
        for name, ms in parts.items()
    )
    if "communication" in parts:
        text += "; without the other ranks' files, transfer cannot be told from waiting"
    if activity.overlapped_ms >= _LEAST_SHARE * activity.step_ms:
        text += f"; {duration(activity.overlapped_ms * 1e3)} more of communication is hidden behind compute"
    if activity.unknown_ms > _DOMINANT_SHARE * activity.step_ms:
        text += "; the profiler lost kernels, so what ran in the unknown part is not in the file"
    return text


def describe_bound(activity: Activity) -> str:
    path = activity.critical
    times_ms = {
        "compute": path.compute_ms,
        "memory": path.memory_ms,
        "other kernels" if path.compute_ms or path.memory_ms else "kernels": path.other_kernels_ms,
        "communication": path.communication_ms,
        "host": path.host_ms,
        "profiler": path.profiler_ms,
        "unknown": path.unknown_ms,
    }
    shares = {name: min(ms / activity.step_ms, 1) for name, ms in times_ms.items()}
    ranked = sorted((name for name in shares if shares[name] >= 0.01), key=lambda name: -shares[name])
    listed = ", ".join(
        f"{name if activity.on_gpu else name.replace('kernels', 'ops')} {percent(shares[name])}"
        for name in ranked
    )
    return f"{activity.bound or 'unknown'}: the critical path is {listed}"


def describe_host_work(activity: Activity) -> str:
    """The host's longest work, if that is much of a host-bound step."""
    if activity.bound != "host" or activity.longest_host_ms <= _DOMINANT_SHARE * activity.step_ms:
        return ""
    return f"{step_time(activity.longest_host_ms)} pass {activity.longest_host_work}"


def describe_late_rank(findings: JobFindings) -> str:
    if findings.late_rank is None:
        return ""
    places = "; ".join(map(_describe_late_work, findings.late_work))
    extra = step_time(findings.late_by_ms)
    return f"rank {findings.late_rank}, with {extra} more work in a step than the others: {places}"


def _describe_late_work(work: LateWork) -> str:
    phase = "" if work.phase in ("data", None) else f" ({work.phase})"
    what = clipped(demangled([work.what])[0], _NAME_WIDTH) + describe_site(work.module, work.source)
    return f"{duration(work.extra_ms * 1e3)} of {what}{phase}"


def describe_what_if(what_if: WhatIf) -> str:
    changes = [f"{name}={factor:g}" for name, factor in what_if.factors.items()]
    asked = " and ".join([*changes, *([f"network {what_if.network}"] if what_if.network else [])])
    if what_if.predicted_ms is None:
        return f"{asked}: withheld, since the timeline does not give the recorded step back"
    change = f"{what_if.predicted_ms / what_if.step_ms - 1:+.1%}"
    text = f"{asked}: {step_time(what_if.predicted_ms)} in place of {step_time(what_if.step_ms)} ({change})."
    return " ".join([text, *what_if.caveats])


def savings_table(findings: JobFindings) -> Table:
    time = durations(each.saves_ms * 1e3 for each in findings.savings)
    rows = [[_PARTS.get(each.name, each.name), time(each.saves_ms * 1e3)] for each in findings.savings]
    name = findings.savings[0].name if findings.savings else ""
    name = name if len(name) <= _NAME_WIDTH else name[:_NAME_WIDTH].partition("[")[0] + "*"
    note = f"If that alone took no time. For a factor, pass inspect --what-if {shlex.quote(f'{name}=2')}"
    return Table("What would gain most", ["Faster", "Saves at best"], rows, 1, note, width=_NAME_WIDTH)


def rank_name(rank: int, late_rank: int | None) -> str:
    return f"{rank} (late)" if rank == late_rank else str(rank)


def ranks_table(activities: list[Activity], late_rank: int | None, limit: int) -> Table:
    """Those that wait least come first, so that a late rank stands out among hundreds."""
    ranked = (
        sorted(activities, key=lambda each: (each.rank != late_rank, each.communication_ms))
        if len(activities) > 1
        else []
    )
    time = durations(each.step_ms * 1e3 for each in ranked)
    shown = {name for each in ranked for name in visible_parts_ms(each)}
    names = [
        name for name in dict.fromkeys(name for each in ranked for name in _parts_ms(each)) if name in shown
    ]
    rows = [
        [
            rank_name(each.rank, late_rank),
            time(each.step_ms * 1e3),
            *(time(_parts_ms(each).get(name, 0.0) * 1e3 or None) for name in names),
        ]
        for each in ranked[:limit]
    ]
    headers = ["Rank", "Step", *(name.partition(" for ")[0].capitalize() for name in names)]
    return Table(
        "Where each rank's step went, in the original", headers, rows, 1, part_note(limit, len(ranked))
    )
