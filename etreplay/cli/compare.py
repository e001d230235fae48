"""`etreplay compare`: judge and explain the change between two traces, profiles or results."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING

from etreplay.core.errors import InputError
from etreplay.core.files import check_outputs, is_replaceable, uncompressed_name, write_output
from etreplay.trace.find.listing import file_source
from etreplay.trace.recording.authorship import is_verdict

if TYPE_CHECKING:
    from etreplay.report.gate.suite import Outcome

_OUTPUTS = {
    "json": "the verdict as JSON",
    "markdown": "Markdown for a pull-request comment",
    "junit": "JUnit XML",
    "html": "a self-contained report",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "base",
        metavar="BASE",
        type=Path,
        help="a trace, a profile, a job, a saved result, or a folder of results",
    )
    parser.add_argument("new", metavar="NEW", type=Path, help="the one to judge against it")
    parser.add_argument(
        "--by",
        choices=("time", "work"),
        default="time",
        help="judge the step's time, or its FLOPs, bytes, ops, synchronisations, communication and memory "
        "(default: %(default)s)",
    )
    add_gate_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from etreplay.api.compare import compare, compared_files

    def judge() -> "Outcome":
        return compare(
            args.base,
            args.new,
            by=args.by,
            threshold=args.threshold,
            memory_threshold=args.memory_threshold,
            fail_inconclusive=args.fail_inconclusive,
        )

    return run_gate(judge, args, [args.base, args.new], compared_files(args.base, args.new))


def add_gate_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that every gate has."""
    group = parser.add_argument_group("gate")
    group.add_argument(
        "--threshold",
        metavar="CHANGE",
        default="5%",
        help="the rise that is a regression, as 5%% or 0.05 (default: %(default)s)",
    )
    group.add_argument(
        "--memory-threshold",
        metavar="CHANGE",
        default="10%",
        help="the rise in peak memory that is a regression (default: %(default)s)",
    )
    group.add_argument(
        "--fail-inconclusive", action="store_true", help="exit 1 if the verdict is inconclusive, too"
    )
    for name, content in _OUTPUTS.items():
        group.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"write {content}")


def run_gate(
    judge: Callable[[], "Outcome"], args: argparse.Namespace, sides: list[Path], inputs: list[Path]
) -> int:
    """Call `judge`, write the files that were asked for, print the report, and return the exit status.

    `sides` are the base and new paths, and `inputs` the files that no output may overwrite.
    """
    from etreplay.report.gate.outputs import GATE_FORMATS, print_outcome

    outputs = {name: getattr(args, name) for name in _OUTPUTS if getattr(args, name)}
    try:
        check_outputs(outputs.values(), inputs)
        _check_outside_inputs(outputs, sides)
        outcome = judge()
        for name, path in outputs.items():
            write_output(path, GATE_FORMATS[name](outcome))
    except Exception as error:
        _write_failure(str(error), outputs, sides, inputs)
        raise
    print_outcome(outcome)
    return 0 if outcome.passed else 1


def withdraw_verdicts(argv: list[str]) -> None:
    """An earlier gate's files would read as this one's if it were killed, or if its options did not parse."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _OUTPUTS:
        parser.add_argument(f"--{name}", type=Path, nargs="?")
    named = vars(parser.parse_known_args(argv)[0])
    with suppress(InputError, OSError):  # The gate itself reports an output that cannot be written.
        for name, path in named.items():
            if path and is_verdict(path) and is_replaceable(path):
                _write_failure("It was stopped, or one of its options was wrong.", {name: path}, [], [])


def _write_failure(message: str, outputs: dict[str, Path], sides: list[Path], inputs: list[Path]) -> None:
    from etreplay.report.gate.outputs import FAILURE_FORMATS

    for name, path in outputs.items():
        with suppress(InputError):  # The first error is the one to report.
            _check_outside_inputs({name: path}, sides)
            # Other JSON, such as a result that was named by mistake, cannot pass for a verdict.
            if name != "json" or not (old := file_source(path)) or not old.size or b'"passed"' in old.head():
                write_output(path, FAILURE_FORMATS[name](message), inputs)


def _check_outside_inputs(outputs: dict[str, Path], sides: list[Path]) -> None:
    """Refuse to write a .json file into a side's folder, where the next run would read it as input."""
    for name, path in outputs.items():
        is_inside = any(Path(realpath(path)).is_relative_to(realpath(side)) for side in sides)
        if is_inside and uncompressed_name(path.name).endswith(".json"):
            raise InputError(f"--{name} would put {path} among the inputs. Write it outside their folders.")
