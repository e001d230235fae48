"""`etreplay share`: copy a trace without its data and its names."""

import argparse
from pathlib import Path

from etreplay.cli.options import add_import_argument, add_input_arguments
from etreplay.cli.signals import cleaning_up_on_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT", type=Path, required=True, help="a new folder for the copy"
    )
    add_import_argument(parser.add_argument)


@cleaning_up_on_sigterm()
def run(args: argparse.Namespace) -> int:
    from etreplay.trace.job import open_job

    job = open_job(args.trace, args.kineto)

    from etreplay.report.terminal import print_document, print_warnings
    from etreplay.report.transformed import disclosure_document
    from etreplay.runtime import plugins
    from etreplay.transforms.share.trace import share_job

    plugins.load_modules(args.imports or ())
    disclosure, warnings = share_job(job, args.output)
    print_document(disclosure_document(disclosure, str(args.output)))
    print_warnings(warnings)
    return 0
