"""The timeline of each real profile in a folder: its step, its self-check, and its agreement with HTA."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import etreplay
from etreplay.core.intervals import Intervals
from etreplay.jobs.timeline import job_accounts
from etreplay.results.explanation import MOST_ERROR
from etreplay.timeline.activity import Account
from etreplay.timeline.model import COMMUNICATION_KINDS
from etreplay.timeline.what_if import Predictor
from etreplay.trace.job import open_job

# Holistic Trace Analysis has pins of its own, so it runs in another environment.
_HTA = """
import json, os, sys
from hta.trace_analysis import TraceAnalysis
found = TraceAnalysis({0: sys.argv[1]}, os.path.dirname(sys.argv[1]))
row, frame = found.get_temporal_breakdown(visualize=False).iloc[0], found.t.traces[0]
kernels = frame[frame.stream.ne(-1)]
overlap = found.get_comm_comp_overlap(visualize=False).comp_comm_overlap_pctg[0] / 100
first = found.t.min_ts + kernels.ts.min()
print(json.dumps([float(x) for x in (first, row["kernel_time(us)"], row["idle_time(us)"], overlap)]))
"""


def against_hta(account: Account, path: Path, python: str) -> str:
    """Over HTA's own window, which runs from its first kernel to its last."""
    done = subprocess.run([python, "-c", _HTA, path], capture_output=True, text=True)
    if done.returncode:
        return f"HTA fails: {done.stderr.splitlines()[-1][:80]}"
    start_us, window_us, idle_us, overlap = json.loads(done.stdout.splitlines()[-1])

    def covered_us(*kinds: str) -> float:
        times = ((span.start_us, span.end_us) for span in account.rank.spans if span.kind in kinds)
        return Intervals(times).overlap_us(start_us, start_us + window_us)

    busy_us, sending_us = covered_us("kernel", *COMMUNICATION_KINDS), covered_us(*COMMUNICATION_KINDS)
    text = f"busy {busy_us / 1e3:.2f} ms, HTA {(window_us - idle_us) / 1e3:.2f}, of {window_us / 1e3:.2f}"
    text += f"; unknown {covered_us('unseen', 'unknown') / 1e3:.2f}"
    if sending_us:
        text += (
            f"; overlap {(covered_us('kernel') + sending_us - busy_us) / sending_us:.1%}, HTA {overlap:.1%}"
        )
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hta", metavar="PYTHON", help="an interpreter that has HolisticTraceAnalysis")
    args, errors = parser.parse_args(), []
    for path in sorted(each for each in args.folder.iterdir() if each.suffix != ".md"):
        accounts = job_accounts(job := open_job(path))
        errors.append(Predictor(accounts).error)
        found = accounts[0].activity()
        periods = ", ".join(f"{ms:.1f}" for ms in found.periods_ms)
        print(f"{path.name}: {found.step_ms:.1f} ms ({periods}), given back {errors[-1]:+.2%} off")
        if args.hta:
            print(f"    {against_hta(accounts[0], job.files[job.ranks[0]].source.path, args.hta)}")
    if (before := args.folder / "loader-workers-0").exists():
        predicted_ms = etreplay.load(before).what_if(loading=4).predicted_ms
        real_ms = etreplay.load(args.folder / "loader-workers-4").what_if().step_ms
        print(f"Four workers: predicted {predicted_ms:.1f} ms, and took {real_ms:.1f}")
    return int(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
