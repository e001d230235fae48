"""Everything that needs a GPU, in one command: the tests marked gpu, then replay against the real step.

python -m benchmarks.gpu_check --out out/gpu-check
python -m benchmarks.gpu_check --device cpu --size small      a rehearsal of what a CPU can run

Each test file and each model is a process of its own, so a failure, a hang or a lost CUDA context costs that
part alone. The folder gets the traces, each replay's result, a log of each part and figures.json.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

import etreplay
from benchmarks.zoo import WORKLOADS, workload
from etreplay.files import write_atomically
from etreplay.options import MODES
from etreplay.runtime.staged import captures, compiles
from etreplay.runtime.timing import time_once

ROOT = Path(__file__).resolve().parent.parent
# Their steps hold no host reads, so they can be captured by hand.
MODELS = ("resnet", "vit", "tiny_ops")
TARGETS = {"eager": 0.05, "cuda-graph": 0.05, "pt2": 0.15, "pt2-cuda-graph": 0.15}
BUDGET_SECONDS, TESTS_SHARE = 460, 0.35
WARM_UP, STEPS = 3, 15


def captured_by_hand(step: workload.Step) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def allow_capture(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = True


def real_ms(step: workload.Step, device: torch.device) -> float:
    return median([time_once(step, [device]) for _ in range(WARM_UP + STEPS)][WARM_UP:])


def compare_model(name: str, modes: list[str], args: argparse.Namespace) -> None:
    """Writes a row for each mode as soon as it is known. The replay goes first: it is what is on trial."""
    device, folder = torch.device(args.device), args.out / name
    if device.type == "cuda":
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(allow_capture)
    step = WORKLOADS[name].build(device, args.size, compile=compiles(modes[0]))
    if "eager" in modes:
        with etreplay.record(folder / "trace", iters=5) as recorder:
            while not recorder.done:
                step()
                recorder.step()
    for mode in modes:
        row: dict[str, Any] = {}
        try:
            result = etreplay.replay(folder / "trace", mode=mode, iters=STEPS, verify=args.verify)
            result.save(folder / f"{mode}.json")
            row |= {"replay_ms": result.step.median_ms, "skipped": len(result.coverage.skipped)}
            row["mismatches"] = len(result.verification.mismatches) if result.verification else None
            row["real_ms"] = real_ms(captured_by_hand(step) if captures(mode) else step, device)
        except Exception as error:  # The next mode may still work.
            row["error"] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            sys.excepthook(*sys.exc_info())
        write_json(row, folder / f"{mode}.row.json")


def write_json(content: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(content, indent=1) + "\n")


def run_part(command: list[str], log: Path, seconds: float) -> str | None:
    """What went wrong, if anything did."""
    if seconds < 1:
        return "no time was left for it"
    print(f"{log.stem} ...", file=sys.stderr, flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            return f"stopped after {seconds:.0f} s; see {log}"
    return f"exit status {status}; see {log}" if status else None


def run_tests(out: Path, seconds: float) -> dict[str, tuple[str, str | None]]:
    """By file: pytest's last line, which counts skips too, and the failure. No test times anything."""
    deadline = time.monotonic() + seconds

    def run(file: Path) -> tuple[str, str | None]:
        log = out / f"{'.'.join(file.with_suffix('').parts)}.log"
        log.write_text("")
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-ra", str(file)]
        problem = run_part(command, log, deadline - time.monotonic())
        return log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= "), problem

    # Other files may need packages that a machine with a GPU lacks.
    marked = (path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes())
    files = [path.relative_to(ROOT) for path in marked]
    with ThreadPoolExecutor(max((psutil.cpu_count() or 1) // 2, 1)) as pool:
        return dict(zip(map(str, files), pool.map(run, files), strict=True))


def judge(name: str, mode: str, row: dict[str, Any], timed: bool) -> tuple[str, str | None]:
    """The line for the table, and the failure if it is one."""
    if "error" in row:
        return f"{name:10}{mode:16}failed", row["error"]
    change = row["change"] = row["replay_ms"] / row["real_ms"] - 1
    line = f"{name:10}{mode:16}{row['real_ms']:10.3f}{row['replay_ms']:11.3f}{change:+9.1%}"
    if row["skipped"] or row["mismatches"]:
        return line, f"{row['skipped']} op(s) skipped, {row['mismatches'] or 0} mismatch(es)"
    # A replay leaves out the model's Python, which only a graph launch hides in a step of tiny ops.
    comparable = timed and (WORKLOADS[name].compute_bound or captures(mode))
    missed = comparable and abs(change) > TARGETS[mode]
    return line, f"{change:+.1%} off the real step, beyond {TARGETS[mode]:.0%}" if missed else None


def check(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.seconds
    on_gpu = args.device == "cuda"
    args.out.mkdir(parents=True, exist_ok=True)
    tests = run_tests(args.out, args.seconds * TESTS_SHARE)
    failures = {file: problem for file, (_, problem) in tests.items()}

    # The quick modes of every model come first, so that slow compiling cannot crowd them out.
    usable = [mode for mode in MODES if on_gpu or not captures(mode)]
    rounds = [[mode for mode in usable if compiles(mode) == compiled] for compiled in (False, True)]
    rows: dict[str, dict[str, Any]] = {name: {} for name in args.models}
    for modes, name in ((modes, name) for modes in rounds for name in args.models):
        files = {mode: args.out / name / f"{mode}.row.json" for mode in modes}
        for file in files.values():
            file.unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--models", name, "--part", *modes]
        command += ["--out", str(args.out), "--device", args.device, "--size", args.size]
        command += ["--verify"] * args.verify
        problem = run_part(command, args.out / f"{name}.{modes[0]}.log", deadline - time.monotonic())
        for mode, file in files.items():
            rows[name][mode] = json.loads(file.read_text()) if file.exists() else {"error": problem}
            file.unlink(missing_ok=True)

    for file, (outcome, _) in tests.items():
        print(f"{file:52}{outcome}")
    print(f"{'model':10}{'mode':16}{'real ms':>10}{'replay ms':>11}{'change':>9}")
    for name, mode in ((name, mode) for name in args.models for mode in usable):
        line, failures[f"{name} {mode}"] = judge(name, mode, rows[name][mode], on_gpu and args.size == "full")
        print(line)
    failed = {part: why for part, why in failures.items() if why}
    device = torch.cuda.get_device_name() if on_gpu else "cpu"
    figures = {
        "torch": torch.__version__,
        "device": device,
        "size": args.size,
        "tests": {file: outcome for file, (outcome, _) in tests.items()},
        "models": rows,
        "failures": failed,
    }
    write_json(figures, args.out / "figures.json")
    for part, why in failed.items():
        print(f"FAILED {part}: {why}")
    print(f"{len(failed)} failure(s) on {device}. The figures and traces are in {args.out}.")
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--out", type=lambda path: Path(path).resolve(), default="out/gpu-check")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--size", choices=workload.SIZES, help="default: full on a GPU, else small")
    add("--models", nargs="+", choices=WORKLOADS, default=MODELS, metavar="NAME")
    add("--seconds", type=float, default=BUDGET_SECONDS, help="stop whatever has not finished by then")
    add("--verify", action="store_true", help="also check each replay, which takes longer")
    add("--part", nargs="+", choices=MODES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.size = args.size or ("full" if args.device == "cuda" else "small")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu rehearses what a CPU can run.")
    if args.part:
        compare_model(args.models[0], args.part, args)
        return 0
    return check(args)


if __name__ == "__main__":
    sys.exit(main())
