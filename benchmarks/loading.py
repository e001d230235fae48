"""How fast and how lean loading is.

python -m benchmarks.loading speed [TRACE]   load and graph against a bare orjson.loads (target: 2.5 times)
python -m benchmarks.loading size [TRACE]    `inspect` on 1 GB against 100 MB (targets: 2 GB, 12 times)

TRACE is by default gpt2-large in the folder that ETREPLAY_CORPUS names.
"""

import argparse
import gc
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import orjson

import etreplay
from etreplay.trace.job import open_job
from etreplay.trace.parsing.parsed import Damage

SPEED_TARGET = 2.5
PEAK_TARGET_BYTES = 2e9
SCALING_TARGET = 12
NODE_ID = re.compile(rb'("(?:id|ctrl_deps|parent)": )(\d+)')
NODE = re.compile(rb"\n +\{\n.*?\n +\}", re.DOTALL)


def unpacked(path: Path) -> bytes:
    job = open_job(path)
    return b"".join(job.files[job.ranks[0]].source.text_chunks(Damage(job.name)))


def bare_parse(content: bytes) -> object:
    gc.disable()  # Until the caller has read the clock.
    return orjson.loads(content)


def seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    gc.collect()
    start = clock()
    kept = work()  # Freeing the result is no part of loading.
    elapsed = clock() - start
    del kept
    gc.enable()
    return elapsed


def speed(trace: Path, scratch: Path, options: argparse.Namespace) -> bool:
    plain = scratch / "trace.json"
    content = unpacked(trace)
    plain.write_bytes(content)
    cases: dict[str, Callable[[], object]] = {
        "orjson.loads": lambda: bare_parse(content),
        "read": lambda: (job := open_job(plain)).read(job.ranks[0]),
        "load and graph": lambda: etreplay.load(plain).graph(),
        "load and graph, packed": lambda: etreplay.load(trace).graph(),
    }
    rounds = [
        {name: seconds(work, options.clock) for name, work in cases.items()}
        for _ in range(options.rounds + 1)
    ]
    ratios = {}
    for name in cases:  # The first round pays for imports.
        ratios[name] = statistics.median(each[name] / each["orjson.loads"] for each in rounds[1:])
        median_ms = statistics.median(each[name] for each in rounds[1:]) * 1e3
        print(f"{name:24}{median_ms:8.0f} ms{ratios[name]:7.2f}x")
    return ratios["load and graph"] <= SPEED_TARGET


def generate(sample: bytes, path: Path, size: float) -> None:
    """The sample's nodes over and over with rising ids: one long step of a real model."""
    spans = list(NODE.finditer(sample))
    markers = [span[0] for span in spans if b"[pytorch|profiler|" in span[0]]
    marker_ids = {int(NODE_ID.search(marker)[2]) for marker in markers}  # type: ignore[index]
    ops = [span[0].replace(b"ProfilerStep#", b"Part#") for span in spans if span[0] not in markers]
    parts = NODE_ID.split(b",".join(ops) + b",")
    ids = [int(number) for number in parts[2::3]]
    stride = max(ids) + 1
    with path.open("wb") as file:
        file.write(sample[: spans[0].start()])
        for copy in range(max(1, round(size / len(sample)))):
            parts[2::3] = [b"%d" % (id if id in marker_ids else id + copy * stride) for id in ids]
            file.write(b"".join(parts))
        file.write(b",".join(markers) + sample[spans[-1].end() :])


def inspect(path: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak bytes of the command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "etreplay", "inspect", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"inspect failed on {path}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def size(trace: Path, scratch: Path, options: argparse.Namespace) -> bool:
    sample, path, rows = unpacked(trace), scratch / "trace.json", []
    for wanted in (options.bytes / 10, options.bytes):
        generate(sample, path, wanted)
        wall, cpu, peak = inspect(path)
        rows.append((cpu if options.clock is time.process_time else wall, peak))
        print(
            f"{path.stat().st_size / 1e6:6.0f} MB: {wall:.1f} s ({cpu:.1f} s CPU), peak {peak / 1e9:.2f} GB"
        )
    scaling = rows[1][0] / rows[0][0]
    print(f"the larger takes {scaling:.1f} times as long")
    return rows[1][1] < PEAK_TARGET_BYTES and scaling <= SCALING_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "size"])
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bytes", type=float, default=1e9)
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    options = parser.parse_args()
    if not options.trace and not os.environ.get("ETREPLAY_CORPUS"):
        parser.error("name a trace, or set ETREPLAY_CORPUS")
    trace = options.trace or Path(os.environ["ETREPLAY_CORPUS"], "gpt2-large")
    with tempfile.TemporaryDirectory() as scratch:
        met = (speed if options.what == "speed" else size)(trace, Path(scratch), options)
    print("target met" if met else "target MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
