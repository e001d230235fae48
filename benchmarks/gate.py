"""How often the gates are wrong, counted over real runs. `python -m benchmarks.gate --log FILE`.

Each gate, with its default settings, judges a 50 ms step against itself, a third of the time beside a busy
process, and against a step with one more matrix product, sized to add a tenth. As in CI, the baseline of
`compare` is the latest result of the unchanged step, taken under the same load.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.observe import record
from benchmarks.prepared import prepared, time_step
from etreplay.results.collector import collector_paused

STEP_MS, SLOWDOWN, CLOSE_ENOUGH = 50.0, 0.10, 0.004
WIDTH, LAYERS = 768, 12
CULPRIT = "aten::mm"
GATES, CASES = ("ab", "compare"), ("quiet", "busy", "slower")


def write_trace(path: Path, batch: int, extra_rows: int = 0) -> Path:
    weights = [(torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(WIDTH)) for _ in range(LAYERS)]
    start, extra = torch.randn(batch, WIDTH), torch.randn(extra_rows, WIDTH)

    def step() -> None:
        x = start
        for weight, bias in weights:
            x = x + torch.nn.functional.gelu(torch.addmm(bias, torch.layer_norm(x, [WIDTH]), weight))
        if extra_rows:
            torch.mm(extra, weights[0][0])

    record(step, path)
    return path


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
    for _ in range(2):
        base = write_trace(folder / "base.json", batch)
        batch = max(round(batch * STEP_MS / measure(base, base, 10)[0] / 8) * 8, 8)
    base, rows, tries = write_trace(folder / "base.json", batch), round(batch * LAYERS * SLOWDOWN), []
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


@contextmanager
def neighbour() -> Iterator[None]:
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def etreplay(*arguments: object) -> None:
    command = [sys.executable, "-m", "etreplay", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")


def judge(gate: str, base: Path, new: Path, load: str = "quiet") -> dict:
    before, after, verdict = (base.with_name(f"{name}.result") for name in (load, "after", "verdict"))
    if gate == "compare" and not before.exists():
        etreplay(base, "--repeats", 5, "--json", before)
    verdict.unlink(missing_ok=True)
    started = time.monotonic()
    if gate == "ab":
        etreplay("ab", base, new, "--json", verdict)
    else:
        etreplay(new, "--repeats", 5, "--json", after)
        etreplay("compare", before, after, "--json", verdict)
        if new == base:
            after.replace(before)
    seconds, found = time.monotonic() - started, json.loads(verdict.read_text())
    named = [op["name"] for op in found["ops"][:1] if op["significant"]]
    kept = {key: found[key] for key in ("verdict", "time_verdict", "change", "interval", "method")}
    return kept | {"first_op": named[0] if named else None, "seconds": round(seconds, 1)}


def run_case(gate: str, case: str, folder: Path) -> dict:
    base = folder / "base.json"
    if case == "busy":
        with neighbour():
            return judge(gate, base, base, "busy")
    return judge(gate, base, folder / "slower.json" if case == "slower" else base)


def schedule(gates: list[str], same: int, slower: int) -> list[tuple[str, str, int]]:
    """Interleaved, so that a count which is cut short still has some of each."""
    counts = {"quiet": same - same // 3, "busy": same // 3, "slower": slower}
    runs = [(gate, case, index) for gate in gates for case, count in counts.items() for index in range(count)]
    return sorted(runs, key=lambda run: run[2] / counts[run[1]])


def describe(row: dict) -> str:
    low, high = row["interval"]
    change = f"{row['change']:+.1%} ({low:+.1%} to {high:+.1%})"
    return f"{row['verdict']}, {change}, {row['first_op'] or 'no op'} named, {row['seconds']:.0f} s"


def summarise(gate: str, rows: list[dict]) -> bool:
    cases = {case: [row for row in rows if row["case"] == case] for case in CASES}
    for case, own in cases.items():
        if own:
            verdicts, seconds = Counter(row["verdict"] for row in own), [row["seconds"] for row in own]
            tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
            times = f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
            print(f"{gate}, {case}: {tally}; {times}")
    same, slower = cases["quiet"] + cases["busy"], cases["slower"]
    alarms = sum(row["verdict"] == "regression" for row in same)
    caught = [row for row in slower if row["time_verdict"] == "regression"]
    named = sum(row["first_op"] == CULPRIT for row in caught)
    print(
        f"{gate}: {alarms} false alarms in {len(same)}; caught {len(caught)} of {len(slower)}, "
        f"{named} with {CULPRIT} named first"
    )
    quick = not cases["quiet"] or statistics.median(row["seconds"] for row in cases["quiet"]) < 60
    return 60 * alarms <= len(same) and 20 * named >= 19 * len(slower) and quick


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=GATES, help="count for one gate (default: both)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="run only these")
    parser.add_argument("--same", type=int, default=60, help="runs of a step against itself")
    parser.add_argument("--slower", type=int, default=20, help="runs against the slower step")
    parser.add_argument("--turns", type=int, default=150, help="pairs of steps that size the slowdown")
    parser.add_argument("--log", type=Path, help="append each outcome here, and skip those it has")
    args = parser.parse_args()
    gates = [args.part] if args.part else list(GATES)
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    entries = [json.loads(line) for line in lines]

    def keep(entry: dict) -> None:
        entries.append(entry)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps(entry), file=log)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not entries:
            keep(calibrate(folder, args.turns))
        sizes = entries[0]
        write_trace(folder / "base.json", sizes["batch"])
        write_trace(folder / "slower.json", sizes["batch"], sizes["rows"])
        print(
            f"A step of {sizes['step_ms']:.1f} ms; the slower one takes {sizes['true_change']:+.1%}",
            flush=True,
        )
        if abs(sizes["true_change"] - SLOWDOWN) > 0.01:
            print("That is not a tenth. Start a new log, on a quieter machine or with more --turns.")
        done = {(row["gate"], row["case"], row["index"]) for row in entries[1:]}
        for gate, case, index in schedule(gates, args.same, args.slower):
            if case in args.cases and (gate, case, index) not in done:
                row = run_case(gate, case, folder)
                keep({"gate": gate, "case": case, "index": index} | row)
                print(f"{gate} {case} {index + 1}: {describe(row)}", flush=True)
    met = {gate: summarise(gate, [row for row in entries[1:] if row["gate"] == gate]) for gate in gates}
    return int(not met.get("ab", True))  # Only `ab` has targets: `compare` cannot see a machine's drift.


if __name__ == "__main__":
    sys.exit(main())
