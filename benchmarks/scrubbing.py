"""Scrubbed recordings against the recorder's raw files: `python -m benchmarks.scrubbing [NAME ...]`.

Both must replay the same calls and kernels, in the same time, with the same answers from --verify and resize.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import DEFAULT, patch

import etreplay
from benchmarks.resize import RESIZINGS
from benchmarks.side_by_side import WORKLOADS, Case, Conditions, Resizing, in_child, record, step_ratio
from etreplay.recorder import folder as recording_folder
from etreplay.recorder.scrubbed_files import scrub_profile, scrub_trace

TIME_ERROR = 0.05
# Their ranks act on what they receive, and the null GPU moves no data.
NEED_REAL_DATA = ("pipeline", "expert_all_to_all", "subgroups")


def both_ways(case: Case, folder: Path) -> list[Path]:
    """One recording twice, each in the `trace` of a folder: raw, and scrubbed."""
    raw, scrubbed = folder / "raw", folder / "scrubbed"
    raw.mkdir(parents=True)
    # Forks inherit the patches.
    with patch.multiple(
        recording_folder, scrub_trace=DEFAULT, scrub_profile=DEFAULT, compress_if_large=DEFAULT
    ):
        record(case, raw)
    for path in shutil.copytree(raw / "trace", scrubbed / "trace").glob("*.recording.json"):
        sidecar = json.loads(path.read_text(), object_hook=with_numeric_keys)
        scrub_trace(path.with_name(path.name.replace("recording", "et")), sidecar["nodes"], keeps_data=False)
        scrub_profile(path.with_name(path.name.replace("recording", "kineto")), keeps_data=False)
        path.write_text(json.dumps(sidecar))
    return [raw, scrubbed]


def with_numeric_keys(table: dict) -> dict:
    return {int(key) if key.isdecimal() else key: value for key, value in table.items()}


def replayed(folder: Path) -> tuple[Counter, list]:
    """Every call and kernel of a replayed step, and what --verify and coverage say of it."""
    result = etreplay.replay(folder / "trace", iters=1, warmup=0, verify=True, profile=folder / "replay.json")
    work = Counter(
        repr([event["name"], *map(event["args"].get, ("Input Dims", "Input type", "grid", "block", "bytes"))])
        for path in folder.glob("replay*.json")
        for event in json.loads(path.read_text())["traceEvents"]
        if event.get("cat") in ("cpu_op", "kernel", "gpu_memcpy", "gpu_memset")
    )
    return work, sorted(each.name for each in [*result.verification.mismatches, *result.coverage.skipped])


def resized(folders: tuple[Path, ...], resizing: Resizing) -> tuple[list, int]:
    recordings, output = [each / "trace" for each in folders], folders[0] / "resized"
    found = etreplay.resize(recordings, sizes=resizing.sizes, to=resizing.to, output=output)
    rows = etreplay.replay(found, dry_run=True).ops
    return [(op.name, op.shapes, op.status) for op in rows], found.estimated_peak_bytes


def compare_replays(case: Case, folder: Path) -> tuple[bool, str]:
    pair = both_ways(case, folder)
    (before, faults_before), (after, faults_after) = (in_child(replayed, each) for each in pair)
    differing, change = (before - after) + (after - before), step_ratio(case, *pair) - 1
    is_met = bool(before) and not differing and faults_before == faults_after and abs(change) <= TIME_ERROR
    return is_met, (
        f"{before.total():6,} calls and kernels, {differing.total()} differ; time {change:+6.1%}; "
        f"mismatched or skipped {len(faults_before)} and {len(faults_after)} {next(iter(differing), '')}"
    )


def compare_resizings(case: Case, folder: Path) -> tuple[bool, str]:
    pairs = [both_ways(case.at(size), folder / str(size)) for size in case.resizing.sizes]
    before, after = (in_child(resized, each, case.resizing) for each in zip(*pairs, strict=True))
    text = f"{case.resizing}: same ops {before[0] == after[0]}, peak {after[1] / before[1] - 1:+.2%}"
    return before == after, text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads (default: all)")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--size", default="full", help="of the models")
    args, missed = parser.parse_args(), 0
    # Once here, and not in every process that is forked.
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    for name, resizing in [*((name, None) for name in WORKLOADS), *RESIZINGS]:
        if name in (args.names or [name]) and not ("NULL_GPU" in os.environ and name in NEED_REAL_DATA):
            conditions = Conditions(3 - Case(name).ranks, kernel_us=25)
            case = Case(name, args.size, args.device, conditions, conditions, resizing=resizing)
            with tempfile.TemporaryDirectory() as folder:
                is_met, text = (compare_resizings if resizing else compare_replays)(case, Path(folder))
            missed += not is_met
            print(f"{name:<17}{text}{'' if is_met else '  MISSED'}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
