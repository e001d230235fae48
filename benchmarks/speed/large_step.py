"""Recording, replaying and inspecting a step of 33,000 ops: `python -m benchmarks.speed.large_step`.

Time is CPU time beyond the bare script, or beyond importing torch. Its unit is one `orjson.loads` of the
trace with the collector off. Memory is likewise the extra.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed.cost import BLOCKS, ETREPLAY, cost_of, megabytes_in

_TARGETS = {
    "record, time": 9,
    "record, MB": 550,
    "on disk, MB": 25,
    "replay, time": 9,
    "replay, MB": 500,
    "inspect, time": 3,
}
# In a process of its own, so that each parse has to get its memory anew, as a command does.
_PARSE = """
import gc, gzip, orjson, sys, time
text = (gzip.open if sys.argv[1].endswith("gz") else open)(sys.argv[1], "rb").read()
gc.disable()
started = time.process_time()
parsed = orjson.loads(text)
open(sys.argv[2], "w").write(str(time.process_time() - started))
"""


def one_round(folder: Path, blocks: int) -> list[float]:
    """The figures of `_TARGETS`, and then the unit's seconds."""
    script, recording = (sys.executable, BLOCKS, blocks), folder / "step"
    recorded = cost_of(*ETREPLAY, "record", "-o", recording, "--", *script) - cost_of(*script)
    torch_alone = cost_of(sys.executable, "-c", "import torch")
    cost_of(sys.executable, "-c", _PARSE, next(recording.glob("*.et.json*")), folder / "unit")
    unit_s = float((folder / "unit").read_text())
    replayed, inspected = (cost_of(*ETREPLAY, each, recording) - torch_alone for each in ("run", "inspect"))
    return [
        *(recorded.cpu_s / unit_s, recorded.megabytes, megabytes_in(recording)),
        *(replayed.cpu_s / unit_s, replayed.megabytes, inspected.cpu_s / unit_s, unit_s),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rounds = [one_round(Path(scratch), args.blocks) for _ in range(args.rounds)]
    *figures, unit_s = map(median, zip(*rounds, strict=True))
    print(f"The unit is {unit_s:.2f} s.")
    for (name, target), figure in zip(_TARGETS.items(), figures, strict=True):
        print(f"{name:16}{figure:8.1f}, target {target}{'  MISSED' * (figure > target)}")
    return int(any(figure > target for figure, target in zip(figures, _TARGETS.values(), strict=True)))


if __name__ == "__main__":
    sys.exit(main())
