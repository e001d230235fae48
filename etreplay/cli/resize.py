"""`etreplay resize`: the recording that another batch size or sequence length would give."""

import argparse
from pathlib import Path

from etreplay.cli.options import add_import_argument
from etreplay.cli.signals import cleaning_up_on_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "recordings", metavar="DIR", type=Path, nargs="+", help="recordings of one program at different sizes"
    )
    add(
        "--sizes",
        metavar="N,N",
        type=_sizes,
        required=True,
        help="the size of each, in the same order: two batch sizes, or three sequence lengths",
    )
    wanted = parser.add_mutually_exclusive_group(required=True).add_argument
    wanted("--to", metavar="N", type=int, help="the new size")
    wanted("--fit", metavar="MEMORY", help="find the largest size that fits in this, such as 80GiB")
    add(
        "-o",
        "--output",
        metavar="OUT",
        type=Path,
        help="a new folder for the recording (default: write none)",
    )
    add_import_argument(add)


@cleaning_up_on_sigterm()
def run(args: argparse.Namespace) -> int:
    from etreplay.api.resize import resize
    from etreplay.report.terminal import print_document, print_warnings
    from etreplay.report.transformed import resized_document

    resized = resize(
        args.recordings, sizes=args.sizes, to=args.to, fit=args.fit, output=args.output, imports=args.imports
    )
    print_document(resized_document(resized, args.sizes, args.fit))
    print_warnings(resized.warnings)
    return 0


def _sizes(text: str) -> list[int]:
    try:
        return list(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError("use whole numbers with commas between them, such as 2,4") from None
