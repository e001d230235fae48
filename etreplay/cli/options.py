"""The flags that several commands share."""

import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from etreplay.core.options import FIXED_ITERS, MODES, OP_KINDS, Options
from etreplay.trace.recording.authorship import tagged


def add_trace_arguments(parser: argparse.ArgumentParser, kernels: bool = True) -> None:
    add_input_arguments(parser)
    add_selection_arguments(parser, kernels)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", type=Path, help="a trace file, a folder or an archive")
    parser.add_argument(
        "--kineto",
        metavar="FILE",
        type=Path,
        help="the original's timings (default: a matching file beside the trace)",
    )


def add_import_argument(add: Callable[..., object]) -> None:
    add(
        "--import",
        metavar="MODULE",
        dest="imports",
        action="append",
        help="load custom operators or rules from a module, .py file or shared library; repeatable",
    )


def add_selection_arguments(parser: argparse.ArgumentParser, kernels: bool = True) -> None:
    add = parser.add_argument_group("what to replay").add_argument
    add("--step", metavar="N", type=_step, help="a step's number, or 'all' (default: one typical step)")
    add(
        "--subgraph",
        metavar="NAME",
        help="only the ops of this module path, or under this record_function label; it may be a glob",
    )
    add("--ops", choices=OP_KINDS, help="compute ops, collectives, or all (the default)")
    add(
        "--skip",
        metavar="GLOB",
        action="append",
        help="leave out ops by name, such as 'fbgemm::*'; repeatable",
    )
    add("--rank", metavar="N", type=int, help="one rank alone, with its collectives held")
    add_import_argument(add)
    if kernels:
        add(
            "--trust-kernels",
            action="store_true",
            help="run Triton sources that your own recorder did not sign; they are Python code",
        )
    add(
        "--device", help="cpu, cuda or cuda:N (default: a GPU for a CUDA trace if there is one, else the CPU)"
    )


def add_network_argument(add: Callable[..., object]) -> None:
    add(
        "--network",
        metavar="FILE",
        help="collectives' times: nccl-tests' output, a folder of such files, or a bandwidth as in 400GB/s",
    )


def add_timing_arguments(parser: argparse.ArgumentParser, is_step: bool = True) -> None:
    add = parser.add_argument_group("how to run it").add_argument
    add(
        "--mode",
        default=Options.mode,
        help=f"{', '.join(MODES)}, or several with commas (default: {Options.mode}; `run` takes that "
        "of a recorded script)",
    )
    if is_step:
        add(
            "--iters", metavar="N", type=int, help="timed steps (default: until the step is known within 1%%)"
        )
        add(
            "--budget",
            metavar="SECONDS",
            type=float,
            help=f"without --iters, stop when the timed steps add up to this (default: {Options.budget:g})",
        )
    else:
        add("--iters", metavar="N", type=int, help=f"samples (default: {FIXED_ITERS})")
    add("--warmup", metavar="N", type=int, help=f"untimed steps first (default: {Options.warmup})")
    add(
        "--repeats", metavar="N", type=int, help=f"fresh processes to measure in (default: {Options.repeats})"
    )
    add("--threads", metavar="N", type=int, help="CPU threads (default: as recorded, else torch's)")
    add("--seed", metavar="N", type=int, help=f"for made-up inputs and random ops (default: {Options.seed})")
    add("--tf32", action=argparse.BooleanOptionalAction, help="TF32 matrix products (default: as recorded)")
    add(
        "--cudnn-benchmark",
        action=argparse.BooleanOptionalAction,
        help="let cuDNN try its algorithms (default: as recorded)",
    )
    if not is_step:
        return
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        help=f"the limit on a stalled collective (default: {Options.timeout:g})",
    )


def options_from(args: argparse.Namespace, **overrides: Any) -> Options:
    given = {field.name: getattr(args, field.name, None) for field in fields(Options)} | overrides
    return Options(**{name: value for name, value in given.items() if value is not None})


def trace_words(args: argparse.Namespace) -> str:
    """The trace and the choice of what to replay, as they would be typed again."""
    words = [os.path.join(".", args.trace) if str(args.trace).startswith("-") else str(args.trace)]
    for name in ("kineto", "step", "subgraph", "ops", "skip", "rank", "imports", "device"):
        given = getattr(args, name)
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            words += [f"--{'import' if name == 'imports' else name}", str(value)]
    return shlex.join(words + ["--trust-kernels"] * args.trust_kernels)


def modes_from(args: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(mode.strip() for mode in args.mode.split(",")))


def file_of_mode(path: Path | None, mode: str, modes: list[str]) -> Path | None:
    """Where one mode's output goes: NAME.MODE.json if there are several modes, else `path` itself."""
    return tagged(path, mode) if path and len(modes) > 1 else path


def _step(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError("use a step's number, or 'all'")
    return text if text == "all" else int(text)
