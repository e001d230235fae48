"""How fast and how lean loading a profile is.

python -m benchmarks.profiles.loading speed [PROFILE ...]   against a bare orjson.loads (target: 3 times)
python -m benchmarks.profiles.loading size [PROFILE]        `inspect` on it, and on ten of it in a row

By default they take the public profiles, or the largest, in the folder that ETREPLAY_CORPUS names.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import orjson

import etreplay
from benchmarks.loading import bare_parse, inspect, seconds, unpacked
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.trace.job import open_job
from etreplay.transforms.infer.trace import open_trace

SPEED_TARGET, COPIES, SCALING_TARGET, ROUNDS = 3.0, 10, 12, 7
_IDS = ("External id", "correlation", "Sequence number", "Ev Idx")


def speed(profiles: list[Path], scratch: Path) -> bool:
    print(f"{'':<40}{'MB':>6}{'orjson ms':>11}{'load':>8}{'dataflow':>10}{'graph':>8}")
    worst = 0.0
    for profile in profiles:
        content, plain = unpacked(profile), scratch / "profile.json"
        plain.write_bytes(content)
        rounds = [_round(content, plain) for _ in range(ROUNDS + 1)][1:]  # The first pays for imports.
        load, dataflow, graph = (median(each[at] / each[0] for each in rounds) for at in (1, 2, 3))
        print(
            f"{profile.name:<40}{len(content) / 1e6:>6.1f}{median(each[0] for each in rounds) * 1e3:>11.1f}"
            f"{load:>7.2f}x{dataflow:>9.2f}x{graph:>7.2f}x",
            flush=True,
        )
        worst = max(worst, load)
    return worst <= SPEED_TARGET


def _round(content: bytes, path: Path) -> list[float]:
    job = open_job(path)
    inferred = open_trace(job)
    stages = (
        lambda: bare_parse(content),
        lambda: etreplay.load(path),
        lambda: open_trace(job),  # The job keeps what it has read.
        lambda: build_graph(inferred, Options()),
    )
    return [seconds(stage, time.perf_counter) for stage in stages]


def repeated(content: bytes, copies: int) -> bytes:
    """The profile's events over and over, later and with higher ids, as one long step."""
    profile = orjson.loads(content)
    timed = [
        event for event in profile["traceEvents"] if event.get("ph") == "X" and event.get("cat") != "Trace"
    ]
    length_us = (
        max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed) + 1000
    )
    stride = 1 + max(event.get("args", {}).get(key, 0) for event in timed for key in _IDS)

    def moved(event: dict, copy: int) -> dict:
        args = event.get("args", {})
        args = args | {key: args[key] + copy * stride for key in _IDS if key in args}
        name = event.get("name", "").replace("ProfilerStep#", "Part#")
        return event | {"name": name, "ts": event["ts"] + copy * length_us, "args": args}

    events = [
        event for event in profile["traceEvents"] if event.get("ph") != "M" and event.get("cat") != "Trace"
    ]
    profile["traceEvents"] = [moved(event, copy) for copy in range(copies) for event in events]
    return orjson.dumps(profile, option=orjson.OPT_INDENT_2)


def size(profiles: list[Path], scratch: Path) -> bool:
    content, path, rows = max(map(unpacked, profiles), key=len), scratch / "profile.json", []
    for copies in (1, COPIES // 2, COPIES):
        path.write_bytes(repeated(content, copies))
        wall, _, peak = inspect(path)
        rows.append((wall, peak))
        print(f"{path.stat().st_size / 1e6:6.0f} MB: {wall:.1f} s, peak {peak / 1e9:.2f} GB", flush=True)
    return all(last <= SCALING_TARGET * first for first, last in zip(rows[0], rows[-1], strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "size"])
    parser.add_argument("profiles", nargs="*", type=Path)
    args = parser.parse_args()
    if not args.profiles and not os.environ.get("ETREPLAY_CORPUS"):
        parser.error("name a profile, or set ETREPLAY_CORPUS")
    profiles = args.profiles or sorted(Path(os.environ["ETREPLAY_CORPUS"], "profiles-with-shapes").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        met = (speed if args.what == "speed" else size)(profiles, Path(scratch))
    print("target met" if met else "target MISSED")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
