"""The ways to run a program."""

from typing import Any

from etreplay.errors import InputError
from etreplay.options import Options
from etreplay.program.model import Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.runner import Eager, Runner


def check_mode(options: Options) -> None:
    """Refuse a mode that cannot run here, before any long work."""
    if options.mode != "eager":
        raise InputError(f"--mode {options.mode} is not available. Use --mode eager.")


def make_runner(program: Program, inputs: Inputs, options: Options) -> Runner:
    return Eager(program, inputs)


def dry_plan(program: Program, options: Options) -> dict[str, Any]:
    """What the mode would do, found without running anything."""
    return {}
