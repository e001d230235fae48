"""Timing a trace's distinct calls in this process: alone or in a row, with a warm or a flushed cache."""

import re
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import repeat
from pathlib import Path
from statistics import median
from typing import cast

import torch

from etreplay.core.collector import collector_paused
from etreplay.core.errors import EtreplayError, InputError, ReplayError
from etreplay.core.notice import Notice
from etreplay.core.options import FIXED_ITERS, Options
from etreplay.core.progress import progress
from etreplay.core.text import first_line
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph
from etreplay.measure import describe
from etreplay.measure.ops.distinct import Distinct, SingleOps, arguments_text, communicates, distinct_calls
from etreplay.measure.ops.settings import BACK_TO_BACK, FLUSHED, OpsSettings
from etreplay.measure.peers import Alone
from etreplay.measure.settings import setting_notices, switches_for, with_recorded_settings
from etreplay.measure.trial import Trial
from etreplay.results.model import (
    BENCHMARK,
    Backward,
    CallRow,
    Coverage,
    Memory,
    OpRow,
    Result,
    Settings,
    Skip,
    StepTime,
    Substitution,
)
from etreplay.runtime import machine
from etreplay.runtime.failures import is_fatal
from etreplay.runtime.profiling import attached_notices, lost_notices, profile_program
from etreplay.runtime.runner import Runner, left_eager, make_runner
from etreplay.runtime.timing import time_once
from etreplay.torch_private.profiler import is_profiling
from etreplay.trace.model import Trace

_NEEDS_RANKS = "it needs the other ranks; `etreplay TRACE --ops comms` times collectives"
# A sample lasts at least this long, so that reading the clock and waking threads do not count.
_SAMPLE_MS = 0.5
_MOST_CALLS = 256
_USUAL_CPU_CACHE = 64 << 20
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass
class _Measured:
    row: OpRow | None = None  # Of the call alone.
    skipped: str | None = None
    substitute: str | None = None
    fallback: str | None = None
    samples_us: list[float] = field(default_factory=list)
    calls_per_sample: int | None = None
    kernel_us: float | None = None
    peak_bytes: int | None = None
    nvtx: str | None = None
    warnings: list[Notice] = field(default_factory=list)


class Timer:
    def __init__(self, options: Options, settings: OpsSettings, device: torch.device) -> None:
        self._options, self._settings = options, settings
        self._flush = _flusher(device) if settings.cache == FLUSHED else lambda: None

    def time(self, runner: Runner, nvtx: str | None) -> tuple[list[float], int]:
        """Microseconds per call for each sample, and the calls in a sample."""
        with collector_paused():
            calls = self._calls_per_sample(runner) if self._settings.timing == BACK_TO_BACK else 1
            for _ in range(self._options.warmup):
                self._sample_ms(runner, calls)
            samples = [
                self._sample_ms(runner, calls, nvtx) for _ in range(self._options.iters or FIXED_ITERS)
            ]
        return [sample * 1e3 / calls for sample in samples], calls

    def _sample_ms(self, runner: Runner, calls: int, nvtx: str | None = None) -> float:
        step = runner.step

        def in_a_row() -> None:
            for _ in repeat(None, calls):
                step()

        runner.inputs.restore()
        self._flush()
        # The range holds the call's own kernels, and not those that restore or flush.
        with torch.cuda.nvtx.range(nvtx) if nvtx else nullcontext():
            return time_once(step if calls == 1 else in_a_row, runner.lowered.placement.devices)

    def _calls_per_sample(self, runner: Runner) -> int:
        """Enough to fill a sample, unless so many would take what the op updates out of its range."""
        inputs = runner.lowered.inputs
        if any(var.reshaped or (var.storage.written and var.storage.need) for var in inputs):
            return 1
        once_ms = min(self._sample_ms(runner, 1) for _ in range(2))
        calls = max(1, min(round(_SAMPLE_MS / max(once_ms, 1e-6)), _MOST_CALLS))
        after_one = _abnormal(runner) if calls > 1 else 0
        while calls > 1:
            self._sample_ms(runner, calls)
            if _abnormal(runner) <= after_one:
                break
            calls //= 2
        return calls


