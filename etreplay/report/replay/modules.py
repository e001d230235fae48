"""What a report says of modules: their tree, and each call of the outermost."""

import heapq
from itertools import count

from etreplay.analysis.breakdown.differences import costliest
from etreplay.analysis.breakdown.modules import Branch, measures, module_tree
from etreplay.core.recorded import CALL_LABEL
from etreplay.report import units
from etreplay.report.document import Table, part_note
from etreplay.results.model import Result

_LEAST_SHARE = 0.01


def module_table(result: Result, limit: int) -> Table:
    tree = module_tree(result)
    if tree is None or not measures(tree):
        return Table("By module", [], [])
    ranking = measures(tree)[0]
    shown, rows, depths = _costliest_branches(tree, limit), [], []
    time = units.durations(tree.totals[each] for each in ("replay_us", "original_us"))

    def add(branch: Branch, depth: int, prefix: str = "") -> None:
        name, own = prefix + branch.name, branch.totals
        if _only_holds(branch):
            add(branch.children[0], depth, f"{name}.")
            return
        known = {
            each: own[each] if each in measures(tree) else None
            for each in ("replay_us", "original_us", "peak_bytes")
        }
        share = units.percent(own[ranking] / tree.totals[ranking])
        times = time(known["replay_us"]), share, time(known["original_us"])
        rows.append([name, branch.class_text, branch.source or "", *times, units.size(known["peak_bytes"])])
        depths.append(depth)
        for child in branch.children:
            if id(child) in shown:
                add(child, depth + 1)

    for top in tree.children:
        if id(top) in shown:
            add(top, 0)
    headers = ["Module", "Class", "Source", "Replay", "Of op time", "Original", "At the peak"]
    note = "Each row includes those below it, and its backward pass. --subgraph MODULE replays one alone."
    return Table("By module", headers, rows, 3, note, depths, single_lines=True)


def _only_holds(branch: Branch) -> bool:
    """Such as a ModuleList of equal layers, whose row would repeat that of its child."""
    is_outermost = branch.name.partition("_")[0] == branch.module_class
    return not is_outermost and len(branch.children) == 1 and branch.totals == branch.children[0].totals


def _costliest_branches(tree: Branch, limit: int) -> set[int]:
    """By `id`. With a branch come those above it."""
    ranking, order, shown, rows = measures(tree)[0], count(), set(), 0
    candidates = [(0.0, 0, tree)]
    while candidates and rows <= limit:
        branch = heapq.heappop(candidates)[2]
        shown.add(id(branch))
        rows += not _only_holds(branch)
        for child in branch.children:
            if max(child.totals[each] / tree.totals[each] for each in measures(tree)) >= _LEAST_SHARE:
                heapq.heappush(candidates, (-child.totals[ranking], -next(order), child))
    return shown


def model_calls_table(result: Result, limit: int) -> Table:
    """A row for each call of the model in a step such as `generate`: the prefill, then decodes."""
    labels = dict.fromkeys(label for op in result.ops for label in op.scope if CALL_LABEL.fullmatch(label))
    groups = costliest(result, "call") if len(labels) > 1 else []
    if any(group.clock != "host" for group in groups):
        groups = [group for group in groups if group.clock != "host"]
    order = {label: position for position, label in enumerate(labels)}
    groups.sort(key=lambda group: order[group.name])
    time = units.durations(value for group in groups for value in (group.replay_us, group.original_us))
    rows = [
        [group.name, f"{group.calls:,}", time(group.replay_us), time(group.original_us)]
        for group in groups[:limit]
    ]
    note = f"Op time. --subgraph CALL replays one alone. {part_note(limit, len(groups))}"
    return Table("Calls of the model", ["Call", "Ops", "Replay", "Original"], rows, 1, note.strip())
