"""`etreplay record`: record an unmodified training script."""

import argparse
import shlex
import signal
import sys
from pathlib import Path

from etreplay.errors import InputError
from etreplay.host import describe_exit
from etreplay.recorder.launch import record_command
from etreplay.recorder.plan import Plan, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to record into")
    for flag, default, meaning in (
        ("--warmup", Plan.warmup, "steps before anything is measured"),
        ("--iters", Plan.iters, "steps timed without a profiler"),
        ("--profiled", Plan.profiled, "steps under Kineto alone"),
    ):
        add(flag, metavar="N", type=int, default=default, help=f"{meaning} (default: %(default)s)")
    add("--calls-per-step", metavar="N", type=int, help="optimizer calls in one step (default: worked out)")
    add("--save-data", action="store_true", help="also save the contents of integer and boolean tensors")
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
    plan = Plan(args.warmup, args.iters, args.profiled, args.save_data)

    def announce() -> None:
        print(
            f"etreplay: recorded. Replay it with: etreplay {shlex.quote(str(args.output))}", file=sys.stderr
        )

    outcome = record_command(command, args.output, plan, args.calls_per_step, announce)
    status = outcome.exit_status
    problem = _problem(outcome.ranks, plan, status)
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


def _problem(ranks: list[Status], plan: Plan, exit_status: int) -> str | None:
    """Why the recording is incomplete, or None if every rank finished it."""
    failed = [status for status in ranks if not status.done]
    if ranks and not failed:
        return None
    if exit_status and not any(status.problem for status in failed):
        return _early_end(failed, exit_status)
    if not ranks:
        return (
            "the command never stepped a torch.optim optimizer, which is how steps are found.\n"
            "For inference, or to mark steps yourself, "
            "use `with etreplay.record(DIR) as recorder` and `recorder.step()`."
        )
    status = next((status for status in failed if status.problem), failed[0])
    who = f"rank {status.rank}" if status.world_size > 1 else "the script"
    if status.problem:
        return f"{who} ran on unrecorded after this error: {status.problem}"
    if not status.exited:
        return (
            f"{who} was killed or left with os._exit before the {plan.steps} steps of a recording were over."
        )
    if status.steps >= plan.steps:
        return (
            f"{who} ran {status.steps} steps, but its own profiler or recorder was in the way. "
            "Turn that off, or run more steps."
        )
    return (
        f"{who} ended after {status.steps} steps, and a recording takes {plan.describe()}. "
        "Run more steps, or lower --warmup, --iters and --profiled."
    )


def _early_end(failed: list[Status], exit_status: int) -> str:
    """Describe a command that failed early.

    A signal may be disguised: a shell exits with 128 plus its number, and a launcher such as torchrun with 1.
    """
    status = 128 - exit_status if exit_status - 128 in signal.valid_signals() else exit_status
    killed = [each.rank for each in failed if not each.exited]
    who = f" Rank {killed[0]} was killed, as by a signal." if killed and status > 0 else ""
    return f"the command {describe_exit(status)} before the recording was finished.{who} See what it printed."
