"""`etreplay compare` on a series of results: quiet, beside a load, of the slower step, or with a slow loader.

Each has a recording of its own, made under the same load. As in CI, each is judged against the latest quiet
result before it. One that was taken beside a load is also the base of the next quiet one, and of the next
beside the same load.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.gate.steps import LOADS, etreplay, interleaved, neighbour, recording, score
from etreplay import compare
from etreplay.analysis.gate import evidence
from etreplay.analysis.gate.by_time import judge
from etreplay.analysis.gate.evidence import allowance
from etreplay.analysis.stats import Gate
from etreplay.core.progress import progress
from etreplay.results.file import load_result
from etreplay.results.model import Result


def _always_doubting(base: Result, new: Result, confidence: float) -> evidence.Evidence:
    return evidence.doubting_evidence(evidence.plain_evidence(base, new, confidence), allowance(base, new))


def _always_adjusted(base: Result, new: Result, confidence: float) -> evidence.Evidence:
    return evidence.adjusted_evidence(base, new, confidence, allowance(base, new))


# The other ways to use a reference, and then the gate's own.
METHODS = {
    "ignoring the reference": evidence.plain_evidence,
    "only widening the interval": _always_doubting,
    "only adjusting": _always_adjusted,
    "compare": evidence.independent_evidence,
}


def count(folder: Path, slower: int) -> bool:
    counts = {"quiet": 13 * slower // 5, "slower": slower, "loader": slower // 4} | dict.fromkeys(
        LOADS, 3 * slower // 10
    )
    series, seconds = [], []
    for case, index in progress(interleaved(counts), "compare"):
        if not (path := folder / f"{case}-{index}.json").exists():
            trace = recording(folder, path.stem, case)
            with neighbour(case):
                seconds.append(etreplay(trace, "--repeats", 5, "--json", path))
        series.append((case, load_result(path)))
    if seconds:
        print(f"compare: a result took a median of {median(seconds):.0f} s")
    for name, method in METHODS.items():
        cases = defaultdict(list)
        for case, base, new in pairs(series):
            cases[case].append(judge(base, new, method(base, new, Gate.confidence), Gate()).to_dict())
        found = score(name, cases)
    same = [pair for case, *pair in pairs(series) if case != "slower"]
    by_work = sum(compare(*pair, by="work", threshold=0).verdict != "unchanged" for pair in same)
    print(f"by work, at a threshold of 0: {by_work} false alarms in {len(same)}")
    return found.is_sound and not by_work and 20 * found.caught >= 16 * slower


def pairs(series: list[tuple[str, Result]]) -> Iterator[tuple[str, Result, Result]]:
    latest: dict[str, Result] = {}
    ended: list[Result] = []
    for case, result in series:
        if "quiet" in latest:
            yield "a load starts" if case in LOADS else case, latest["quiet"], result
        if case in LOADS:
            ended.append(result)
            if case in latest:
                yield "a load stays", latest[case], result
        while case == "quiet" and ended:
            yield "a load ends", ended.pop(), result
        latest[case] = result
