"""Each workload from its profile alone, against the same step from its Execution Trace.

    python -m benchmarks.profiles.zoo [--recorder] [NAME ...]

The two replays take turns in one process. With --recorder the pair comes from etreplay's recorder, whose
trace has the real step's peak memory; otherwise from PyTorch's observer and profiler.
"""

import argparse
import gc
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import etreplay
from benchmarks.prepared import prepared, time_step
from benchmarks.zoo import WORKLOADS, record_plain
from benchmarks.zoo.workload import Step
from etreplay.core.recorded import layout_text
from etreplay.graph.model import Graph
from etreplay.graph.select.descent import tensors
from etreplay.operators.resolve import Operators
from etreplay.operators.traits import ONLY_METADATA
from etreplay.trace.model import inner_ops

STEP_ERROR, MEMORY_ERROR = 0.05, 0.25


def computing_ops(graph: Graph) -> Counter[tuple[str, str]]:
    """Each kernel that touches a tensor's contents, with its arguments' dtypes and shapes.

    Composite ops are opened, since it is all one whether a replay calls `reshape` or the `clone` inside it.
    """
    operators, pending = Operators(), [op.node for op in graph.ops]
    found: Counter[tuple[str, str]] = Counter()
    while pending:
        node = pending.pop()
        operator = operators[node.schema]
        if operator.composite:
            pending += inner_ops(node)
        elif not (operator.view or operator.reshapes_in_place or node.name in ONLY_METADATA):
            layouts = [layout_text(ref) for ref in tensors(node.inputs) if ref.shape]
            # A profile does not show the order of an optimizer's parameters, which changes no work.
            found[node.name, ", ".join(sorted(layouts) if "_fused_" in node.name else layouts)] += 1
    return found


def record_both(step: Step, folder: Path, with_recorder: bool = False) -> tuple[Path, Path]:
    """A recording, and a copy of its profile with no trace beside it."""
    recording = folder / "recording"
    if with_recorder:
        with etreplay.record(recording) as recorder:
            while not recorder.done:
                step()
                recorder.step()
    else:
        record_plain(step, recording)
    (folder / "alone").mkdir()
    [profile] = recording.glob("*.kineto.json*")
    return recording, Path(shutil.copy(profile, folder / "alone"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=WORKLOADS, metavar="NAME")
    parser.add_argument("--recorder", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="full")
    parser.add_argument("--turns", type=int, default=31)
    args = parser.parse_args()
    missed = False
    print(f"{'':<16}{'computing ops':>14}{'differ':>8}{'skipped':>9}{'step':>8}{'peak':>8}")
    for name in args.names:
        gc.collect()  # The recorder would count the last workload's tensors.
        with tempfile.TemporaryDirectory() as folder:
            paths = record_both(WORKLOADS[name].build(args.device, args.size), Path(folder), args.recorder)
            traced, inferred = (computing_ops(etreplay.load(path).graph()._graph) for path in paths)
            with prepared(paths[0]) as first, prepared(paths[1]) as second:
                ratios = []
                for turn in range(args.turns + 2):
                    times = {each: time_step(each) for each in ((first, second), (second, first))[turn % 2]}
                    ratios.append(times[second] / times[first])
                step_error = median(ratios[2:]) - 1
                memory_error = second.peak_bytes() / first.peak_bytes() - 1
                skipped = Counter(second.lowered.skipped.values())
            del first, second, times
        lost, added = traced - inferred, inferred - traced
        print(
            f"{name:<16}{traced.total():>14,}{max(lost.total(), added.total()):>8}{skipped.total():>9}"
            f"{step_error:>+8.1%}{memory_error:>+8.1%}",
            flush=True,
        )
        for label, counts in (
            ("only in the trace", lost),
            ("only in the profile", added),
            ("skipped", skipped),
        ):
            for what, count in counts.most_common(5):
                print(f"    {label}, {count}x: {str(what)[:150]}")
        missed |= bool(lost or added) or abs(step_error) > STEP_ERROR or abs(memory_error) > MEMORY_ERROR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
