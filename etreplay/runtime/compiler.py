"""Compiling a program's regions with torch.compile, and finding the op to blame when that fails."""

import threading
import time
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etreplay.core.errors import InputError, ReplayError
from etreplay.core.progress import progress
from etreplay.core.text import first_line
from etreplay.program.codegen import Code, generate, listing
from etreplay.program.instructions import GRAPH, REGION, VIEW, Block, Instruction, OpInfo, Var, replace_each
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes import Pass, run_passes
from etreplay.program.passes.frees import with_frees
from etreplay.results.model import Plan
from etreplay.runtime.failures import is_fatal
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.joint import Compiled, Joint, find_pairs
from etreplay.torch_private import inductor

_MOST_FAILURES = 30
_TICK_SECONDS = 0.5


class _JointFailed(Exception):
    pass


class Compiler:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._blamed: set[str] = set()  # The names of the ops that failed.
        self._compiled: dict[str, tuple[Compiled, Code]] = {}  # By source, so that a retry reuses them.
        self._joints: dict[tuple[str, ...], Joint] = {}
        self.compilations = inductor.graphs_compiled

    def compile(self, program: Program, passes: Sequence[Pass]) -> Program:
        """The program after `passes`, with its regions compiled. An op that fails to compile stays eager."""
        started, hits = time.perf_counter(), inductor.cache_hits()
        for _ in range(_MOST_FAILURES):
            formed = run_passes(program, passes)
            joint = self._joint_functions(formed) if program.compiles_jointly else {}
            link = partial(self._linked, joint)
            linked = replace(formed, instructions=replace_each(formed.instructions, link))
            with inductor.raising_quietly(), inductor.ordered_after_scatters(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    failure = self._first_run(linked, joint.values())
                except _JointFailed:  # Apart, the regions compile, or show which op is to blame.
                    program = replace(program, compiles_jointly=False)
                    continue
            if failure is None:
                seconds, cached = time.perf_counter() - started, inductor.cache_hits() - hits
                return _with_cost(linked, seconds, cached, len(joint))
            op, reason = failure
            # A second failure of one operator is taken for its rule: each search costs many compilations.
            alike = [each.op for each in program.instructions if each.op.name == op.name in self._blamed]
            failed = {each.id: f"it failed to compile: {reason}" for each in (op, *alike)}
            program = replace(program, not_compiled={**program.not_compiled, **failed})
            self._blamed.add(op.name)
        raise ReplayError(
            f"{program.path}: torch.compile failed on {_MOST_FAILURES} ops, such as "
            f"{', '.join(sorted(self._blamed)[:5])}. Leave them out with --skip, or use --mode eager."
        )

    def _linked(self, joint: Mapping[str, Compiled], instruction: Instruction) -> Instruction:
        if instruction.role != REGION or not (region := instruction.body):
            return instruction
        return replace(instruction, function=joint.get(region.name) or self._function(region)[0])

    def _function(self, region: Block) -> tuple[Compiled, Code]:
        if (key := _source(region)) not in self._compiled:
            code = generate(region)
            self._compiled[key] = self._torch_compile(region, code.function), code
        return self._compiled[key]

    def _joint_functions(self, program: Program) -> dict[str, Compiled]:
        """By the region's name, for those that have a partner."""
        functions: dict[str, Compiled] = {}
        for pair in find_pairs(program):
            key = _source(pair.forward), _source(pair.backward), *(var.name for var in pair.returned)
            if key not in self._joints:
                self._joints[key] = Joint(pair, partial(self._torch_compile, pair.forward))
            joint = self._joints[key]
            functions |= {pair.forward.name: joint.forward, pair.backward.name: joint.backward}
        return functions

    def _torch_compile(self, region: Block, function: Compiled) -> Compiled:
        function, options = inductor.in_a_module(function), dict(region.inductor_options) or None
        weakref.finalize(self, inductor.forget, function).atexit = False
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def _first_run(self, program: Program, joint: Collection[Compiled]) -> tuple[OpInfo, str] | None:
        """This compiles each region. Collectives are left out, so that no rank has to wait for another."""
        local = [each for each in _without_graphs(program) if not each.communicates]
        self._inputs.restore()
        interpreter = Interpreter(program.inputs, self._inputs.tensors)
        with _ticking(program.plan["regions"]) as bar:
            for instruction in with_frees(local, program.inputs):
                try:
                    interpreter.run(instruction)
                except Exception as error:  # Any part of the compiler may raise anything.
                    if instruction.body is None or is_fatal(error):
                        where = program.describe(instruction.op)
                        raise ReplayError(f"{where} failed under torch.compile: {_reason(error)}") from error
                    if instruction.function in joint:
                        raise _JointFailed from error
                    if not self._blamed:
                        _require_working_toolchain(program.placement.target)
                    return self._blame(instruction.body, instruction.writes, interpreter.values, error)
                if instruction.body:
                    bar.update()
        return None

    def _blame(
        self, region: Block, written: Sequence[Var], values: dict[Var, Any], error: Exception
    ) -> tuple[OpInfo, str]:
        """The op that Dynamo was tracing, or else the last one of the shortest prefix that fails."""
        code = self._function(region)[1]
        line = inductor.line_of(error, code.filename)
        if line and (traced := code.instructions[line - 1]) and traced.role != VIEW:
            return traced.op, _reason(error)
        ends = [at + 1 for at, each in enumerate(region.instructions) if each.role != VIEW]
        good, bad = -1, len(ends) - 1
        while bad - good > 1:
            middle = (good + bad) // 2
            tensors = [values[var].clone() if var in written else values[var] for var in region.inputs]
            try:
                self._function(_prefix(region, ends[middle]))[0](tensors)
                good = middle
            except Exception as failure:
                if is_fatal(failure):
                    raise ReplayError(f"torch.compile failed: {_reason(failure)}") from failure
                bad, error = middle, failure
        return region.instructions[ends[bad] - 1].op, _reason(error)


def _source(region: Block) -> str:
    return listing(replace(region, name="region"))


def _without_graphs(program: Program) -> Iterator[Instruction]:
    for each in program.instructions:
        yield from each.body.instructions if each.role == GRAPH and each.body else (each,)


def _prefix(region: Block, length: int) -> Block:
    """A region's first instructions. They return all that the rest would use, so none is dropped."""
    head, tail = region.instructions[:length], region.instructions[length:]
    used = {
        var.storage for var in (*region.outputs, *head[-1].defines, *(v for each in tail for v in each.reads))
    }
    outputs = [var for each in head if each.role != VIEW for var in each.defines if var.storage in used]
    return replace(region, instructions=with_frees(head, [*region.inputs, *outputs]), outputs=outputs)


def _with_cost(program: Program, seconds: float, cached: int, joint: int) -> Program:
    line = f"Compiling took {seconds:,.1f} s, with {cached:,} region(s) from Inductor's cache"
    regions, *others = program.plan["summary"]
    regions += f"; {joint // 2:,} forward region(s) compiled with their backward" * bool(joint)
    cost = Plan(summary=[regions, line, *others], compile_s=seconds, cached_regions=cached)
    return replace(program, plan=program.plan | cost)


def _reason(error: BaseException) -> str:
    return first_line(inductor.cause_of(error))


def _require_working_toolchain(device: torch.device) -> None:
    try:
        torch.compile(lambda values: values.sin() + 1, fullgraph=True)(torch.ones(4, device=device))
    except Exception as error:
        needs = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler and Python's headers"
        raise InputError(
            f"torch.compile cannot compile anything here: {_reason(error)}. It needs {needs}. "
            "Install them, or use --mode eager."
        ) from error


@contextmanager
def _ticking(regions: int) -> Iterator[Any]:
    """A progress bar whose clock runs by itself, since one region can take minutes."""
    done = threading.Event()
    with progress(None, "Compiling", total=regions, unit="region", miniters=0) as bar:

        def tick() -> None:
            while not done.wait(_TICK_SECONDS):
                bar.update(0)

        thread = threading.Thread(target=tick, daemon=True)
        thread.start()
        try:
            yield bar
        finally:
            done.set()
            thread.join()
