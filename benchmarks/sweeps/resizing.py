"""Resize many transformers architectures: `python -m benchmarks.sweeps.resizing [NAME ...]`.

Each must match a recording at the new size, say that its shapes are estimates, or be refused.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import torch
import transformers

import etreplay
from benchmarks.resize import calls_of
from benchmarks.side_by_side import Resizing, in_child
from benchmarks.sweeps.architectures import ARCHITECTURES, TAKE_A_LENGTH, build
from benchmarks.sweeps.harness import faults

BY_BATCH, BY_LENGTH = Resizing("batch", (2, 4), 19), Resizing("length", (16, 24, 32), 136)


def outcome(name: str, resizing: Resizing, folder: Path) -> tuple[str, str]:
    """One word, and what lies behind it."""
    *sources, real = (
        _record(name, resizing.dimension, size, folder) for size in (*resizing.sizes, resizing.to)
    )
    try:
        made = etreplay.resize(sources, sizes=resizing.sizes, to=resizing.to, output=folder / "resized")
    except etreplay.InputError as error:
        return "refused", str(error).partition(".json: ")[2]
    if found := faults(made.path, ("shape", "dtype", "strides")):
        return "wrong", found[0]
    if estimates := [notice.message for notice in made.warnings if notice.code == "estimated_shapes"]:
        return "estimated", estimates[0]
    differences = (pair for pair in zip_longest(calls_of(made.path), calls_of(real)) if pair[0] != pair[1])
    return next((("wrong", f"{ours}, and not {theirs}") for ours, theirs in differences), ("exact", ""))


def _record(name: str, dimension: str, size: int, folder: Path) -> Path:
    step = build(name, **{dimension: size})
    with etreplay.record(folder / str(size), warmup=1, iters=1, profiled=1) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    return folder / str(size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    wrong = 0
    for resizing, names in ((BY_BATCH, ARCHITECTURES), (BY_LENGTH, TAKE_A_LENGTH)):
        counts: Counter[str] = Counter()
        for name in (each for each in names if each in (args.names or names)):
            with tempfile.TemporaryDirectory() as folder:
                word, detail = in_child(outcome, name, resizing, Path(folder))
            counts[word] += 1
            if detail:
                print(f"{name}: {word}: {detail[:600]}", flush=True)
        print(f"By {resizing}: {', '.join(f'{count} {word}' for word, count in counts.items())}", flush=True)
        wrong += counts["wrong"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
