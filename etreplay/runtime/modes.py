"""The ways to run a program."""

from typing import Any

import torch

from etreplay.errors import InputError
from etreplay.options import Options
from etreplay.program.build import NeverCalled, build_program
from etreplay.program.model import Program
from etreplay.program.placement import Placement, recorded_devices
from etreplay.results.notice import Notice
from etreplay.runtime.eager import Eager
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.plans import describe_streams
from etreplay.runtime.runner import Runner
from etreplay.runtime.staged import Staged, captures, compiles, static_plan

EXPERIMENTAL = Notice(
    "experimental",
    "Replay on CUDA is experimental: its tests have not yet run on real hardware. Check it with --verify.",
)


def check_mode(options: Options) -> None:
    """Refuse a mode that cannot run here, before any long work."""
    if captures(options.mode) and options.device == "cpu":
        raise InputError(
            f"--mode {options.mode} runs on a GPU. Drop --device cpu, or use --mode eager or pt2."
        )
    if options.dry_run:
        return
    if captures(options.mode) and not torch.cuda.is_available():
        raise InputError(
            f"--mode {options.mode} needs a GPU, and torch finds none. "
            "Add --dry-run to see the capture plan, or use --mode eager or pt2."
        )
    if compiles(options.mode):
        _check_compiler(on_cpu=options.device == "cpu" or not torch.cuda.is_available())


def make_runner(program: Program, inputs: Inputs, options: Options) -> Runner:
    on_gpu = program.placement.target.type == "cuda"
    if captures(options.mode) and not on_gpu:
        raise InputError(
            f"{program.graph.trace.path} was recorded on the CPU, and --mode {options.mode} runs on a GPU. "
            "Add --device cuda."
        )
    if compiles(options.mode):
        _check_compiler(on_cpu=not on_gpu)
    runner = Eager(program, inputs) if options.mode == "eager" else Staged(program, inputs, options)
    runner.warnings += [EXPERIMENTAL] * on_gpu
    return runner


def dry_plan(program: Program, options: Options) -> dict[str, Any]:
    """What the mode would do, found without running anything."""
    if options.mode == "eager":
        return describe_streams(program)
    placement = program.placement
    if captures(options.mode) and placement.target.type != "cuda":
        placement = Placement(recorded_devices(program.graph), torch.device("cuda", 0))
    return static_plan(build_program(program.graph, placement, communicator=NeverCalled()), options.mode)


def _check_compiler(on_cpu: bool) -> None:
    from etreplay.runtime.compiler import check_compiler

    check_compiler(on_cpu)
