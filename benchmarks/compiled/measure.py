"""One of `jobs`, recorded and replayed by the two commands with no flag, against its unrecorded self."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.compiled import jobs
from benchmarks.gpu_check.profiles import last_step
from benchmarks.loops.measure import TORCHRUN

MEMORY = 0.03  # The most by which the peak may differ.
Python = Callable[..., str]  # Runs it with these arguments, and returns what it printed.


class Row(NamedTuple):
    """Errors are shares of the unrecorded script's own figures."""

    own_ms: float
    time_error: float
    memory_error: float
    kernels: int
    differences: list[str]  # In kernels, in coverage, by --verify, and in the script's own result.
    mode: str


def script(name: str, gpus: int = 2) -> list[object]:
    return [*((*TORCHRUN, min(gpus, 2)) if name in jobs.DISTRIBUTED else ()), "-m", jobs.__name__, name]


def record(name: str, trace: Path, python: Python, gpus: int = 2, run_on: bool = False) -> dict:
    """Returns what the script said of itself. `generate` is a step, where by default each token's call is."""
    step_on = ["--step-on", "transformers.GenerationMixin.generate"] * (name == "generation")
    command = [sys.executable, *script(name, gpus), *["--run-on"] * run_on]
    return _own(python("-m", "etreplay", "record", "-o", trace, *step_on, "--", *command))


def measure(name: str, folder: Path, python: Python, gpus: int = 2) -> Row:
    folder.mkdir(parents=True, exist_ok=True)
    trace, own_profile, profile, saved = (
        folder / each for each in ("trace", "own.json", "replay.json", "result.json")
    )
    own = _own(python(*script(name, gpus), "--profile", own_profile))
    recorded = record(name, trace, python, gpus)
    python(
        "-m",
        "etreplay",
        trace,
        "--verify",
        "--iters",
        7,
        "--json",
        saved,
        "--profile",
        profile,
        may_fail=True,
    )
    result = json.loads(saved.read_text())
    before, after = _kernels(own_profile), _kernels(min(folder.glob("replay*.json")))
    differences = [
        *(f"missing {count}x {kernel}" for kernel, count in (before - after).items()),
        *(f"extra {count}x {kernel}" for kernel, count in (after - before).items()),
        *(f"skipped {each['name']}: {each['reason']}" for each in result["coverage"]["skipped"]),
        *map(str, result["verification"]["mismatches"]),
        *(each["message"] for each in result["warnings"] if each["code"] in ("not_finite", "results_differ")),
    ]
    # Atomic additions come in any order.
    if name in jobs.ON_GPU and abs(recorded["result"] - own["result"]) > 1e-3 * abs(own["result"]):
        differences.append(f"the recorded script gave {recorded['result']}, and not {own['result']}")
    memory_error = result["memory"]["peak_bytes"] / own["peak_bytes"] - 1 if own["peak_bytes"] else 0.0
    time_error = result["whole_step"]["median_ms"] / own["ms"] - 1
    return Row(own["ms"], time_error, memory_error, before.total(), differences, result["settings"]["mode"])


def _own(printed: str) -> dict:
    return json.loads([line for line in printed.splitlines() if line.startswith('{"ms"')][-1])


def _kernels(profile: Path) -> Counter[str]:
    sizes = "grid", "block", "bytes"
    return Counter(
        f"{each['name']} {[each['args'].get(key) for key in sizes]}" for each in last_step(profile)
    )
