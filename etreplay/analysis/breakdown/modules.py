"""Op time and memory by module, as a tree in which repeated layers are folded into one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from etreplay.results.model import ModuleRow, OpRow, Result, copies
from etreplay.trace.limits import MODULE_DEPTH

Measure = Literal["replay_us", "original_us", "peak_bytes"]

_NUMBER = re.compile(r"(\d{1,9})", re.ASCII)
_LISTED_NUMBERS = 4


@dataclass
class Branch:
    """A module, or several that are alike, with all that they hold. Times are the mean over the ranks."""

    name: str  # Within its parent, such as "mlp" or "[0-11]".
    path: str = ""  # Empty for the whole step, and for the ops outside any module.
    module_class: str = ""
    count: int = 1  # How many modules are folded into it.
    source: str | None = None  # That of its own costliest op.
    totals: Counter[str] = field(default_factory=Counter)  # By Measure, and "backward_us".
    children: "list[Branch]" = field(default_factory=list)  # The costliest first.

    @property
    def class_text(self) -> str:
        return f"{self.count:,} x {self.module_class}" if self.count > 1 else self.module_class

    def walk(self, depth: int = 0) -> "Iterator[tuple[Branch, int]]":
        yield self, depth
        for child in self.children:
            yield from child.walk(depth + 1)


def measures(tree: Branch) -> list[Measure]:
    """The measures that the tree has values for. The first ranks its branches."""
    return [each for each in ("replay_us", "original_us", "peak_bytes") if tree.totals[each]]  # type: ignore[misc]


def module_tree(result: Result) -> Branch | None:
    """The result's modules with their op time, which on a GPU is kernel time. None if it has none."""
    if not any(op.module for op in result.ops):
        return None
    builder = _Builder(result)
    root = Branch("step", children=[*builder.branches([None], 0), *builder.outside_modules()])
    root.totals = sum((child.totals for child in root.children), Counter())
    ranking = next(iter(measures(root)), "replay_us")
    for branch, _ in root.walk():
        branch.children.sort(key=lambda child: -child.totals[ranking])
    return root


def folded_name(names: Sequence[str]) -> str:
    """One name for those that differ only in their numbers, such as "blocks.[0-11].mlp"."""
    parts = []
    for position, column in enumerate(zip(*map(_NUMBER.split, names), strict=False)):
        is_same = position % 2 == 0 or len(set(column)) == 1
        parts.append(column[0] if is_same else f"[{_number_ranges(sorted(set(map(int, column))))}]")
    return "".join(parts)


def without_numbers(name: str) -> str:
    return _NUMBER.sub("0", name)


def _number_ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    texts = ["-".join(map(str, run)) for run in runs]
    return ",".join(texts if len(texts) <= _LISTED_NUMBERS else [*texts[:2], "...", texts[-1]])


class _Builder:
    def __init__(self, result: Result) -> None:
        self._memory = result.memory
        self._ranks = copies(result)
        # Kernels and the host's own ops overlap, so the two are never added up.
        self._clocks = [
            "device" if any(getattr(op, side) == "device" for op in result.ops) else "host"
            for side in ("clock", "original_clock")
        ]
        self._ops: dict[str | None, list[OpRow]] = defaultdict(list)
        for op in result.ops:
            self._ops[op.module].append(op)
        rows = {path: ModuleRow(path, ops[0].module_class or "") for path, ops in self._ops.items() if path}
        rows |= {row.path: row for row in result.modules}
        self._children: dict[str | None, list[ModuleRow]] = defaultdict(list)
        for row in rows.values():
            self._children[row.parent if row.parent in rows else None].append(row)

    def branches(self, parents: Sequence[str | None], depth: int) -> list[Branch]:
        """The children of these modules, which are folded into one."""
        alike: dict[object, list[ModuleRow]] = defaultdict(list)
        for row in (row for parent in parents for row in self._children[parent] if depth < MODULE_DEPTH):
            alike[without_numbers(_own_name(row)), row.module_class, self._work(row.path, depth)].append(row)
        return [self._branch(rows, depth) for rows in alike.values()]

    def outside_modules(self) -> list[Branch]:
        by_phase: dict[str, list[OpRow]] = defaultdict(list)
        for op in self._ops[None]:
            by_phase[op.phase if op.phase in ("optimizer", "data") else "outside modules"].append(op)
        branches = {
            name: Branch(f"({name})", source=_source(ops), totals=self._times(ops))
            for name, ops in by_phase.items()
        }
        if ops := by_phase.get("outside modules"):
            branches["outside modules"].children = self._lines(ops)
        if self._memory.by_module and (parts := self._memory.parts):
            rest = (self._memory.peak_bytes or self._memory.estimated_peak_bytes or 0) - sum(
                self._memory.by_module.values()
            )
            state = min(parts.optimizer_state_bytes, max(rest, 0))
            for name, nbytes in (("optimizer", state), ("outside modules", rest - state)):
                if nbytes > 0:
                    branches.setdefault(name, Branch(f"({name})")).totals["peak_bytes"] = nbytes
        return list(branches.values())

    def _lines(self, ops: list[OpRow]) -> list[Branch]:
        """Code outside any module, such as a loss, has only its source lines to tell its parts apart."""
        by_line: dict[str, list[OpRow]] = defaultdict(list)
        for op in ops:
            if op.source:
                by_line[op.source].append(op)
        return [Branch(line, totals=self._times(own)) for line, own in by_line.items() if len(by_line) > 1]

    def _branch(self, rows: list[ModuleRow], depth: int) -> Branch:
        paths = [row.path for row in rows]
        ops = [op for path in paths for op in self._ops[path]]
        children = self.branches(paths, depth + 1)
        totals = sum((child.totals for child in children), self._times(ops))
        totals["peak_bytes"] += sum(self._memory.by_module.get(path, 0) for path in paths)
        name = folded_name([_own_name(row) for row in rows])
        return Branch(
            name, folded_name(paths), rows[0].module_class, len(rows), _source(ops), totals, children
        )

    def _work(self, path: str, depth: int) -> frozenset[object]:
        """What its forward pass runs. Backward is left out, since a first layer's has less to do."""
        own = {(op.name, op.shapes) for op in self._ops[path] if op.phase != "backward"}
        below = self._children[path] if depth < MODULE_DEPTH else []
        return frozenset({*own, *((_own_name(row), self._work(row.path, depth + 1)) for row in below)})

    def _times(self, ops: list[OpRow]) -> Counter[str]:
        totals: dict[str, float] = defaultdict(float)
        for op in ops:
            if op.clock == self._clocks[0]:
                totals["replay_us"] += (op.replay_us or 0.0) / self._ranks
                totals["backward_us"] += (op.replay_us or 0.0) / self._ranks * (op.phase == "backward")
            if op.original_clock == self._clocks[1]:
                totals["original_us"] += (op.original_us or 0.0) / self._ranks
        return Counter(totals)


def _own_name(row: ModuleRow) -> str:
    return row.path.removeprefix(f"{row.parent}.")


def _source(ops: list[OpRow]) -> str | None:
    costliest = max(ops, key=lambda op: op.replay_us or op.original_us or 0.0, default=None)
    return costliest.source if costliest else None
