"""`etreplay record`: record an unmodified script."""

import argparse
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from etreplay.core import trust
from etreplay.core.errors import InputError
from etreplay.core.host import describe_exit
from etreplay.core.text import printable
from etreplay.core.variation import MOST_CALLS, MOST_SECONDS
from etreplay.recorder.launch import Outcome, record_command
from etreplay.recorder.plan import USUALLY_PROFILED, Plan, Saved, Session, Status
from etreplay.report.units import counted

_LISTED = 4
_NAMES = (
    "Give a function or method by its dotted name: `predict` or `Engine.run` for one at the top level of the "
    "script, else with its module, as in `mypackage.serve.predict`."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to record into")
    for flag, default, meaning in (
        ("--warmup", Plan.warmup, "steps before anything is measured"),
        ("--iters", Plan.iters, "steps timed without a profiler"),
    ):
        add(flag, metavar="N", type=int, default=default, help=f"{meaning} (default: %(default)s)")
    add(
        "--profiled",
        metavar="N",
        type=int,
        help=f"steps under Kineto alone (default: {USUALLY_PROFILED}, or fewer if they are long)",
    )
    add(
        "--steps", metavar="N", type=int, help="trace N steps in a row (default: one, or more if they differ)"
    )
    add("--calls-per-step", metavar="N", type=int, help="optimizer calls in one step (default: worked out)")
    add(
        "--step-on",
        metavar="NAME",
        help="make each call of this function or method a step, as in transformers.GenerationMixin.generate",
    )
    add("--stop", action="store_true", help="end the script, on all ranks, once the recording is written")
    add(
        "--uncompiled",
        action="store_true",
        help="time the script as it is, but trace with torch.compile off, to try other modes on its ops",
    )
    add("--save-data", action="store_true", help="save data too: exact indices, integer and boolean tensors")
    add(
        "--max-gb",
        metavar="GB",
        type=float,
        default=Plan.max_gb,
        help="give up if a step's trace passes this size; the script runs on (default: %(default)g)",
    )
    add("script", metavar="-- COMMAND...", nargs=argparse.REMAINDER, help="python train.py, or torchrun ...")


def run(args: argparse.Namespace) -> int:
    """Return the recorded command's exit status, or raise if it succeeded but nothing was recorded."""
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not command:
        raise InputError("there is no command to record. Try: etreplay record -o DIR -- python train.py")
    if args.calls_per_step is not None and args.calls_per_step < 1:
        raise InputError(f"--calls-per-step is {args.calls_per_step}, but must be 1 or more.")
    if args.warmup == 0:
        raise InputError(
            "--warmup is 0, but must be 1 or more: the first step includes the script's start-up."
        )
    if args.step_on is not None and not re.fullmatch(r"[^\W\d]\w*([.:][^\W\d]\w*)*", args.step_on):
        raise InputError(f"--step-on cannot be {args.step_on!r}. {_NAMES}")
    if args.step_on and args.calls_per_step:
        raise InputError(
            "--calls-per-step counts an optimizer's calls, which --step-on ignores. Drop one of them."
        )
    counts = args.warmup, args.iters, args.profiled
    plan = Plan(*counts, args.save_data, args.uncompiled, args.stop, args.steps, args.max_gb)
    session = Session(str(args.output), "", plan, args.calls_per_step, args.step_on)

    def announce(ranks: list[Status]) -> None:
        for remark in _remarks(ranks, plan):
            _say(remark)
        _say(f"recorded. Replay it with: etreplay {shlex.quote(str(args.output))}")

    outcome = record_command(command, session, announce, _say)
    status = outcome.exit_status
    problem = _problem(outcome, session)
    if problem is not None:
        message = f"no whole step was recorded into {args.output}: {problem}"
        if status == 0:
            raise InputError(message)
        print(f"etreplay: {message}", file=sys.stderr)
    elif status < 0:
        print(
            f"etreplay: the recording is whole, but later the command {describe_exit(status)}.",
            file=sys.stderr,
        )
    return status if status >= 0 else 128 - status  # As a shell gives it.


def _say(line: str) -> None:
    print(f"etreplay: {printable(line)}", file=sys.stderr)


def _remarks(ranks: list[Status], plan: Plan) -> Iterator[str]:
    """What the user may not expect of a whole recording."""
    status, copied = ranks[0], sorted({name for each in ranks if each.saved for name in each.saved.copied})
    assert status.saved is not None
    if status.modules:
        yield f"the script has no optimizer, so a step is a call of {' and '.join(status.modules[:_LISTED])}."
    if status.other_modules:
        yield (
            f"it also calls {', '.join(status.other_modules[:_LISTED])} outside those steps. To include "
            "that, name the function around it all with --step-on."
        )
    if status.saved.is_short:
        yield (
            f"the script made {counted(status.steps, 'step')}, so {status.saved.timed} could be timed "
            f"and {status.saved.profiled} profiled. A full recording takes {plan.describe()}."
        )
    if status.saved.is_short and status.on_other_threads:
        yield (
            f"it made {counted(status.on_other_threads, 'more call')} on other threads, but a recording "
            "follows one. Have one thread make all the steps."
        )
    if status.saved.differ and not plan.steps:
        yield _variation(status.saved)
    if not status.saved.has_ops:
        yield "the traced step called no operator. Name the function that does the work with --step-on."
    if plan.uncompiled and status.saved.timed_mode is None:
        yield "torch.compile had no part in the traced step, so --uncompiled changed nothing."
    if status.saved.timed_mode and not plan.uncompiled:
        yield (
            "on a CPU no trace shows torch.compile's kernels, so the profiled and traced steps ran without "
            "it, as with --uncompiled. A replay compiles their ops again."
        )
    if copied:
        yield f"the recording holds the source of these Triton functions: {', '.join(copied)}."
    if status.saved.why_unsigned:
        yield (
            f"its Triton kernels are not signed, so a replay needs --trust-kernels: "
            f"{status.saved.why_unsigned}. {trust.VARIABLE} can name another folder for the key."
        )


def _variation(saved: Saved) -> str:
    if saved.period:
        return f"its steps differ, and repeat after {saved.period}. One round of them was traced."
    if saved.traced > 1:
        return f"its steps differ, so {saved.traced} in a row were traced. --steps sets how many."
    limit = f"more would pass the limit of {MOST_CALLS:,} calls or {MOST_SECONDS:g} s"
    cause = limit if saved.is_final else "it ended too soon"
    return (
        f"its steps differ, but only one was traced, since {cause}. "
        "Give --steps N for several, which takes at least 3N + 4 steps."
    )


def _no_steps(outcome: Outcome, name: str | None) -> str:
    if name and outcome.found_name:
        return f"the command never called {name}, unless from compiled code. Name a function around that."
    if name and outcome.unfit_name:
        return (
            f"{name} is a class, an object or a generator, whose call is no step. Name a function or "
            "method that does a step's work before it returns, as in Engine.run."
        )
    if name:
        return f"the command never defined or imported a function {name}. {_NAMES}"
    cause = "never stepped an optimizer, or called an nn.Module outside compiled code. Those mark steps"
    if outcome.has_optimizer:
        cause = "made a torch.optim optimizer but never stepped it, which is how steps are found"
    return (
        f"the command {cause}.\nName the function that makes one step with --step-on, or mark steps yourself "
        "with `with etreplay.record(DIR) as recorder` and `recorder.step()`."
    )


def _problem(outcome: Outcome, session: Session) -> str | None:
    """Why the recording is incomplete, or None if every rank finished it."""
    ranks, exit_status, plan = outcome.ranks, outcome.exit_status, session.plan
    failed = [status for status in ranks if not status.done]
    if ranks and not failed:
        return None
    if exit_status and not any(status.problem for status in failed):
        return _early_end(failed, exit_status)
    if not ranks:
        return _no_steps(outcome, session.step_on)
    status = next((status for status in failed if status.problem), failed[0])
    who = f"rank {status.rank}" if status.world_size > 1 else "the script"
    if status.problem:
        return f"{who} ran on unrecorded after this error: {status.problem}"
    if not status.exited:
        return (
            f"{who} was killed or left with os._exit before the {plan.length} steps of a recording were over."
        )
    if status.interrupted or status.steps >= plan.length:
        return (
            f"{who} ran {status.steps} steps, but its own profiler or recorder was in the way. "
            "Turn that off, or run more steps."
        )
    return (
        f"{who} ended after {counted(status.steps, 'step')}, of which none could be traced: start-up is "
        "part of the first step of training, and a step that compiles or captures a graph is passed over. "
        "Run more steps, or try --step-on or --uncompiled."
    )


def _early_end(failed: list[Status], exit_status: int) -> str:
    """Describe a command that failed early.

    A signal may be disguised: a shell exits with 128 plus its number, and a launcher such as torchrun with 1.
    """
    status = 128 - exit_status if exit_status - 128 in signal.valid_signals() else exit_status
    killed = [each.rank for each in failed if not each.exited]
    who = f" Rank {killed[0]} was killed, as by a signal." if killed and status > 0 else ""
    return f"the command {describe_exit(status)} before the recording was finished.{who} See what it printed."
