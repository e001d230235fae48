"""`etreplay inspect`: describe a trace without running it."""

import argparse
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from etreplay.cli.options import add_network_argument, add_trace_arguments, options_from
from etreplay.core.collector import long_lived
from etreplay.core.files import check_outputs, write_output
from etreplay.core.options import check_factors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument(
        "--what-if",
        metavar="NAME=FACTOR",
        type=_factor,
        action="append",
        help="the step if that part were FACTOR times as fast: host, gpu, network, loading, or a glob of "
        "ops, kernels or modules; repeatable",
    )
    add_network_argument(parser.add_argument)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also print long names and shapes in full"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="save what was found")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a self-contained report")


@long_lived()
def run(args: argparse.Namespace) -> int:
    from etreplay.trace.job import open_job

    options, factors = options_from(args), dict[str, float]()
    for name, factor in args.what_if or ():
        check_factors({name: factor})
        factors[name] = factors.get(name, 1.0) * factor
    job = open_job(args.trace, args.kineto, options.step)
    check_outputs([args.json, args.html], [*job.inputs, *options.named_files()])

    from etreplay.jobs.inspect import inspect_job
    from etreplay.report.inspection import inspection_document
    from etreplay.report.terminal import print_document, print_warnings
    from etreplay.results.file import to_json

    inspection = inspect_job(job, options, factors, with_spans=bool(args.html))
    if args.json:
        data = asdict(replace(inspection, spans=None))
        write_output(args.json, to_json({key: value for key, value in data.items() if key != "spans"}))
    document = inspection_document(inspection)
    if args.html:
        from etreplay.report.html import page_html
        from etreplay.report.original_page import inspection_page

        write_output(args.html, page_html(inspection_page(inspection)))
    print_document(document.with_whole_texts() if args.verbose else document)
    print_warnings(inspection.warnings)
    return 0


def _factor(text: str) -> tuple[str, float]:
    name, _, factor = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, float(factor.removesuffix("x"))
    raise argparse.ArgumentTypeError("use NAME=FACTOR, such as gpu=2 or '*attention*=3'")
