"""Modules and source lines: `python -m benchmarks.modules coverage|step_times`.

`coverage` is the share of forward and backward op time that has a module. `step_times` holds the times that
`etreplay record` saves against those of the same script with no recorder.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import median, quantiles
from timeit import repeat

import etreplay
from benchmarks.zoo import WORKLOADS
from etreplay.torch_private.step_hooks import around_outermost_modules

LEAST_SHARE, MOST_RISE, PAIRS, STEPS = 0.95, 0.03, 15, 40

_ROOT = Path(__file__).parents[1]
_ZOO = "from benchmarks.zoo import WORKLOADS\nstep = WORKLOADS[{!r}].build('cpu', 'full')"
_INFERENCE = """
import torch
from benchmarks.zoo.small_models import mlp
torch.set_grad_enabled(False)
model, x = mlp(*[16] * 101), torch.ones(4, 16)
step = lambda: model(x)
"""
_LOOP = f"""
import statistics, time
times = []
for _ in range({STEPS} + 12):
    start = time.perf_counter()
    step()
    times.append(time.perf_counter() - start)
print(statistics.median(times[3 : 3 + {STEPS}]) * 1e3)
"""
# The first two are all host time, where a hook costs most.
_TIMED = {"tiny_ops": _ZOO.format("tiny_ops"), "tiny inference": _INFERENCE, "llama": _ZOO.format("llama")}


def _python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=_ROOT, check=True, capture_output=True, text=True).stdout


def _record(folder: str, source: str, *flags: object) -> None:
    _python("-m", "etreplay", "record", "-o", folder, "--stop", *flags, "--", sys.executable, "-c", source)


def coverage() -> int:
    scripts = {name: _ZOO.format(name) + _LOOP for name in WORKLOADS}
    scripts["Trainer with LoRA"] = "import benchmarks.zoo.trainer_lora"
    missed = False
    for name, source in scripts.items():
        with tempfile.TemporaryDirectory() as folder:
            _record(folder, source, *(("--step-on", "step") if name == "kv_sampling" else ()))
            ops = etreplay.replay(folder, iters=5, strict=True).ops
        ops = [op for op in ops if op.phase not in ("optimizer", "data") and op.replay_us]
        total = sum(op.replay_us for op in ops)
        share, lines = (
            sum(op.replay_us for op in ops if getattr(op, key)) / total for key in ("module", "source")
        )
        rest: Counter[str] = Counter()
        for op in ops:
            rest[op.source] += 0 if op.module else op.replay_us / total
        outside = ", ".join(f"{line} {part:.1%}" for line, part in rest.most_common(3) if part >= 0.001)
        print(
            f"{name}: {share:.1%} has a module, {lines:.1%} a line. Outside modules: {outside or 'none'}",
            flush=True,
        )
        missed |= share < LEAST_SHARE
    return int(missed)


def _saved_ms(source: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _record(folder, source, "--iters", STEPS)
        return median(json.loads(Path(folder, "rank0.recording.json").read_text())["step_ms"])


def _hook_cost() -> float:
    """Of the hook that finds the steps of inference. It is too small to show between processes."""
    script: dict = {}
    exec(_INFERENCE, script)

    def seconds() -> float:
        return sum(repeat(script["step"], number=1, repeat=6)[1:])

    ratios = []
    for _ in range(300):
        plain, undo = seconds(), around_outermost_modules(lambda module: nullcontext())
        ratios.append(seconds() / plain)
        undo()
    return median(ratios)


def step_times() -> int:
    missed = False
    for name, source in _TIMED.items():
        pairs = [(float(_python("-c", source + _LOOP)), _saved_ms(source + _LOOP)) for _ in range(PAIRS)]
        low, ratio, high = quantiles(saved / plain for plain, saved in pairs)
        plain_ms = median(plain for plain, _ in pairs)
        print(f"{name}: {ratio:.2f}x of {plain_ms:.2f} ms; middle half {low:.2f} to {high:.2f}", flush=True)
        missed |= ratio > 1 + MOST_RISE
    print(f"tiny inference, with and without the hook in one process: {(ratio := _hook_cost()):.2f}x")
    return int(missed or ratio > 1 + MOST_RISE)


if __name__ == "__main__":
    sys.exit({"coverage": coverage, "step_times": step_times}[sys.argv[1]]())
