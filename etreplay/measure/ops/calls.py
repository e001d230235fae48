"""Measuring the distinct calls of one trace in this process."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import cast

from etreplay.core.errors import EtreplayError, InputError, ReplayError
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.core.text import first_line
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph
from etreplay.measure import rows as graph_rows
from etreplay.measure.ops.distinct import Distinct, arguments_text, communicates, distinct_calls
from etreplay.measure.ops.settings import OpsSettings
from etreplay.measure.ops.single import SingleOps
from etreplay.measure.ops.timer import Timer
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
from etreplay.runtime.runner import left_eager, make_runner
from etreplay.torch_private.profiler import is_profiling
from etreplay.trace.model import Trace

_NEEDS_RANKS = "it needs the other ranks; `etreplay TRACE --ops comms` times collectives"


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
        row = graph_rows.op_row(op.with_number() if program.took_number else op, program.rank)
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
        settings |= asdict(self._settings) | {"names": list(self._settings.names)}
        in_step = {row.node: row for row in graph_rows.op_rows(graph)}
        rows = [_row(call, found, in_step) for call, found in zip(calls, measured, strict=True)]
        # The n-th fastest samples add up to a step, so that the median step is the sum of the rows.
        ranked = [
            [row.count * us for us in sorted(m.samples_us)] for row, m in zip(rows, measured, strict=True)
        ]
        samples_ms = [sum(times) / 1e3 for times in zip(*filter(None, ranked), strict=True)]
        peaks = [found.peak_bytes for found in measured if found.peak_bytes is not None]
        result = Result(
            graph_rows.trace_info(trace, graph),
            machine.environment(target),
            cast(Settings, settings),
            _coverage(graph, calls, measured),
            StepTime(median(samples_ms), [samples_ms]) if samples_ms else StepTime(),
            Memory(max(peaks, default=None)),
            # A sum of calls has none of the time between them, so the original's step is no measure for it.
            replace(graph_rows.original(trace, graph), step_ms=None, profiled_step_ms=None),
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
