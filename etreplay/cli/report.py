"""`etreplay report`: make an HTML, Markdown or CSV report from a saved result."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import check_outputs, write_output
from etreplay.results.model import Result

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".csv": "csv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT.json", type=Path, help="a result saved with --json")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="a .html, .md or .csv file to write (default: print the summary)",
    )
    parser.add_argument(
        "--format", choices=sorted(set(_FORMATS.values())), help="the format, if FILE's name does not say it"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="print every table, and not only one screen"
    )


def run(args: argparse.Namespace) -> int:
    from etreplay.results.file import load_result

    if args.output is None and args.format is None:
        from etreplay.report.replay.summary import brief_document, full_document
        from etreplay.report.terminal import print_document, print_warnings

        result = load_result(args.result)
        # A result does not say where its trace lies, so the next command is on the result itself.
        page = args.result.name.removesuffix(".gz").removesuffix(".json") + ".html"
        words = (
            "etreplay",
            "report",
            f"--output={page}",
            "--" * str(args.result).startswith("-"),
            str(args.result),
        )
        command = f"{shlex.join(filter(None, words))}  # the timeline and the charts"
        print_document((full_document if args.verbose else brief_document)(result, command))
        print_warnings(result.warnings)
        return 0

    from etreplay.report.html import page_html
    from etreplay.report.markdown import result_markdown
    from etreplay.report.replay.page import result_page
    from etreplay.report.spreadsheet import result_csv

    renderers: dict[str, Callable[[Result], str]] = {
        "html": lambda result: page_html(result_page(result)),
        "markdown": result_markdown,
        "csv": result_csv,
    }
    render = renderers[_format(args)]
    write_output(args.output, render(load_result(args.result)))
    return 0


def _format(args: argparse.Namespace) -> str:
    if args.output is None:
        raise InputError(f"--format {args.format} needs a file to write. Name one with -o FILE.")
    check_outputs([args.output], [args.result])
    chosen = args.format or _FORMATS.get(Path(args.output.name.removesuffix(".gz")).suffix.lower())
    if chosen is None:
        raise InputError(
            f"cannot tell the format of {args.output}. End its name in .html, .md or .csv, or use --format."
        )
    return chosen
