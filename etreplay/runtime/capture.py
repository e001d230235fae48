"""Capturing a step as CUDA graphs, with whatever cannot be captured running between their launches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etreplay.errors import ReplayError
from etreplay.program.blocks import BLOCK, Block, wire
from etreplay.program.emit import Code, emit
from etreplay.program.model import ISSUE, WAIT, Instruction, Storage, Var
from etreplay.program.regions import Cut
from etreplay.program.work import Work, results_of, with_frees
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.rehearsal import first_line
from etreplay.runtime.seeds import with_movable_seeds
from etreplay.runtime.streams import on_streams

# Libraries choose algorithms, allocate workspaces and connect to other ranks in their first calls.
_WARM_UP_STEPS = 3


class Gpu:
    """Every call that capturing makes to CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def close(self) -> None:
        """NCCL cannot destroy a communicator while a graph holds one of its calls, and waits for ever."""
        while self._graphs:
            self._graphs.pop().reset()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)

    def capture(self, run: Callable[[], list[Any]]) -> tuple[Callable[[], None], list[Any]]:
        """The launch of a graph, and the tensors that it fills. Graphs must run in the order of capture."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # NCCL's watchdog thread queries events meanwhile, which would spoil a capture in the global mode.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            # A capture that fails leaves its stream current, so the outer context puts ours back.
            with torch.cuda.stream(self._stream), capturing:
                outputs = run()
        return graph.replay, outputs

    def synchronises(self, run: Callable[[], None]) -> bool:
        """Calls `run` to its end either way."""
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")
        try:
            run()
            return False
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
        finally:
            torch.cuda.set_sync_debug_mode(previous)
        run()
        return True

    def start_counting(self) -> int:
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_allocated(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)


class Capturer:
    def __init__(self, work: Work, inputs: Inputs) -> None:
        self._work, self._inputs = work, inputs
        self._gpu = Gpu(work.program.placement.target)
        self.peak_bytes = 0  # Beyond the inputs. A launch allocates nothing, so it is taken while capturing.

    def close(self) -> None:
        self._gpu.close()

    def synchronising(self) -> dict[Instruction, str]:
        """The steps that torch sees waiting for the GPU, which neither a schema nor the trace may show."""
        work, found = self._work, {}
        local = {step.op: step for step in work.steps if step.role not in (ISSUE, WAIT)}
        steps = [step for step in work.steps if step.role not in (ISSUE, WAIT)]
        self._inputs.restore()
        interpreter = Interpreter(work.program.inputs, self._inputs.tensors)
        for each in with_frees(work.with_views(steps), work.program.inputs):
            if self._gpu.synchronises(partial(interpreter.run, each)) and each.op in local:
                found[local[each.op]] = "it makes the host wait for the GPU"
        return found

    def capture(self, cut: Cut, kept: Sequence[Var]) -> list[Instruction]:
        """The steps with a launch in place of each graph."""
        work, program = self._work, self._work.program
        pieces = wire(work, [with_movable_seeds(group) for group in cut.groups], kept)
        codes = {each: self._code(each) for each in pieces if isinstance(each, Block)}
        plain = [each.called_as(codes[each].function) if isinstance(each, Block) else each for each in pieces]
        warm_up = emit(with_frees(work.with_views(plain), (*program.inputs, *kept)), program.inputs)
        for _ in range(_WARM_UP_STEPS):
            self._inputs.restore()
            with self._gpu.side_stream():
                warm_up.function(self._inputs.tensors)

        captured = {var.storage for block in codes for var in block.inputs}
        steps = [
            each.called_as(_Graph(self._gpu, codes[each], work))
            if isinstance(each, Block)
            else _at_fixed_addresses(each, captured)
            for each in pieces
        ]
        self._inputs.restore()
        before = self._gpu.start_counting()
        emit(with_frees(work.with_views(steps), program.inputs), program.inputs).function(
            self._inputs.tensors
        )
        self.peak_bytes = self._gpu.peak() - before
        return steps

    def _code(self, block: Block) -> Code:
        is_compiled = any(step.role == BLOCK for step in block.steps)
        body = block.body if is_compiled else on_streams(self._work.program, block.body)
        return emit(body, block.inputs, block.outputs)


class _Graph:
    """The first call captures it. Its inputs lie at the same addresses in every step."""

    def __init__(self, gpu: Gpu, code: Code, work: Work) -> None:
        self._gpu, self._code, self._program = gpu, code, work.program
        self._launch: Callable[[], None] | None = None
        self._outputs: list[Any] = []

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._launch is None:
            self._launch, self._outputs = self._capture(inputs)
        self._launch()
        return self._outputs

    def _capture(self, inputs: list[Any]) -> tuple[Callable[[], None], list[Any]]:
        try:
            return self._gpu.capture(lambda: self._code.function(inputs))
        except Exception as error:
            # Ending a spoilt capture raises too, and hides the op's own error.
            causes = [each for each in (error.__context__, error) if each is not None]
            culprits = ((self._code.culprit(each.__traceback__), each) for each in causes)
            culprit, cause = next((pair for pair in culprits if pair[0]), (None, error))
            op = (culprit or self._code.instructions[0]).op
            what = "" if culprit and culprit.role != BLOCK else "the ops from "
            raise ReplayError(
                f"{what}{self._program.describe(op)} could not be captured in a CUDA graph: "
                f"{first_line(cause)}. Leave the op out with --skip, or use a mode without graphs."
            ) from error


def _at_fixed_addresses(step: Instruction, captured: set[Storage]) -> Instruction:
    """What an op outside allocates, and a graph reads, is copied to where it was during the capture."""
    moving = captured - {var.storage for var in step.reads}
    if step.role == ISSUE or not any(var.storage in moving for var in results_of(step)):
        return step
    targets = step.results[0] if len(step.results) == 1 else step.results
    fixed: dict[Var, torch.Tensor] = {}

    def settle(target: Any, value: Any) -> Any:
        if type(target) is list and value is not None:
            return [settle(*pair) for pair in zip(target, value, strict=True)]
        if type(target) is not Var or target.storage not in moving:
            return value
        return fixed[target].copy_(value) if target in fixed else fixed.setdefault(target, value)

    def function(*args: Any, **kwargs: Any) -> Any:
        return settle(targets, step.function(*args, **kwargs))

    return replace(step, function=function, overload=None)
