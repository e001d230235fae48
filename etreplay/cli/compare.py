"""Gate on two saved results, or two folders of them."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from etreplay.errors import InputError
from etreplay.files import check_writable, write_atomically

if TYPE_CHECKING:
    from etreplay.report.comparison import Outcome

_OUTPUTS = {
    "json": "the verdict as JSON",
    "markdown": "Markdown for a pull-request comment",
    "junit": "JUnit XML",
    "html": "a self-contained page",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "base", metavar="BASE", type=Path, help="a result saved with --json, or a folder of them"
    )
    parser.add_argument("new", metavar="NEW", type=Path, help="the result or folder to judge against it")
    add_gate_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from etreplay.report.gate import compare

    check_outputs(args, [args.base, args.new])
    outcome = compare(
        args.base,
        args.new,
        threshold=args.threshold,
        memory_threshold=args.memory_threshold,
        fail_inconclusive=args.fail_inconclusive,
    )
    return conclude(outcome, args)


def add_gate_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that every gate has."""
    group = parser.add_argument_group("gate")
    group.add_argument(
        "--threshold",
        metavar="CHANGE",
        default="5%",
        help="the rise in step time that is a regression, as 5%% or 0.05 (default: %(default)s)",
    )
    group.add_argument(
        "--memory-threshold",
        metavar="CHANGE",
        default="10%",
        help="the rise in peak memory that is a regression (default: %(default)s)",
    )
    group.add_argument(
        "--fail-inconclusive", action="store_true", help="exit 1 when the timings are too noisy to judge"
    )
    for name, content in _OUTPUTS.items():
        group.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"write {content}")


def check_outputs(args: argparse.Namespace, inputs: list[Path]) -> None:
    for name, path in _outputs(args).items():
        check_writable(path)
        if any(path.resolve() == source.resolve() for source in inputs):
            raise InputError(f"--{name} would overwrite the input {path}. Name another file.")
        if path.suffix == ".json" and any(
            path.resolve().is_relative_to(source.resolve()) for source in inputs
        ):
            raise InputError(f"--{name} would put {path} among the inputs. Write it outside their folders.")


def conclude(outcome: "Outcome", args: argparse.Namespace) -> int:
    """Write the files that were asked for, print the report, and give the exit status."""
    from etreplay.report.gate import GATE_FORMATS, print_outcome

    for name, path in _outputs(args).items():
        write_atomically(path, GATE_FORMATS[name](outcome))
    print_outcome(outcome)
    return 0 if outcome.passed else 1


def _outputs(args: argparse.Namespace) -> dict[str, Path]:
    return {name: getattr(args, name) for name in _OUTPUTS if getattr(args, name)}