class Benchmark:
    def __init__(self, trace: Trace, options: Options, settings: OpsSettings) -> None:
        self._trace, self._options = trace, with_recorded_settings(options, trace)
        self._settings = settings
        self._graph = build_graph(trace, self._options)
        self._placement = Alone().place(self._graph, self._options)
        if settings.nvtx and self._placement.target.type != "cuda":
            raise InputError("--nvtx marks work on a GPU, and this runs on the CPU. Add --device cuda.")
        self._opened: set[int] = set()
        self._measured: dict[int, _Measured] = {}  # By the node of a call's first op.

    def run(self, only: Collection[int] | None = None) -> Result:
        """`only` names calls by their first nodes."""
        on_gpu = self._placement.target.type == "cuda"
        warnings = attached_notices(on_gpu)
        switches = switches_for(self._trace, self._options, self._placement)
        with machine.configured(self._options, self._placement, switches):
            calls, singles = self._time_calls(only)
            # Nsight and torch's profiler cannot both watch the GPU, and a fused kernel belongs to no one op.
            if on_gpu and not (self._settings.nvtx or is_profiling() or self._options.compiles):
                warnings += self._add_kernel_times(calls, singles)
            result = self._result(calls)
        result.warnings += warnings
        return result

    def _time_calls(self, only: Collection[int] | None) -> tuple[list[Distinct], SingleOps]:
        """An op that runs only as its inner calls adds those to the calls, so this may go round again."""
        timer, opened = Timer(self._options, self._settings, self._placement.target), len(self._opened)
        calls = self._chosen(only)
        singles = SingleOps(self._graph, self._placement, self._options)
        for call in progress(calls, f"Timing calls ({self._options.mode})", unit="call"):
            if call.first.id not in self._measured:
                self._measured[call.first.id] = self._guarded(call, singles, timer)
        if len(self._opened) == opened:
            return calls, singles
        self._graph = build_graph(self._trace, self._options, self._opened)
        return self._time_calls(only)

    def _add_kernel_times(self, calls: list[Distinct], singles: SingleOps) -> list[Notice]:
        """Profile each call's kernels. Do this last: CUPTI stays attached, and slows each later launch."""
        lost = []
        for call in progress(calls, "Timing kernels", unit="call"):
            if (found := self._measured[call.first.id]).samples_us:
                trial = singles.prepare(call.first)
                profile = profile_program(trial.program, trial.inputs)
                kernel_us = profile.kernel_times()[call.first.id]
                found.kernel_us = kernel_us or None
                lost += [call.first.name] if kernel_us is None else []
        return lost_notices(lost)

    def _chosen(self, only: Collection[int] | None) -> list[Distinct]:
        calls = distinct_calls(self._graph)
        named = [call for call in calls if self._settings.selects(call.first.name)]
        if not named:
            names = ", ".join(list(dict.fromkeys(call.first.name for call in calls))[:12])
            raise InputError(
                f"{self._graph.path}: no op matches --name {' or '.join(self._settings.names)}. "
                f"Use a name or a glob such as '*mm'; its first ops are {names}. A composite op may have "
                "been replaced by the ops inside it."
            )
        if self._settings.with_backward:
            wanted = {*named, *(backward for call in named for backward in call.backward)}
            named = [call for call in calls if call in wanted]
        return [call for call in named if only is None or call.first.id in only]

    def _guarded(self, call: Distinct, singles: SingleOps, timer: Timer) -> _Measured:
        """A call that cannot run costs that call alone."""
        op = call.first
        if communicates(op):
            return _Measured(skipped=_NEEDS_RANKS)
        try:
            trial = singles.prepare(op)
        except InputError as error:  # It does not fit in memory, or a rule gave it the wrong inputs.
            return _Measured(skipped=str(error).removeprefix(f"{self._graph.path}: "))
        if trial.fixes.opened:
            self._opened.update(each.id for each in call.ops)
            return _Measured(skipped="it failed here, and so did the ops recorded inside it")
        if reason := trial.program.skipped.get(op.id):
            return _Measured(skipped=reason)
        try:
            return self._measure(trial, timer)
        except InputError:
            raise
        except Exception as error:  # An operator's or a compiler's own.
            cause = error.__cause__ if isinstance(error, EtreplayError) and error.__cause__ else error
            if is_fatal(cause):
                where = f"{op.describe()} of {self._graph.path}"
                raise ReplayError(
                    f"{where} failed: {first_line(cause)}. Leave it out with --skip '{op.name}'."
                ) from error
            return _Measured(skipped=f"it failed in {self._options.mode} mode: {first_line(cause)}")

    def _measure(self, trial: Trial, timer: Timer) -> _Measured:
        [op], program = trial.graph.ops, trial.program
        runner = make_runner(program, trial.inputs, self._options)
        row = describe.op_row(op.with_number() if program.took_number else op, program.rank)
        found = _Measured(row, substitute=program.substituted.get(op.id))
        found.nvtx = re.sub(r"[^A-Za-z0-9]+", "_", f"{op.name}_{op.id}") if self._settings.nvtx else None
        found.samples_us, found.calls_per_sample = timer.time(runner, found.nvtx)
        row.clock = "device" if program.on_gpu else "host"
        if not is_profiling():
            found.peak_bytes = runner.peak_bytes()
        found.warnings = [*program.warnings, *runner.warnings]
        if (undone := left_eager(runner.plan)) and not op.only_aliases:
            found.fallback = f"it could not be {undone[0]}"
        return found

    def _result(self, calls: list[Distinct]) -> Result:
        graph, target = self._graph, self._placement.target
        trace, measured = self._trace, [self._measured[call.first.id] for call in calls]
        settings = self._options.settings() | {"device": target.type, "benchmark": BENCHMARK}
        settings["iters"] = self._options.iters or FIXED_ITERS
        settings |= asdict(self._settings) | {"names": list(self._settings.names)}
        in_step = {row.node: row for row in describe.op_rows(graph)}
        rows = [_row(call, found, in_step) for call, found in zip(calls, measured, strict=True)]
        # The n-th fastest samples add up to a step, so that the median step is the sum of the rows.
        ranked = [
            [row.count * us for us in sorted(m.samples_us)] for row, m in zip(rows, measured, strict=True)
        ]
        samples_ms = [sum(times) / 1e3 for times in zip(*filter(None, ranked), strict=True)]
        peaks = [found.peak_bytes for found in measured if found.peak_bytes is not None]
        result = Result(
            describe.trace_info(trace, graph),
            machine.environment(target),
            cast(Settings, settings),
            _coverage(graph, calls, measured),
            StepTime(median(samples_ms), [samples_ms]) if samples_ms else StepTime(),
            Memory(max(peaks, default=None)),
            # A sum of calls has none of the time between them, so the original's step is no measure for it.
            replace(describe.original(trace, graph), step_ms=None, profiled_step_ms=None),
            ops=list(rows),
        )
        by_code = {notice.code: notice for found in reversed(measured) for notice in found.warnings}
        result.warnings += [*trace.warnings, *graph.warnings, *by_code.values()]
        result.warnings += setting_notices(trace, self._options, self._placement)
        if eager := sorted({row.name for row, found in zip(rows, measured, strict=True) if found.fallback}):
            message = (
                f"In {self._options.mode} mode these could not be compiled or captured: {', '.join(eager)}."
            )
            result.warnings.append(Notice("ran_eagerly", message))
        return result


