"""The parts of the check. Each returns a line for the summary, or raises NotPassedError."""

import gzip
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.compiled.jobs import ON_GPU as COMPILED
from benchmarks.compiled.measure import MEMORY, measure
from benchmarks.gpu_check import profiles, train
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.workspace import ROOT, NotPassedError, Workspace
from benchmarks.loops.measure import TORCHRUN
from benchmarks.own_clock import printed_ms

OTHER_MODES = ("cuda-graph", "pt2", "pt2-cuda-graph")
# One loop that never waits, one that waits in every step, and one that loads.
TIMED_FIRST = ("bf16_flash", "fp16_scaler", "pinned_loader")
CHECKED = ("--strict", "--verify")
# For the files of tests that need more than one CUDA device: what this machine lacks for each, if anything.
NEEDS: dict[str, Callable[[Machine], str | None]] = {
    "values": lambda machine: "a GPU that computes" if machine.is_null else None,
    "two_gpus": lambda machine: None if machine.gpus >= 2 else "a second GPU",
    "public_traces": lambda machine: None if _has_corpus() else "the public traces, in ETREPLAY_CORPUS",
    "eight_gpus": lambda machine: (
        None if machine.gpus >= 8 and _has_corpus() else "8 GPUs and the public traces"
    ),
}


@dataclass(frozen=True)
class Part:
    name: str
    run: Callable[[Workspace], str]
    timed: bool = False  # Nothing else may run beside it, where its times are judged.
    lacks: Callable[[Machine], str | None] | None = None

    def answers_to(self, word: str) -> bool:
        return f"/{word}/" in f"/{self.name}/"


def all_parts() -> list[Part]:
    """The most telling first: if real values or eager times are wrong, little else matters."""
    files = {file.stem.removeprefix("test_"): file for file in sorted(ROOT.glob("tests/cuda/test_*.py"))}
    testing = [
        Part(f"tests/{name}", partial(tests, file), lacks=NEEDS.get(name)) for name, file in files.items()
    ]
    return [
        Part("first/sample", sample),
        *(Part(f"first/values/{model}", partial(values, model)) for model in train.MODELS),
        *(Part(f"first/eager/{model}", partial(eager, model), timed=True) for model in TIMED_FIRST),
        *(
            Part(f"eager/{model}", partial(eager, model), timed=True)
            for model in train.MODELS
            if model not in TIMED_FIRST
        ),
        *(Part(f"compiled/{job}", partial(compiled, job), timed=True) for job in COMPILED),
        *(Part(f"modes/{model}", partial(other_modes, model)) for model in train.MODELS),
        *sorted(testing, key=lambda part: part.lacks is not None),
    ]


