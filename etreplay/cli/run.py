"""`etreplay run`: replay a trace and show the result."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from etreplay.cli.options import (
    add_network_argument,
    add_timing_arguments,
    add_trace_arguments,
    file_of_mode,
    modes_from,
    options_from,
    trace_words,
)
from etreplay.core.collector import long_lived
from etreplay.core.errors import ReplayError
from etreplay.core.files import check_outputs, write_output
from etreplay.core.options import Options
from etreplay.results.model import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    add = parser.add_argument_group("what to hold, by keeping its stream busy").add_argument
    add(
        "--hold",
        metavar="GLOB",
        action="append",
        help="these ops or kernels, for their recorded time; repeatable",
    )
    add_network_argument(add)
    add_timing_arguments(parser)
    parser.set_defaults(mode=None)
    add = parser.add_argument_group("checks").add_argument
    add("--verify", action="store_true", help="check shapes, dtypes, strides, and kernels or values")
    add("--dry-run", action="store_true", help="check every op on fake tensors, for any device; time nothing")
    add("--strict", action="store_true", help="exit 3 if an op is skipped")
    add = parser.add_argument_group("output (with several modes, one file each: NAME.MODE.json)").add_argument
    add("-v", "--verbose", action="store_true", help="print every table, and not only one screen")
    add("--json", metavar="FILE", type=Path, help="save the result")
    add(
        "--html",
        metavar="FILE",
        type=Path,
        help="write a self-contained report; with several modes, FILE itself compares them",
    )
    add("--profile", metavar="FILE", type=Path, help="write a Kineto trace of one replayed step")


def run(args: argparse.Namespace) -> int:
    from etreplay.jobs.ranks.launch import profile_paths
    from etreplay.trace.job import open_job

    modes = modes_from(args) if args.mode is not None else [Options.mode]
    mode_file = partial(file_of_mode, modes=modes)
    runs = [options_from(args, mode=mode, profile=mode_file(args.profile, mode)) for mode in modes]
    outputs = [mode_file(path, mode) for path in (args.json, args.html) for mode in modes]
    outputs += [args.html] * (len(modes) > 1)
    check_outputs([*outputs, *(options.profile for options in runs)], [args.trace, args.kineto])
    job = open_job(args.trace, args.kineto, runs[0].step)
    outputs += [path for options in runs for path in profile_paths(job, options)]
    check_outputs(outputs, [*job.inputs, *runs[0].named_files()])

    with long_lived():
        from etreplay.jobs.replay import check_job
        from etreplay.jobs.run import default_mode, reports_here, run_modes, strict_failure, verify_failure

    if args.mode is None:
        runs = [replace(runs[0], mode=default_mode(job, args.device))]
    for options in runs:
        check_job(options)
    results: list[Result] = []

    def keep(result: Result) -> None:
        results.append(result)
        if reports_here():
            paths = (mode_file(path, result.settings["mode"]) for path in (args.json, args.html))
            _save(result, trace_words(args), *paths)

    in_turns = run_modes(job, runs, keep)
    if reports_here():
        if args.html and len(modes) > 1:
            from etreplay.report.html import page_html
            from etreplay.report.replay.page import modes_page

            write_output(args.html, page_html(modes_page(results, in_turns)))
        _show(results, trace_words(args), args.verbose, in_turns)
    for result in results:
        if failure := verify_failure(result) or (args.strict and strict_failure(result)):
            raise ReplayError(failure)
    return 0


def _save(result: Result, trace: str, json_path: Path | None, html_path: Path | None) -> None:
    if json_path:
        from etreplay.results.file import save_result

        save_result(result, json_path)
    if html_path:
        from etreplay.report.html import page_html
        from etreplay.report.replay.page import result_page
        from etreplay.report.replay.summary import next_command

        write_output(html_path, page_html(result_page(result, next_command(result, trace))))


def _show(results: list[Result], trace: str, verbose: bool, in_turns: bool) -> None:
    from etreplay.report.replay.modes import modes_document
    from etreplay.report.replay.summary import brief_document, full_document, next_command
    from etreplay.report.terminal import print_documents, print_warnings

    side_by_side = len(results) > 1 and not results[0].settings["dry_run"]
    documents = [modes_document(results, in_turns)] if side_by_side else []
    if verbose or not side_by_side:
        documents += [
            (full_document if verbose else brief_document)(result, next_command(result, trace))
            for result in results
        ]
    print_documents(documents)
    print_warnings(dict.fromkeys(notice for result in results for notice in result.warnings))
