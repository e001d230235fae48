"""Compiling regions with torch.compile, and finding the op to blame when that fails."""

from __future__ import annotations

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from etreplay.errors import InputError, ReplayError
from etreplay.program.blocks import Block, wire
from etreplay.program.emit import FILENAME, Code, emit
from etreplay.program.model import ISSUE, WAIT, Instruction, Var
from etreplay.program.regions import Cut, cut_regions
from etreplay.program.work import Work, results_of, with_frees
from etreplay.progress import progress
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.layouts import compiled_body
from etreplay.runtime.rehearsal import first_line, is_fatal
from etreplay.runtime.traceable import not_compilable
from etreplay.torch_private import inductor

_MOST_FAILURES = 30
_TICK_SECONDS = 0.5

Compiled = Callable[[list[Any]], list[Any]]


def check_compiler(on_cpu: bool) -> None:
    if inductor.is_switched_off() or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise InputError(
            "torch.compile is switched off here. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE, "
            "or use --mode eager."
        )
    if on_cpu and not inductor.has_cpp_compiler():
        raise InputError(
            f"--mode pt2 needs a C++ compiler, and '{os.environ.get('CXX', 'g++')}' does not run. "
            "Install g++ or clang++ and name it in CXX, or use --mode eager."
        )


class Compiler:
    def __init__(self, work: Work, inputs: Inputs) -> None:
        self._work, self._inputs = work, inputs
        self._eager = not_compilable(work)
        self._blamed: set[str] = set()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self.seconds = 0.0
        self.cached = 0  # Regions that Inductor found in its cache.

    def compile(
        self,
        steps: Sequence[Instruction],
        eager: Mapping[Instruction, str],
        kept: Sequence[Var],
        captured: bool,
    ) -> tuple[list[Instruction], Cut]:
        """The steps with a call in place of each region. `kept` must outlive them."""
        started, hits = time.perf_counter(), inductor.cache_hits()
        for _ in range(_MOST_FAILURES):
            cut = cut_regions(self._work, steps, {**self._eager, **eager}, captured)
            pieces = wire(self._work, cut.groups, (*self._work.unread, *kept))
            calls = {each: each.called_as(self._function(each)) for each in pieces if isinstance(each, Block)}
            called = [calls[each] if isinstance(each, Block) else each for each in pieces]
            with inductor.raising_quietly(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                succeeded = self._first_run(called, {call.function: each for each, call in calls.items()})
            if succeeded:
                self.seconds += time.perf_counter() - started
                self.cached += inductor.cache_hits() - hits
                return called, cut
        raise ReplayError(
            f"{self._work.program.graph.trace.path}: torch.compile failed on {_MOST_FAILURES} ops, such as "
            f"{', '.join(sorted(self._blamed)[:5])}. Leave them out with --skip, or use --mode eager."
        )

    def _function(self, block: Block) -> Compiled:
        key = (*block.steps, *block.outputs)
        if key not in self._compiled:
            code, options = self._code(block)
            function = inductor.in_a_module(code.function)
            self._compiled[key] = torch.compile(
                function, fullgraph=True, dynamic=False, options=options or None
            )
            weakref.finalize(self, inductor.forget, function).atexit = False
        return self._compiled[key]

    def _code(self, block: Block) -> tuple[Code, dict[str, Any]]:
        body, options = compiled_body(block, self._work.unread)
        return emit(body, block.inputs, block.outputs), options

    def _first_run(self, steps: list[Instruction], blocks: dict[Compiled, Block]) -> bool:
        """This compiles each region. Collectives are left out, so that no rank has to wait for another."""
        program = self._work.program
        local = [step for step in steps if step.role not in (ISSUE, WAIT)]
        self._inputs.restore()
        interpreter = Interpreter(program.inputs, self._inputs.tensors)
        with _ticking(len(blocks)) as bar:
            for instruction in with_frees(self._work.with_views(local), program.inputs):
                block = blocks.get(instruction.function)
                try:
                    interpreter.run(instruction)
                except Exception as error:  # Any part of the compiler may raise anything.
                    if block is None or is_fatal(error):
                        where = program.describe(instruction.op)
                        raise ReplayError(f"{where} failed under torch.compile: {_reason(error)}") from error
                    self._blame(block, interpreter.values, error)
                    return False
                bar.update(block is not None)
        return True

    def _blame(self, block: Block, values: dict[Var, Any], error: Exception) -> None:
        if not self._blamed:
            _require_working_toolchain(self._work.program.placement.target)
        line = inductor.line_of(error, FILENAME)
        traced = self._code(block)[0].at_line(line) if line else None
        culprit = next((step for step in block.steps if traced and step.op is traced.op), None)
        if culprit is None:
            culprit, error = self._bisect(block, values, error)
        name = culprit.op.name
        # A second failure of one operator is taken for its rule, since each search costs many compilations.
        alike = [step for step in self._work.steps if step.op.name == name and name in self._blamed]
        self._eager.update(dict.fromkeys([culprit, *alike], f"it failed to compile: {_reason(error)}"))
        self._blamed.add(name)

    def _bisect(
        self, block: Block, values: dict[Var, Any], error: Exception
    ) -> tuple[Instruction, Exception]:
        """The last step of the shortest prefix that fails."""
        good, bad = 0, len(block.steps)
        while bad - good > 1:
            middle = (good + bad) // 2
            groups = [block.steps[:middle], block.steps[middle:]]
            prefix = wire(self._work, groups, [*block.outputs, *results_of(block.steps[middle - 1])])[0]
            assert isinstance(prefix, Block)
            tensors = [values[var].clone() if var in prefix.written else values[var] for var in prefix.inputs]
            try:
                self._function(prefix)(tensors)
                good = middle
            except Exception as failure:
                if is_fatal(failure):
                    raise ReplayError(f"torch.compile failed: {_reason(failure)}") from failure
                bad, error = middle, failure
        return block.steps[bad - 1], error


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
    """One region can take minutes, so the bar's clock runs by itself."""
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