def sample(space: Workspace) -> str:
    """A recording that is small enough for the project to keep."""
    trace, kept = _recorded("bf16_flash", "small", "sample", space), space.out / "sample"
    kept.mkdir(exist_ok=True)
    for path in trace.glob("*.json"):
        (kept / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    space.python("-m", "etreplay", kept, "--device", "cpu", "--dry-run", "--strict")
    return f"{sum(path.stat().st_size for path in kept.iterdir()) >> 10} KiB in {kept}"


def values(model: str, space: Workspace) -> str:
    """Made-up inputs pass every check of the kernels', and stay finite over a run of steps."""
    trace = _recorded(model, "small", "values", space)
    space.python("-m", "etreplay", trace, *CHECKED, "--iters", 10, "--json", trace / "result.json")
    count = _whole(trace / "result.json")["coverage"]["ops"]
    return f"{count} ops {'ran, but computed nothing' if space.machine.is_null else 'valid and finite'}"


def eager(model: str, space: Workspace) -> str:
    """Exactly the recorded kernels, in the time that the unrecorded loop takes by its own clock."""
    machine, size = space.machine, "small" if space.machine.is_null else "full"
    own_ms = printed_ms(space.python(*_script(model, size, machine))) if machine.tolerance else None
    trace = _recorded(model, size, "eager", space)
    profile = trace / "replayed.json"
    space.python(
        "-m", "etreplay", trace, *CHECKED, "--iters", 7, "--json", trace / "eager.json", "--profile", profile
    )
    result = _whole(trace / "eager.json")
    if not {"kernels", "streams"} <= set(result["verification"]["checks"]):
        raise NotPassedError("--verify did not compare the kernels")

    [recorded] = trace.glob("rank0.kineto.json*")
    launches = len(profiles.last_step(recorded))
    differences = profiles.differences(
        recorded, next(p for p in (profile, trace / "replayed.rank0.json") if p.exists())
    )
    if differences or not launches:
        raise NotPassedError(f"{len(differences)} difference(s) in {launches} launches: {differences[:2]}")

    line = f"{launches} launches as recorded"
    if own_ms and machine.tolerance:
        errors = [
            time_ms / own_ms - 1
            for time_ms in (result["original"]["step_ms"], result["whole_step"]["median_ms"])
        ]
        line += f"; own clock {own_ms:.2f} ms, recorded {errors[0]:+.2%}, replayed {errors[1]:+.2%}"
        if max(map(abs, errors)) > machine.tolerance:
            raise NotPassedError(f"{line}, beyond {machine.tolerance:.0%}")
    if machine.kernel_us:
        _check_op_times(result, launches, machine.kernel_us)
    is_alone = model in train.DISTRIBUTED and machine.gpus == 1
    return f"{line} (one rank, so nothing was sent)" if is_alone else line


def compiled(job: str, space: Workspace) -> str:
    """With no flag: the same kernels, values that verify, an unchanged script, and its time and memory."""
    machine = space.machine
    row = measure(job, space.folder / f"{job}-compiled", space.python, machine.gpus)
    if row.differences or not row.kernels:
        raise NotPassedError(
            f"{len(row.differences)} difference(s) in {row.kernels} launches: {row.differences[:2]}"
        )
    line = f"{row.kernels} launches as recorded, {row.mode}; memory {row.memory_error:+.1%}"
    if machine.tolerance:
        line += f"; own clock {row.own_ms:.2f} ms, replayed {row.time_error:+.2%}"
    if abs(row.memory_error) > MEMORY or abs(row.time_error) > (machine.tolerance or inf):
        raise NotPassedError(f"{line}, which is too far off")
    return line


def other_modes(model: str, space: Workspace) -> str:
    """On a small model, since compiling takes long and nothing here is judged by its time."""
    trace = _recorded(model, "small", "modes", space)
    flags = ["--mode", ",".join(OTHER_MODES), "--iters", 2, "--warmup", 1, "--json", trace / "result.json"]
    # Comparing values compiles a step with random ops twice, and tells nothing where no kernel computes.
    # There, one model is enough to try it.
    verifies = not space.machine.is_null or model == "lstm"
    checks = [flag for flag in CHECKED if flag != "--verify" or verifies]
    space.python("-m", "etreplay", trace, *checks, *flags)
    shares = []
    for mode in OTHER_MODES:
        plan = _whole(trace / f"result.{mode}.json")["plan"]
        taken = [plan[key] for key in ("compiled_share", "captured_share") if key in plan]
        if not all(taken):
            raise NotPassedError(f"{mode} ran every op eagerly")
        shares.append(f"{mode} {'/'.join(f'{share:.0%}' for share in taken)}")
    return f"whole; ops compiled/captured: {', '.join(shares)}"


def tests(path: Path, space: Workspace) -> str:
    report = space.log.with_suffix(".xml")
    space.python(
        "-m", "pytest", path, "-m", "not takes_minutes", "-v", "-ra", f"--junitxml={report}", may_fail=True
    )
    if not report.exists():
        raise NotPassedError(f"pytest died: {space.last_error()}")
    return judge_tests(report)


def judge_tests(report: Path) -> str:
    cases = list(ElementTree.parse(report).iter("testcase"))
    others = [
        f"{case.get('name')} ({outcome.tag})"
        for case in cases
        for outcome in case
        if outcome.tag in ("failure", "error", "skipped")
    ]
    if others or not cases:
        raise NotPassedError(
            f"{len(cases) - len(others)} of {len(cases)} tests passed; not {', '.join(others[:4])}"
        )
    return f"{len(cases)} tests"


def _recorded(model: str, size: str, purpose: str, space: Workspace) -> Path:
    trace = space.folder / f"{model}-{size}-{purpose}"
    space.python(
        "-m", "etreplay", "record", "-o", trace, "--", sys.executable, *_script(model, size, space.machine)
    )
    return trace


def _script(model: str, size: str, machine: Machine) -> tuple[object, ...]:
    launcher = (*TORCHRUN, min(machine.gpus, 2)) if model in train.DISTRIBUTED else ()
    return (*launcher, train.__file__, model, "--size", size)


def _whole(path: Path) -> dict[str, Any]:
    result = json.loads(path.read_text())
    coverage = result["coverage"]
    if coverage["substituted"] or not coverage["ops"] == coverage["replayed"] > 0:
        raise NotPassedError(f"{path.name}: not every op ran as recorded: {coverage}"[:300])
    if doubts := [
        each["message"] for each in result["warnings"] if each["code"] in ("not_finite", "results_differ")
    ]:
        raise NotPassedError(doubts[0])
    return result


def _check_op_times(result: dict[str, Any], launches: int, kernel_us: float) -> None:
    rows = [row for row in result["ops"] if row["rank"] == 0 and row["original_clock"] == "device"]
    counts = [round(row["original_us"] / kernel_us) for row in rows]
    if sum(counts) != launches:
        raise NotPassedError(f"the ops account for {sum(counts)} of {launches} launches")
    for row, count in zip(rows, counts, strict=True):
        if abs((row["replay_us"] or 0) - count * kernel_us) > 0.001 * count * kernel_us:
            raise NotPassedError(f"node {row['node']} has {count} kernel(s), but took {row['replay_us']} us")


def _has_corpus() -> bool:
    return bool(os.environ.get("ETREPLAY_CORPUS"))
