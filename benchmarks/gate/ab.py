"""`etreplay ab` on the step against itself, a third of the time beside a busy process, and the slower one."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.gate.steps import etreplay, interleaved, neighbour, score
from etreplay.progress import progress


def count(folder: Path, slower: int) -> bool:
    cases, seconds = defaultdict(list), defaultdict(list)
    for case, index in progress(interleaved({"quiet": 2 * slower, "spins": slower, "slower": slower}), "ab"):
        verdict, new = folder / f"ab-{case}-{index}.json", "slower.json" if case == "slower" else "base.json"
        if not verdict.exists():
            with neighbour(case):
                seconds[case].append(etreplay("ab", folder / "base.json", folder / new, "--json", verdict))
        cases[case].append(json.loads(verdict.read_text()))
    alarms, chances, _, named = score("ab", cases)
    if quiet := seconds["quiet"]:
        print(f"ab: a quiet verdict took a median of {median(quiet):.0f} s, at most {max(quiet):.0f} s")
    return 60 * alarms <= chances and 20 * named >= 19 * slower and median(quiet or [0]) < 60
