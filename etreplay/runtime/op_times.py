"""The passes that time a step's ops one by one, and fill in the result's rows."""

from __future__ import annotations

from etreplay.graph.model import Op
from etreplay.program.model import Program
from etreplay.results.collector import collector_paused
from etreplay.results.model import Result
from etreplay.results.notice import Notice
from etreplay.runtime import kernel_check
from etreplay.runtime.profiling import Profile, lost_notices, profile_instructions
from etreplay.runtime.runner import Runner


def add_host_times(result: Result, runner: Runner, passes: int) -> None:
    with collector_paused():
        times = runner.op_times(passes)
    for row, op in zip(result.ops, runner.program.graph.ops, strict=True):
        if measured := times.get(row.node):
            row.replay_start_us, row.replay_host_us = measured.start_us, measured.host_us
            if _runs_on_gpu(op, runner.program):
                row.clock = "device"
            else:
                row.replay_us = measured.host_us


def add_kernel_times(result: Result, runner: Runner) -> None:
    """All ops run on one stream here, so that no kernel slows another."""
    program = runner.program
    profile = profile_instructions(program, runner.inputs, program.instructions)
    times, lost = profile.kernel_times(), []
    for row, op in zip(result.ops, program.graph.ops, strict=True):
        if op in times and op not in program.skipped and (times[op] != 0 or _runs_on_gpu(op, program)):
            row.replay_us, row.clock = times[op], "device"
            lost += [op.name] if row.replay_us is None else []
    result.warnings += lost_notices(lost)
    if not (result.verification and result.settings["mode"] == "eager"):  # That lists them as mismatches.
        result.warnings += _other_kernels(program, profile)


def _runs_on_gpu(op: Op, program: Program) -> bool:
    placement = program.placement
    return placement.target.type == "cuda" and (placement.moves_cpu or op.uses_gpu)


def _other_kernels(program: Program, profile: Profile) -> list[Notice]:
    differing = (
        [] if kernel_check.why_not_comparable(program) else kernel_check.check_kernels(program, profile)
    )
    if not differing:
        return []
    message = (
        f"{len(differing):,} op(s) launched other kernels than in the original, first node "
        f"{differing[0].node} ({differing[0].name}). A global switch or a library's release may differ. "
        "In eager mode, --verify lists them."
    )
    return [Notice("other_kernels", message)]
