"""`etreplay inspect`: describe a trace without running it."""

import argparse
from dataclasses import asdict
from pathlib import Path

from etreplay.cli.options import add_trace_arguments, options_from
from etreplay.core.files import check_outputs, write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument("--json", metavar="FILE", type=Path, help="save what was found")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a self-contained report")


def run(args: argparse.Namespace) -> int:
    from etreplay.trace.job import open_job

    options = options_from(args)
    job = open_job(args.trace, args.kineto, options.step)
    check_outputs([args.json, args.html], [*job.inputs, *options.imported_files()])

    from etreplay.jobs.inspect import inspect_job
    from etreplay.report.inspection import inspection_document
    from etreplay.report.terminal import print_document, print_warnings
    from etreplay.results.file import to_json

    inspection = inspect_job(job, options)
    if args.json:
        write_output(args.json, to_json(asdict(inspection)))
    document = inspection_document(inspection)
    if args.html:
        from etreplay.report.html import document_page

        write_output(args.html, document_page(document))
    print_document(document)
    print_warnings(inspection.warnings)
    return 0
