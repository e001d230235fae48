"""`etreplay ab`: gate on two set-ups, measured in alternation."""

import argparse
import shutil
from pathlib import Path

from etreplay.analysis.gate.by_time import Comparison, parse_gate
from etreplay.cli.compare import add_gate_arguments, run_gate
from etreplay.cli.options import add_selection_arguments, add_timing_arguments, options_from
from etreplay.core.errors import InputError
from etreplay.core.options import MODES, Options
from etreplay.jobs.ab.rounds import Setup
from etreplay.jobs.ab.run import Budget, run_ab
from etreplay.trace.job import input_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.conflict_handler = "resolve"  # Three of the shared flags mean something slightly different here.
    parser.add_argument("trace", metavar="TRACE", type=Path, help="a trace file, a folder or an archive")
    parser.add_argument(
        "new_trace", metavar="NEW_TRACE", type=Path, nargs="?", help="the new side's trace (default: TRACE)"
    )
    add = parser.add_argument_group("how the sides differ (every other option applies to both)").add_argument
    for side in ("base", "new"):
        add(f"--{side}-python", metavar="PYTHON", help="an interpreter that has torch (default: this one)")
        add(
            f"--{side}-env",
            metavar="NAME=VALUE",
            type=_variable,
            action="append",
            help="set an environment variable; repeatable",
        )
        add(f"--{side}-mode", metavar="MODE", choices=MODES, help="in place of --mode")
        add(f"--{side}-device", metavar="DEVICE", help="in place of --device")
    add_selection_arguments(parser)
    add_timing_arguments(parser)
    add = parser.add_argument_group("rounds").add_argument
    add("--mode", default=Options.mode, help=f"one of {', '.join(MODES)} (default: %(default)s)")
    add(
        "--budget",
        metavar="SECONDS",
        type=float,
        default=Budget.budget_s,
        help="start no fourth or later round that would end after this, and from then on end a worker that "
        "hangs (default: %(default)g)",
    )
    add("--repeats", metavar="N", type=int, help="the most rounds (default: as many as the budget allows)")
    add("--iters", metavar="N", type=int, help="timed steps in each turn (default: about 0.1 s of them)")
    add("--one-at-a-time", action="store_true", help="never keep both sides' workers in memory at once")
    add_gate_arguments(parser)


def run(args: argparse.Namespace) -> int:
    traces = [args.trace, args.new_trace or args.trace]
    pythons = [
        Path(found) for name in (args.base_python, args.new_python) if (found := shutil.which(name or ""))
    ]
    imported = Options(imports=args.imports).named_files()
    inputs = [*input_files(traces[0]), *input_files(traces[1]), *pythons, *imported]
    return run_gate(lambda: _judge(args), args, traces, inputs)


def _judge(args: argparse.Namespace) -> Comparison:
    gate = parse_gate(args.threshold, args.memory_threshold, args.fail_inconclusive)
    most_rounds = Budget.most_rounds if args.repeats is None else args.repeats
    budget = Budget(args.budget, most_rounds, args.iters, args.one_at_a_time)
    base, new = _setup(args, "base", args.trace), _setup(args, "new", args.new_trace or args.trace)
    return run_ab(base, new, gate, budget)


def _setup(args: argparse.Namespace, side: str, trace: Path) -> Setup:
    python, env, mode, device = (
        getattr(args, f"{side}_{name}") for name in ("python", "env", "mode", "device")
    )
    if not trace.exists():
        raise InputError(f"{trace} does not exist. Name a trace file, a folder or an archive.")
    if python is not None and not shutil.which(python):
        raise InputError(
            f"--{side}-python: cannot run {python!r}. Name an executable, such as VENV/bin/python."
        )
    options = options_from(args, mode=mode or args.mode, device=device or args.device, repeats=None)
    return Setup(trace, options, python, dict(env or []))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
