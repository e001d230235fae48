"""One verdict on two folders of results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from etreplay.analysis.diff.attribution import OpChange
from etreplay.analysis.diff.work import Cause
from etreplay.analysis.gate.by_time import Comparison
from etreplay.analysis.gate.by_work import WorkComparison
from etreplay.analysis.stats import Gate, Verdict
from etreplay.core.errors import InputError
from etreplay.core.files import uncompressed_name
from etreplay.core.notice import Notice
from etreplay.results.file import load_result
from etreplay.results.model import Result

Pair = Comparison | WorkComparison
Judge = Callable[[Result, Result, Gate, tuple[str, str]], Pair]

_WORST_FIRST = ("regression", "inconclusive", "improvement", "unchanged")


@dataclass(repr=False)
class Suite:
    """The comparisons of two folders, paired by file name, with one verdict.

    `name`, `change`, `interval` and `ops` are the worst pair's, so a script can read it like one verdict.
    """

    results: Sequence[Pair]  # The verdict on each pair, the worst first.
    failures: list[Notice]  # Results that the new folder lacks.
    warnings: list[Notice]

    @property
    def verdict(self) -> Verdict:
        return "regression" if self.failures else self.results[0].verdict

    @property
    def passed(self) -> bool:
        return not self.failures and all(result.passed for result in self.results)

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def change(self) -> float | None:
        return self.results[0].change

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.results[0].interval

    @property
    def ops(self) -> Sequence[OpChange | Cause]:
        return self.results[0].ops

    def to_dict(self) -> dict[str, Any]:
        results = [result.to_dict() for result in self.results]
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            **{key: results[0][key] for key in ("name", "change", "interval", "ops")},
            "failures": [asdict(notice) for notice in self.failures],
            "warnings": [asdict(notice) for notice in self.warnings],
            "results": results,
        }


def compare_folders(base: Path, new: Path, gate: Gate, judge: Judge) -> Suite:
    before, after = result_files(base), result_files(new)
    for folder, found in ((base, before), (new, after)):
        if not found:
            raise InputError(f"{folder} holds no .json result. Write some with: etreplay TRACE --json FILE")
    shared = sorted(before.keys() & after.keys())
    if not shared:
        raise InputError(
            f"{base} and {new} have no result of the same name. Results are paired by file name."
        )
    # Bonferroni's correction: a suite raises false alarms no more often than a single pair may.
    strict = replace(gate, confidence=1 - (1 - gate.confidence) / len(shared))
    results = []
    for name in shared:
        sources = str(before[name]), str(after[name])
        comparison = judge(load_result(sources[0]), load_result(sources[1]), strict, sources)
        results.append(replace(comparison, name=name.removesuffix(".json")))
    results.sort(key=lambda result: (_WORST_FIRST.index(result.verdict), -_rise(result)))
    missing, added = sorted(before.keys() - after.keys()), sorted(after.keys() - before.keys())
    failures = [Notice("missing", f"{name} is in {base} but missing from {new}.") for name in missing]
    warnings = [Notice("no_base", f"{name} is not in {base}, so it was not gated.") for name in added]
    return Suite(results, failures, warnings)


def _rise(result: Pair) -> float:
    return math.inf if result.change is None else result.change


def result_files(folder: Path) -> dict[str, Path]:
    """The results in a folder, by relative name without any compression suffix."""
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        name = uncompressed_name(relative.as_posix())
        if name.endswith(".json") and not (path.is_dir() or any(p.startswith(".") for p in relative.parts)):
            found.setdefault(name, path)
    return found
