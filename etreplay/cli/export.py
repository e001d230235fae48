"""`etreplay export`: write the step for other tools."""

import argparse
import sys
from pathlib import Path

from etreplay.cli.options import add_trace_arguments, options_from
from etreplay.cli.signals import cleaning_up_on_sigterm
from etreplay.core.errors import InputError
from etreplay.core.files import check_outputs, write_output
from etreplay.core.notice import once_each
from etreplay.core.options import FIXED_ITERS, Options
from etreplay.core.text import printable
from etreplay.report.units import counted

_FORMATS = ("python", "chakra", "perfetto", "graphml", "dot")
_SCRIPT_ONLY = ("iters", "warmup", "threads", "seed", "tf32", "cudnn_benchmark", "dry_run", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser, kernels=False)  # A trace's own Python never goes into an export.
    add = parser.add_argument_group("output").add_argument
    add(
        "--to",
        choices=_FORMATS,
        required=True,
        help="a standalone benchmark, a Chakra trace, the timeline, or the DAG",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=_output,
        required=True,
        help="the file to write; for chakra, NAME.et becomes NAME.RANK.et in a job, and a folder will do",
    )
    add("--result", metavar="FILE", type=Path, help="take the times of a saved replay, not the original's")
    add = parser.add_argument_group("for --to python").add_argument
    add("--iters", metavar="N", type=int, help=f"the script's timed steps (default: {FIXED_ITERS})")
    add("--warmup", metavar="N", type=int, help=f"its untimed steps (default: {Options.warmup})")
    add("--threads", metavar="N", type=int, help="its CPU threads (default: as recorded, else torch's)")
    add("--seed", metavar="N", type=int, help=f"for made-up inputs and random ops (default: {Options.seed})")
    add("--tf32", action=argparse.BooleanOptionalAction, help="TF32 matrix products (default: as recorded)")
    add("--cudnn-benchmark", action=argparse.BooleanOptionalAction, help="tune cuDNN (default: as recorded)")
    add("--dry-run", action="store_true", default=None, help="check ops on fake tensors, for any --device")


@cleaning_up_on_sigterm()
def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    options = options_from(args)
    if args.to == "perfetto":
        return _export_timeline(args, options)

    from etreplay.export.job import Export
    from etreplay.export.timings import Timings
    from etreplay.report.terminal import print_warnings
    from etreplay.trace.job import open_job

    timings, job = Timings(args.result), open_job(args.trace, args.kineto, options.step)
    export = Export(job, options)
    paths = export.chakra_paths(args.output) if args.to == "chakra" else [args.output]
    inputs = [*job.inputs, args.result, *options.named_files()]
    check_outputs(paths, inputs)
    if args.to == "python":
        export.python(args.output)
    elif args.to == "chakra":
        export.chakra(paths, timings, inputs)
    else:
        export.dag(args.output, args.to, timings)
    print_warnings(once_each(export.warnings))
    where = printable(paths[0]) + (f" to {printable(paths[-1])}" if len(paths) > 1 else "")
    where += f", with their groups in {printable(export.group_file)}" if export.group_file else ""
    what = f"{counted(export.op_count, 'op')} of {counted(len(export.ranks), 'rank')}"
    print(f"Wrote {what}: {where}", file=sys.stderr)  # Not on stdout, which may be where the export went.
    return 0


def _export_timeline(args: argparse.Namespace, options: Options) -> int:
    """It needs no torch."""
    from etreplay.export.perfetto import perfetto_trace
    from etreplay.jobs.timeline import job_accounts
    from etreplay.report.terminal import print_warnings
    from etreplay.timeline.explain import required
    from etreplay.trace.job import open_job

    job = open_job(args.trace, args.kineto, options.step)
    check_outputs([args.output], job.inputs)
    accounts = required(job_accounts(job, [] if options.rank is None else [options.rank]), str(job.path))
    write_output(args.output, perfetto_trace(accounts))
    print_warnings(once_each([*job.warnings, *job.read(accounts[-1].profile.rank).warnings]))
    ranks = counted(len(accounts), "rank")
    print(f"Wrote the timeline of {ranks}: {printable(args.output)}", file=sys.stderr)
    return 0


def _output(text: str) -> Path:
    """Parse -o. A trailing slash must name an existing folder, since Path would drop the slash."""
    if text.endswith("/") and not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text}. Create it first")
    return Path(text)


def _check_flags(args: argparse.Namespace) -> None:
    chosen = (name for name in ("result", "subgraph", "ops", "skip") if getattr(args, name) is not None)
    if args.to == "perfetto" and (given := next(chosen, None)):
        raise InputError(f"--to perfetto writes all that the original's profile shows. Drop --{given}.")
    if args.to != "python":
        if given := next((name for name in _SCRIPT_ONLY if getattr(args, name) is not None), None):
            raise InputError(f"--{given.replace('_', '-')} is only for --to python. Drop it.")
    elif args.result:
        raise InputError("--result gives times, and a script takes its own. Drop it.")
