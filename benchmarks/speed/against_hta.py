"""Real profiles, side by side with Holistic Trace Analysis: `python -m benchmarks.speed.against_hta PYTHON`.

PYTHON has HolisticTraceAnalysis 0.5.0, whose pins need an environment of their own. It loads each profile
and gives its temporal breakdown. `compare` reads a profile twice, so it is held against HTA doing so.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.speed.cost import ETREPLAY, Cost, cost_of, typical

_PROFILES = (
    "a100-prefetch-rank0of16.json.gz",
    "a100-recommender-rank3of8.json.gz",
    "nanogpt-8-h100",
    "sglang-prefill.json.gz",
)
_HTA = """
import glob, os, sys
from hta.trace_analysis import TraceAnalysis
for path in sys.argv[1:]:
    files = sorted(glob.glob(f"{path}/*.json*")) or [path]
    TraceAnalysis(dict(enumerate(files)), os.path.dirname(files[0])).get_temporal_breakdown(visualize=False)
"""
_WHAT_IF = "import etreplay, sys; etreplay.load(sys.argv[1]).what_if(gpu=2)"


def _row(name: str, ours: Cost, theirs: Cost, least_speed: float, counts_memory: bool) -> bool:
    speed = theirs.wall_s / ours.wall_s
    is_met = speed >= least_speed and not (counts_memory and ours.megabytes > theirs.megabytes)
    print(
        f"  {name:10}{ours.wall_s:5.2f} s {ours.megabytes:4.0f} MB; HTA {theirs.wall_s:5.2f} s "
        f"{theirs.megabytes:4.0f} MB; {speed:.2f} times as fast{'  MISSED' * (not is_met)}",
        flush=True,
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("profiles", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args, met = parser.parse_args(), []
    folder = Path(os.environ.get("ETREPLAY_CORPUS", ".")).absolute().parent / "production-profiles"
    for path in args.profiles or [folder / name for name in _PROFILES]:
        commands = (
            (args.python, "-c", _HTA, path),
            (args.python, "-c", _HTA, path, path),
            (*ETREPLAY, "inspect", path),
            (sys.executable, "-c", _WHAT_IF, path),
            (*ETREPLAY, "compare", path, path),
        )
        rounds = [[cost_of(*each) for each in commands] for _ in range(args.rounds)]
        once, twice, inspected, predicted, compared = (
            typical(list(own)) for own in zip(*rounds, strict=True)
        )
        print(path.name)
        met.append(_row("inspect", inspected, once, 1, counts_memory=False))
        met.append(_row("what-if", predicted, once, 2, counts_memory=True))
        met.append(_row("compare", compared, twice, 2, counts_memory=True))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
