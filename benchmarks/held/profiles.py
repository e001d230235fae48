"""Real GPU profiles as whole steps. Run it under `tests/null_gpu/run`, with a folder of profiles.

Each is replayed in the memory that its GPU had: as it is, for the share that runs, and then with all held.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

HELD_ERROR, MEAN_SHARE = 0.03, 0.80
TOO_OLD = "loader-workers"  # They hold few arguments, so their shares do not count.


def own_gpu(profile: Path) -> dict[str, str]:
    file = min(profile.glob("*.json.gz")) if profile.is_dir() else profile
    header = json.loads(gzip.decompress(file.read_bytes()))
    gpu = (header.get("deviceProperties") or header["computeProperties"])[0]
    return {
        "NULL_GPU_MEMORY_GIB": str(gpu["totalGlobalMem"] // 2**30),
        "NULL_GPU_NAME": gpu["name"] or "Unnamed",
    }


def replay(profile: Path, *flags: str) -> dict:
    alone = ["--rank", "0"] if profile.is_dir() and len(list(profile.glob("*.json.gz"))) > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "result.json")
        words = [sys.executable, "-m", "etreplay", str(profile), "--iters", "5", "--json", str(saved)]
        done = subprocess.run(
            [*words, *alone, *flags], env=os.environ | own_gpu(profile), capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{profile} exited with {done.returncode}:\n{done.stderr[-3000:]}")
        return json.loads(saved.read_text())


def shares(result: dict) -> tuple[float, float]:
    """Of the GPU's time outside collectives: what ran, and what of that ran as an equivalent."""
    ops = [op for op in result["ops"] if op["original_clock"] == "device" and op["kind"] == "compute"]
    times_us = {
        status: sum(op["original_us"] or 0 for op in ops if op["status"] == status)
        for status in ("replayed", "substituted", "skipped")
    }
    total_us = sum(times_us.values())
    return 1 - times_us["skipped"] / total_us, times_us["substituted"] / total_us


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[""], help="only the profiles that begin so")
    args = parser.parse_args()
    errors, ran = [], []
    print(f"{'':34} {'runs':>6} {'substituted':>11} {'GiB':>6} {'step ms':>8} {'all held':>8}")
    for profile in sorted(args.folder.iterdir()):
        if profile.suffix == ".md" or not profile.name.startswith(tuple(args.names)):
            continue
        result, held = replay(profile), replay(profile, "--hold", "*")
        (share, substituted), step_ms = shares(result), held["original"]["step_ms"]
        errors.append(held["whole_step"]["median_ms"] / step_ms - 1)
        ran += [] if profile.name.startswith(TOO_OLD) else [share]
        cells = f"{share:6.1%} {substituted:11.1%} {result['memory']['peak_bytes'] / 2**30:6.1f}"
        print(f"{profile.name:34} {cells} {step_ms:8.1f} {errors[-1]:+8.1%}", flush=True)
    print(f"{fmean(ran or [0]):.1%} runs on average. The worst held step is {max(errors, key=abs):+.1%} off")
    return int(max(map(abs, errors)) > HELD_ERROR or fmean(ran or [0]) < MEAN_SHARE)


if __name__ == "__main__":
    sys.exit(main())
