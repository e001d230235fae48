"""The operator benchmark as a whole: its modes, its repeats, and the ranking."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from etreplay.analysis.breakdown.original import hardware_difference
from etreplay.analysis.merge import merge_repeats
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.jobs.replay import check_job
from etreplay.jobs.serve import Parent
from etreplay.jobs.worker import Worker
from etreplay.measure.ops.calls import Benchmark
from etreplay.measure.ops.settings import ORIGINAL, REPLAY, OpsSettings
from etreplay.results.model import CallRow, Plan, Result
from etreplay.runtime import machine, plugins
from etreplay.trace.job import open_job
from etreplay.transforms.infer.trace import open_trace


class _Calls:
    """One rank of a trace."""

    def __init__(self, path: Path, kineto: Path | None, options: Options) -> None:
        self.path, self.kineto = path, kineto
        plugins.load_modules(options.imports)
        job = open_job(path, kineto, options.step)
        self._trace, self._warnings = open_trace(job, options.rank, options.step), job.warnings

    def measure(self, options: Options, settings: OpsSettings, only: set[int] | None = None) -> Result:
        result = Benchmark(self._trace, options, settings).run(only)
        result.warnings = list(dict.fromkeys([*self._warnings, *result.warnings]))
        return result


def benchmark_ops(
    path: Path, kineto: Path | None, runs: list[Options], settings: OpsSettings
) -> list[Result]:
    """A result for each of `runs`, which differ in their mode. Their rows are CallRows."""
    for options in runs:
        check_job(options)
    calls = _Calls(path, kineto, runs[0])
    eager = next((options for options in runs if options.mode == "eager"), None)
    # A pass ends with a profile of the GPU, after which its process is no longer fit for timing.
    fresh = machine.may_use_gpu(runs[0]) and (len(runs) > 1 or bool(settings.top and not eager))
    results = {"eager": _repeated(calls, eager, settings, None, fresh)} if eager else {}
    only = None
    if settings.top and len(results) < len(runs):
        # Compiling takes seconds for each call, so eager mode picks those that are worth it.
        ranking = results.get("eager") or _ranked(
            calls.measure(replace(runs[0], mode="eager"), settings), settings
        )
        only = {row.node for row in ranking.ops[: settings.top]}
        if len(ranking.ops) <= settings.top:
            only = None
    for options in runs:
        if options.mode not in results:
            results[options.mode] = _repeated(calls, options, settings, only, fresh)
    for result in results.values():
        result.plan = Plan(distinct_calls=len(result.ops))
        result.ops = result.ops[: settings.top]
    return [results[options.mode] for options in runs]


def _repeated(
    calls: _Calls, options: Options, settings: OpsSettings, only: set[int] | None, fresh: bool
) -> Result:
    if options.repeats == 1:
        result = (_in_fresh_process if fresh else _Calls.measure)(calls, options, settings, only)
    else:
        repeats = progress(range(options.repeats), "Repeats", unit="process")
        result = merge_repeats([_in_fresh_process(calls, options, settings, only) for _ in repeats])
    if only is not None:
        message = (
            f"In {options.mode} mode only the {len(only)} calls that cost most in eager mode were timed. "
            "Which they are can vary between runs, so choose calls with --name for `etreplay compare`."
        )
        result.warnings.append(Notice("top_calls_only", message))
    return _ranked(result, settings)


def _in_fresh_process(
    calls: _Calls, options: Options, settings: OpsSettings, only: set[int] | None
) -> Result:
    with Worker(f"{__name__}:serve_ops", (calls.path, calls.kineto, options, settings, only)) as worker:
        return worker.receive("timing calls")


def serve_ops(parent: Parent, path: Path, kineto: Path | None, options: Options, *choice: Any) -> Result:
    return _Calls(path, kineto, options).measure(options, *choice)


def _ranked(result: Result, settings: OpsSettings) -> Result:
    """Fill in what follows from the times, and put the costliest calls first."""
    rows, ranking = cast(list[CallRow], result.ops), _ranking(result, settings.rank_by)
    for row in rows:
        if row.replay_us:
            row.call_us = row.replay_us / row.count
            row.flops_per_s = row.flops / row.call_us * 1e6 if row.flops else None
            row.bytes_per_s = row.bytes / row.call_us * 1e6 if row.bytes else None
    call_us = {row.node: row.call_us for row in rows if row.call_us is not None}
    for row in rows:
        if row.backward and all(each.node in call_us for each in row.backward):
            row.backward_us = sum(each.count * call_us[each.node] for each in row.backward)
    rows.sort(key=lambda row: (row.replay_us is None, -(row.replay_us or row.original_us or 0.0)))
    if ranking == ORIGINAL:
        # Beside a GPU's kernels, the host's times are no costs: the two overlap.
        rows.sort(
            key=lambda row: (row.original_clock != "device" or not row.original_us, -(row.original_us or 0.0))
        )
    result.settings["rank_by"] = ranking
    return result


def _ranking(result: Result, asked: str | None) -> str:
    is_known = any(row.original_us for row in result.ops)
    if asked == ORIGINAL and not is_known:
        raise InputError(
            f"{result.trace.name}: --rank-by original needs the original's times, and no profile has them. "
            "Pass --kineto FILE, or record with `etreplay record`."
        )
    return asked or (ORIGINAL if is_known and hardware_difference(result) else REPLAY)
