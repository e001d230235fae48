"""`etreplay ab` on pairs of separate recordings: of the same step, of the slower one, and with a slow loader.

One side of some pairs is recorded beside a load, and some pairs are also judged beside one.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.gate.steps import LOADS, etreplay, interleaved, neighbour, recording, score
from etreplay.core.progress import progress

JUDGED_BESIDE = "judged beside "


def count(folder: Path, slower: int) -> bool:
    counts = {"quiet": 7 * slower // 2, "slower": slower, "loader": slower // 4} | dict.fromkeys(
        LOADS, slower // 2
    )
    counts |= {JUDGED_BESIDE + load: slower // 10 for load in LOADS}
    cases, seconds = defaultdict(list), defaultdict(list)
    for case, index in progress(interleaved(counts), "ab"):
        name = f"ab-{case}-{index}"
        if not (verdict := folder / f"{name}.json").exists():
            base = recording(folder, f"ab-quiet-{index - (case == 'quiet')}", "quiet")
            sides = base, recording(folder, name, case.split()[-1])
            with neighbour(case.partition(JUDGED_BESIDE)[2]):
                seconds[case].append(etreplay("ab", *sides, "--json", verdict))
        cases[case].append(json.loads(verdict.read_text()))
    found = score("ab", cases)
    if quiet := seconds["quiet"]:
        print(f"ab: a quiet verdict took a median of {median(quiet):.0f} s, at most {max(quiet):.0f} s")
    return found.is_sound and 20 * found.named >= 19 * slower and median(quiet or [0]) < 60
