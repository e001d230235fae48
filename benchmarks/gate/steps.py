"""A 50 ms step, the same with one more matrix product that adds a tenth, and loads to run beside them."""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.gate import program
from benchmarks.observe import record
from benchmarks.prepared import prepared, time_step
from etreplay.core.collector import collector_paused

STEP_MS, SLOWDOWN, CLOSE_ENOUGH = 50.0, 0.10, 0.004
CULPRIT = "aten::mm"
# What another process does, over and over.
LOADS = {
    "spins": "sum(range(100_000))",
    "bursts": "sum(range(600_000)); time.sleep(random.uniform(0.025, 0.075))",
    "streams": "bytes(memory); time.sleep(random.uniform(0.05, 0.15))",
}


def write_trace(path: Path, batch: int, extra_rows: int = 0) -> Path:
    record(program.build(batch, extra_rows), path)
    return path


def recording(folder: Path, name: str, case: str) -> Path:
    """A new one, by a process of its own, beside the case's load if it has one."""
    sizes, trace = json.loads((folder / "sizes.json").read_text()), folder / f"{name}-recording"
    arguments = sizes["batch"], sizes["rows"] * (case == "slower"), sizes["step_ms"] * (case == "loader")
    if not trace.exists():
        with neighbour(case):
            etreplay(
                "record", "-o", trace, "--step-on", "step", "--", sys.executable, program.__file__, *arguments
            )
    return trace


def measure(base: Path, new: Path, turns: int) -> tuple[float, float]:
    """The base's milliseconds and the true change: step by step in one process, without either gate."""
    with prepared(base) as before, prepared(new) as after, collector_paused():
        for runner in (before, after) * 3:
            time_step(runner)
        times: dict = {before: [], after: []}
        for turn in range(turns):
            for runner in (before, after) if turn % 2 else (after, before):
                times[runner].append(time_step(runner))
    ratios = [late / early for early, late in zip(times[before], times[after], strict=True)]
    return statistics.median(times[before]), statistics.median(ratios) - 1


def calibrate(folder: Path, turns: int) -> dict:
    batch = 256
    base = write_trace(folder / "base.json", batch)
    batch = max(round(batch * STEP_MS / measure(base, base, turns)[0] / 8) * 8, 8)
    base, rows, tries = write_trace(folder / "base.json", batch), round(batch * program.LAYERS * SLOWDOWN), []
    for _ in range(5):
        change = measure(base, write_trace(folder / "slower.json", batch, rows), turns)[1]
        tries.append((abs(change - SLOWDOWN), rows))
        if tries[-1][0] <= CLOSE_ENOUGH:
            break
        rows = round(rows * min(max(SLOWDOWN / max(change, 1e-3), 0.5), 2))
    rows = min(tries)[1]
    # Measured afresh, since the try that was picked for being close would flatter itself.
    step_ms, change = measure(base, write_trace(folder / "slower.json", batch, rows), 2 * turns)
    return {"batch": batch, "rows": rows, "step_ms": step_ms, "true_change": change}


def write_steps(folder: Path, turns: int) -> None:
    """Leaves the sizes of the two steps in the folder, unless they are there from an earlier run."""
    noted = folder / "sizes.json"
    if not noted.exists():
        noted.write_text(json.dumps(calibrate(folder, turns)))
    sizes = json.loads(noted.read_text())
    print(
        f"A step of {sizes['step_ms']:.1f} ms; the slower one takes {sizes['true_change']:+.1%}", flush=True
    )
    if abs(sizes["true_change"] - SLOWDOWN) > 0.01:
        print("That is not a tenth. Start in a new folder, on a quieter machine or with more --turns.")


@contextmanager
def neighbour(load: str) -> Iterator[None]:
    """Another process, unless `load` is none of LOADS."""
    if load not in LOADS:
        yield
        return
    start = "import os, random, time\nparent, memory = os.getppid(), bytearray(1 << 25)\n"
    with subprocess.Popen(
        [sys.executable, "-c", f"{start}while os.getppid() == parent: {LOADS[load]}"]
    ) as run:
        try:
            yield
        finally:
            run.kill()


def etreplay(*arguments: object) -> float:
    """Returns how many seconds it took."""
    started = time.monotonic()
    command = [sys.executable, "-m", "etreplay", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return time.monotonic() - started


def interleaved(counts: dict[str, int]) -> list[tuple[str, int]]:
    """Each case with each of its numbers, so that a count which is cut short still has some of each."""
    runs = [(case, index) for case, count in counts.items() for index in range(count)]
    return sorted(runs, key=lambda run: run[1] / counts[run[0]])


def tally(verdicts: Iterable[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())


class Score(NamedTuple):
    alarms: int
    chances: int  # For a false alarm.
    caught: int
    named: int  # Caught, with the right op first.
    caught_every_loader: bool

    @property
    def is_sound(self) -> bool:
        return 100 * self.alarms < self.chances and self.caught_every_loader


def score(gate: str, cases: dict[str, list[dict]]) -> Score:
    """From each case's verdict files."""
    for case, verdicts in cases.items():
        print(f"{gate}, {case}: {tally(each['verdict'] for each in verdicts)}")
    same = [each for case, verdicts in cases.items() if case not in ("slower", "loader") for each in verdicts]
    alarms = sum(each["verdict"] == "regression" for each in same)
    caught = [each for each in cases["slower"] if each["time_verdict"] == "regression"]
    named = sum(op["significant"] and op["name"] == CULPRIT for each in caught for op in each["ops"][:1])
    loaders = sum(
        any(fault["code"] == "more_host_work" for fault in each["failures"]) for each in cases["loader"]
    )
    print(
        f"{gate}: {alarms} false alarms in {len(same)}; caught {len(caught)} of {len(cases['slower'])}, "
        f"{named} with {CULPRIT} named first; caught the loader in {loaders} of {len(cases['loader'])}"
    )
    return Score(alarms, len(same), len(caught), named, loaders == len(cases["loader"]))
