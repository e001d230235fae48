"""What a mode does with a program, as `Result.plan` tells it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from etreplay.graph.model import WAIT as WAIT_OP
from etreplay.graph.streams import compute_streams
from etreplay.program.model import CALL, ISSUE, WAIT, Instruction, Program
from etreplay.program.regions import Cut
from etreplay.program.streams import plan_streams, replayed_streams

Plan = dict[str, Any]


def merged(*plans: Plan) -> Plan:
    """An op that ends both a region and a graph is listed once."""
    plan = {key: value for each in plans for key, value in each.items()}
    plan["summary"] = [line for each in plans for line in each.get("summary", ())]
    breaks = {(row["node"], row["name"]): row for each in plans for row in each.get("breaks", ())}
    return plan | {"breaks": sorted(breaks.values(), key=lambda row: row["node"])}


def describe_regions(program: Program, cut: Cut) -> Plan:
    regions, share, outside = _counts(program, cut)
    line = f"{share:.1%} of ops compiled, in {regions:,} region(s); {outside:,} op(s) run eagerly"
    reads = count_ops(step for step in cut.groups if isinstance(step, Instruction) and step not in cut.breaks)
    line += f", {reads:,} of them host reads that wait for their region's end" * bool(reads)
    return {"summary": [line], "breaks": _breaks(cut), "regions": regions, "compiled_share": share}


def describe_compiling(seconds: float, cached: int) -> Plan:
    line = f"Compiling took {seconds:,.1f} s, with {cached:,} region(s) from Inductor's cache"
    return {"summary": [line], "compile_s": seconds, "cached_regions": cached}


def describe_graphs(program: Program, cut: Cut, lifted: int) -> Plan:
    graphs, share, outside = _counts(program, cut)
    line = f"{share:.1%} of ops captured, in {graphs:,} CUDA graph(s); {outside:,} op(s) run outside"
    line += f", {lifted:,} of them moved before or after" * bool(lifted)
    return {"summary": [line], "breaks": _breaks(cut), "graphs": graphs, "captured_share": share}


def describe_streams(program: Program, compiled: bool = False) -> Plan:
    if program.placement.target.type != "cuda":
        return {}
    recorded, streams = compute_streams(program.graph), replayed_streams(program)
    count, events = 1, 0
    if not recorded:
        line = "The original's streams are unknown without its Kineto file, so one stream runs all ops"
    elif len(recorded) == 1:
        line = "One stream, as in the original"
    elif compiled or not streams:
        cause = "compiled regions run on one" if compiled else "each GPU uses its default stream here"
        line = f"The original ran on {len(recorded)} streams, but {cause}"
    else:
        count, events = len(streams), len(plan_streams(program.instructions, streams).events)
        line = f"{count} streams, as in the original, with {events:,} event(s) between them"
    return {"summary": [line], "streams": count, "recorded_streams": len(recorded) or None, "events": events}


def count_ops(steps: Iterable[Instruction]) -> int:
    return len({step.op for step in steps if step.role in (CALL, ISSUE)})


def _counts(program: Program, cut: Cut) -> tuple[int, float, int]:
    """Views count as inside, where they cost nothing. Waits are no ops here."""
    blocks = sum(isinstance(group, list) for group in cut.groups)
    outside = count_ops(group for group in cut.groups if not isinstance(group, list))
    total = count_ops(each for each in program.instructions if each.op.kind != WAIT_OP)
    return blocks, 1 - outside / total if blocks and total else 0.0, outside


def _breaks(cut: Cut) -> list[dict[str, Any]]:
    rows = []
    for step, reason in cut.breaks.items():
        op = step.awaited[0] if step.role == WAIT else step.op
        rows.append({"node": op.id, "name": op.name, "reason": reason})
    return rows
