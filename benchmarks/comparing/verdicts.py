"""How often `compare` of two recordings is wrong: `python -m benchmarks.comparing.verdicts`.

Each recording is held against the next few, so the pairs share recordings.
"""

import argparse
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import etreplay
from benchmarks.comparing.recordings import kept, record

# The two programs, the gate, how many pairs, and the least and the most of them that may be a regression.
ROWS = [
    ("varying", "varying", "work", 100, 0, 1),
    ("varying", "varying", "time", 100, 0, 1),
    ("varying", "varying double", "work", 100, 95, 100),
    ("", "", "time", 100, 0, 1),
    ("", "again", "time", 20, 18, 20),
]
_RECORDINGS = 20


@cache
def _opened(folder: Path, by: str):
    return etreplay.replay(folder, dry_run=True) if by == "work" else etreplay.load(folder)


def main() -> int:
    missed = False
    with kept(argparse.ArgumentParser(description=__doc__)) as (_, folder):
        for base, new, by, pairs, least, most in ROWS:
            verdicts: Counter[str] = Counter()
            for pair in range(pairs):
                later, first = divmod(pair, _RECORDINGS)
                sides = record(folder, base, first), record(folder, new, (first + 1 + later) % _RECORDINGS)
                verdicts[etreplay.compare(*(_opened(each, by) for each in sides), by=by).verdict] += 1
            _opened.cache_clear()
            missed |= not least <= verdicts["regression"] <= most
            print(f"{base or 'fixed':8} against {new or 'fixed':15} by {by}: {dict(verdicts)}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