def _row(call: Distinct, found: _Measured, in_step: dict[int, OpRow]) -> CallRow:
    op, count = call.first, len(call.ops)
    alone = found.row or in_step[op.id]
    kept = ("rank", "node", "name", "kind", "shapes", "phase", "flops", "bytes", "clock", "original_clock")
    row = CallRow(**{name: getattr(alone, name) for name in kept}, count=count)
    row.calls_per_sample, row.kernel_us = found.calls_per_sample, found.kernel_us
    row.peak_bytes, row.nvtx = found.peak_bytes, found.nvtx
    row.overload, row.arguments = op.operator.overload_name, arguments_text(op)
    row.status = "skipped" if found.skipped else "substituted" if found.substitute else "replayed"
    row.reason = found.skipped or "; ".join(filter(None, (found.substitute, found.fallback))) or None
    row.backward = [Backward(other.first.id, other.first.name, n) for other, n in call.backward.items()]
    if found.samples_us:
        row.replay_us = count * median(found.samples_us)
    originals = [us for each in call.ops if (us := in_step[each.id].original_us) is not None]
    if originals:
        row.original_us = sum(originals) * count / len(originals)
    return row


def _coverage(graph: Graph, calls: list[Distinct], measured: list[_Measured]) -> Coverage:
    skipped, substitutions = [], []
    for call, found in zip(calls, measured, strict=True):
        if found.skipped:
            skipped += [Skip(graph.rank, op.id, op.name, found.skipped) for op in call.ops]
        elif found.substitute:
            substitutions += [Substitution(graph.rank, op.id, op.name, found.substitute) for op in call.ops]
    coverage = Coverage.of(sum(len(call.ops) for call in calls), skipped, substitutions)
    coverage.hidden_work = graph.has_hidden_work
    return coverage


def _abnormal(runner: Runner) -> int:
    """How many of the floats that the op updates are not finite, denormal, or have decayed to zero."""
    found = 0
    for var, tensor in zip(runner.lowered.inputs, runner.inputs.tensors, strict=True):
        is_float = (tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_complex()
        if var.storage.written and is_float and tensor.layout == torch.strided and not tensor.is_meta:
            size = tensor.abs()
            found += tensor.numel() - int((size.isfinite() & (size >= torch.finfo(size.dtype).tiny)).sum())
    return found


def _flusher(device: torch.device) -> Callable[[], object]:
    """Reading twice the cache's size leaves nothing else in it, and no dirty lines for the call to evict."""
    on_gpu = device.type == "cuda"
    size = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else cpu_cache_bytes()
    return torch.ones(2 * size // 4, dtype=torch.float32, device=device).sum


def cpu_cache_bytes() -> int:
    """The size of the CPU's last cache level."""
    sizes = []
    for path in _CPU_CACHES.glob("index*/size"):
        if found := re.fullmatch(r"(\d+)([KM])\s*", path.read_text()):
            sizes.append(int(found[1]) << (10 if found[2] == "K" else 20))
    return max(sizes, default=0) or _USUAL_CPU_CACHE
