"""`etreplay ops`: benchmark each distinct call alone."""

import argparse
from pathlib import Path

from etreplay.cli.options import (
    add_timing_arguments,
    add_trace_arguments,
    file_of_mode,
    modes_from,
    options_from,
)
from etreplay.core.errors import ReplayError
from etreplay.core.files import check_outputs, write_output
from etreplay.measure.ops.settings import (
    BACK_TO_BACK,
    CACHES,
    FLUSHED,
    RANKINGS,
    SEPARATE,
    TIMINGS,
    WARM,
    OpsSettings,
)
from etreplay.trace.job import input_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    add = parser.add_argument_group("which calls, and how to time them").add_argument
    add("--top", metavar="N", type=int, help="keep only the N costliest calls")
    add(
        "--rank-by",
        choices=RANKINGS,
        help="whose times say what is costliest (default: the original's if it ran on other hardware)",
    )
    add("--name", metavar="GLOB", action="append", help="only ops of this name, such as '*mm'; repeatable")
    add("--with-backward", action="store_true", help="add the backward calls of the ops that --name picks")
    add(
        "--timing",
        choices=TIMINGS,
        help="many calls between two readings of the clock, or one (default: many, if the cache is warm)",
    )
    add("--cache", choices=CACHES, default=WARM, help="L2 on a GPU, the last level on a CPU (default: warm)")
    add("--nvtx", action="store_true", help="put each call in an NVTX range of its own, for Nsight")
    add("--strict", action="store_true", help="exit 3 if a call is skipped")
    add_timing_arguments(parser, is_step=False)
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="FILE", type=Path, help="save the result; with several modes, as NAME.MODE.json")
    add("--csv", metavar="FILE", type=Path, help="write a row for each mode and call")
    add("--html", metavar="FILE", type=Path, help="write a self-contained report")


def run(args: argparse.Namespace) -> int:
    timing = args.timing or (SEPARATE if args.cache == FLUSHED else BACK_TO_BACK)
    settings = OpsSettings(
        tuple(args.name or ()), args.with_backward, args.top, timing, args.cache, args.nvtx, args.rank_by
    )
    modes = modes_from(args)
    runs = [options_from(args, mode=mode) for mode in modes]
    paths = [file_of_mode(args.json, mode, modes) for mode in modes]
    check_outputs(
        [*paths, args.csv, args.html], [*input_files(args.trace, args.kineto), *runs[0].named_files()]
    )

    from etreplay.jobs.ops import benchmark_ops
    from etreplay.jobs.run import strict_failure
    from etreplay.report.calls import calls_document
    from etreplay.report.spreadsheet import calls_csv
    from etreplay.report.terminal import print_document, print_warnings
    from etreplay.results.file import save_result

    results = benchmark_ops(args.trace, args.kineto, runs, settings)
    for result, path in zip(results, paths, strict=True):
        if path:
            save_result(result, path)
    if args.csv:
        write_output(args.csv, calls_csv(results))
    document = calls_document(results)
    if args.html:
        from etreplay.report.html import page_html
        from etreplay.report.page import Page

        write_output(args.html, page_html(Page(document)))
    print_document(document)
    print_warnings(document.warnings)
    for result in results:
        if args.strict and (failure := strict_failure(result)):
            raise ReplayError(failure)
        if not result.coverage.replayed:
            raise ReplayError(f"no call of {args.trace} could be timed; the reasons are listed above.")
    return 0
