"""Capturing a program's graph blocks as CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etreplay.core.errors import ReplayError
from etreplay.core.text import first_line
from etreplay.memory.peak import PeakByOp, peak_beyond_inputs
from etreplay.program.codegen import failed_instruction, generate
from etreplay.program.instructions import GRAPH, VIEW, Block, Instruction, Storage
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes.frees import positions_in, with_frees
from etreplay.runtime.fixed_addresses import at_fixed_addresses
from etreplay.runtime.inputs import Inputs
from etreplay.torch_private.graphs import give_back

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
        # The allocator gives the old one up with its last tensor.
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # What the allocator has cached for one stream is of no use to another.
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


def synchronising_ops(program: Program, inputs: Inputs, gpu: Gpu) -> dict[int, str]:
    """The ops that torch sees waiting for the GPU, which neither a schema nor the trace may show."""
    inputs.restore()
    interpreter = Interpreter(program.inputs, inputs.tensors)
    local = with_frees([each for each in program.instructions if not each.communicates], program.inputs)
    waiting = [each for each in local if gpu.synchronises(partial(interpreter.run, each))]
    return {each.op.id: "it makes the host wait for the GPU" for each in waiting}


class Capturer:
    def __init__(self, lowered: Program, inputs: Inputs) -> None:
        self.gpu, self._lowered, self._inputs = Gpu(lowered.placement.target), lowered, inputs
        self._launches: list[_Launch] = []
        self.peak_bytes = 0  # Beyond the inputs. A launch allocates nothing, so it is taken while capturing.

    def capture(self, program: Program) -> Program:
        """The program with a launch as the function of each graph block."""
        codes = {
            each: generate(each.body) for each in program.instructions if each.role == GRAPH and each.body
        }
        plain = [
            replace(each, function=codes[each].function) if each in codes else each
            for each in program.instructions
        ]
        warm_up = generate(replace(program, instructions=plain))
        for _ in range(_WARM_UP_STEPS):
            self._inputs.restore()
            with self.gpu.side_stream():
                warm_up.function(self._inputs.tensors)

        captured = {var.storage for graph in codes for var in graph.reads}
        fixed = [
            each if each in codes else at_fixed_addresses(each, captured) for each in program.instructions
        ]
        results = _Results(program := replace(program, instructions=fixed))
        launches = [
            replace(each, function=_Launch(self.gpu, each, program, results)) if each in codes else each
            for each in program.instructions
        ]
        self._launches += [each.function for each in launches if isinstance(each.function, _Launch)]
        program = replace(program, instructions=launches)
        self._inputs.restore()
        if program.has_recorded_graphs:
            results.peak = PeakByOp(self._lowered)
            generate(program, results.follower(program)).function(self._inputs.tensors)
            self.peak_bytes = results.peak.nbytes
        else:
            self.peak_bytes = peak_beyond_inputs(program, self._inputs.tensors)
        return program

    def close(self) -> None:
        while self._launches:
            self._launches.pop().outputs.clear()
        self.gpu.close()


class _Results:
    """What graphs leave for later ones. As in the original, a capture reuses what it has no more need of.

    Only the order of one stream makes that safe.
    """

    def __init__(self, program: Program) -> None:
        self.peak: PeakByOp | None = None
        self._owned: dict[Storage, torch.UntypedStorage] = {}
        self._flat = [each for each in program.walk() if not each.body]
        self._positions = {each: at for at, each in enumerate(self._flat)}
        self._ends = {var.storage: at for at, each in enumerate(self._flat) for var in each.reads}
        position_of, kept = positions_in(self._flat), {var.storage for var in program.outputs}
        on_one_stream = len({each.op.stream for each in self._flat} - {None}) < 2
        for storage, at in list(self._ends.items()):
            place = storage.allocation.freed_at if storage.allocation else None
            if place is None or storage in kept or not on_one_stream:
                del self._ends[storage]
            else:
                self._ends[storage] = max(at, position_of(place))

    def add(self, graph: Instruction, outputs: list[Any]) -> None:
        assert graph.body is not None
        given = {var.storage for var in graph.reads}
        for var, tensor in zip(graph.body.outputs, outputs, strict=True):
            if var.storage in self._ends and var.storage not in given and not var.storage.is_input:
                self._owned[var.storage] = tensor.untyped_storage()

    def follower(self, block: Block) -> Callable[[], None]:
        """To call as the block's first run begins, and after each of its instructions."""
        # A block is empty if all of its work is held.
        first = next((self._positions[each] for each in block.walk() if not each.body), 0)
        lasts = map(_last_of, block.instructions)
        ends = [(self._positions[each], None if each.role == VIEW else each.op) for each in lasts]
        done = iter([(first - 1, None), *ends])

        def follow() -> None:
            position, op = next(done)
            if self.peak and op:
                self.peak.after(op)
            for storage in [each for each in self._owned if self._ends[each] <= position]:
                give_back(self._owned.pop(storage))
            if self.peak:
                self.peak.restart()

        return follow


def _last_of(instruction: Instruction) -> Instruction:
    return _last_of(instruction.body.instructions[-1]) if instruction.body else instruction


class _Launch:
    """The first call captures the graph. Its inputs lie at the same addresses in every step."""

    def __init__(self, gpu: Gpu, graph: Instruction, program: Program, results: _Results) -> None:
        assert graph.body is not None
        self._gpu, self._graph, self._program, self._results = gpu, graph, program, results
        self._code = generate(graph.body, results.follower(graph.body))
        self._launch: Callable[[], None] | None = None
        self.outputs: list[Any] = []  # They keep the graphs' memory alive.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._launch is None:
            self._launch, self.outputs = self._capture(inputs)
            self._results.add(self._graph, self.outputs)
        self._launch()
        return self.outputs

    def _capture(self, inputs: list[Any]) -> tuple[Callable[[], None], list[Any]]:
        try:
            return self._gpu.capture(lambda: self._code.function(inputs))
        except Exception as error:
            # Ending a spoilt capture raises too, and hides the op's own error.
            causes = [each for each in (error.__context__, error) if each is not None]
            suspects = ((failed_instruction(each.__traceback__), each) for each in causes)
            failed, cause = next((pair for pair in suspects if pair[0]), (None, error))
            op = (failed or next(filter(None, self._code.instructions))).op
            what = "" if failed and not failed.body else "the ops from "
            raise ReplayError(
                f"{what}{self._program.describe(op)} could not be captured in a CUDA graph: "
                f"{first_line(cause)}. Leave the op out with --skip, or use a mode without graphs."
            ) from cause
