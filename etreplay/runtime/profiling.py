"""A profiled pass that attributes inner ops and kernels to the instruction that caused them."""

import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

import torch
from torch.autograd.profiler import profile
from torch.profiler import ProfilerActivity, record_function

from etreplay.core.errors import InputError
from etreplay.core.intervals import union_us
from etreplay.core.notice import Notice
from etreplay.core.recorded import Kernel
from etreplay.program.instructions import Instruction
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.profiler import activities, exported, gpu_was_profiled
from etreplay.trace.kineto.threads import Call, KinetoProfile, read_profile

# Otherwise Kineto writes a line to stderr whenever it starts or stops.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

_LABEL = "etreplay#"
_GPU_STEPS = 3  # The profiler now and then loses a kernel, most often among the first.


@dataclass
class Profile:
    steps: list[dict[Instruction, Call]] = field(default_factory=list)  # The span of each instruction.
    inner: dict[Call, list[Call]] = field(default_factory=lambda: defaultdict(list))

    def kernels(self) -> dict[int, list[list[Kernel]]]:
        """By node id: what each op launched, in each step in which the profiler lost none of it."""
        runs: dict[int, list[list[Kernel]]] = defaultdict(list)
        for step in self.steps:
            calls: dict[int, list[Call]] = defaultdict(list)
            for instruction, call in step.items():
                calls[instruction.op.id].append(call)
            for node, own in calls.items():
                whole = runs[node]
                if not any(call.lost_kernels for call in own):
                    whole.append([kernel for call in own for kernel in call.kernels or ()])
        return runs

    def kernel_times(self) -> dict[int, float | None]:
        """Microseconds in each op's own kernels; None where the profiler lost some in every step."""
        return {
            node: median(sum(kernel.duration_us for kernel in run) for run in runs) if runs else None
            for node, runs in self.kernels().items()
        }


def profiling(on_gpu: bool, record_shapes: bool = False) -> profile:
    """The profiler beneath `torch.profiler`, which would take seconds to import Inductor."""
    use_device = "cuda" if ProfilerActivity.CUDA in activities(on_gpu) else None
    return profile(use_device=use_device, record_shapes=record_shapes, use_kineto=True)


@contextmanager
def profiling_for_users(on_gpu: bool, warm_up: Callable[[], None]) -> Iterator[torch.profiler.profile]:
    """A profiler with the metadata that other tools need.

    `warm_up` runs once it is attached, but before it records.
    """
    profiler = torch.profiler.profile(activities=activities(on_gpu), record_shapes=True)
    with warnings.catch_warnings():
        # Some releases advise `acc_events`, which would build a slow tree of all events in Python.
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        profiler.prepare_trace()
    warm_up()
    profiler.start_trace()
    profiler.add_metadata("written_by", "etreplay")
    try:
        yield profiler
    finally:
        profiler.stop_trace()


def calls_of(profiler: profile) -> KinetoProfile:
    """Read from its file, which names kernels as the original's does. torch's events count some twice."""
    try:
        with exported(profiler) as path:
            return read_profile(path)
    except OSError as error:
        raise InputError(
            f"cannot write a profile in {tempfile.gettempdir()}: {error.strerror}. Make room, or set TMPDIR."
        ) from error


def device_busy_us(run: Callable[[], object], prepare: Callable[[], None]) -> float | None:
    """For how long the GPU has work in a step. `run` must wait for it at its end."""
    with profiling(on_gpu=True) as profiler:
        for _ in range(2):  # The profiler may lose the first kernels that it sees.
            prepare()
            with record_function(_LABEL):
                run()
    seen = calls_of(profiler)
    start_us = max(call.start_us for calls in seen.threads for call in calls if call.name == _LABEL)
    kernels = [each for launch in seen.launches if launch.at_us >= start_us for each in launch.kernels]
    return union_us((each.start_us, each.start_us + each.duration_us) for each in kernels) or None


def profile_program(program: Program, inputs: Inputs) -> Profile:
    on_gpu, instructions = program.on_gpu, program.instructions
    found = Profile([{} for _ in range(_GPU_STEPS if on_gpu else 1)])
    with profiling(on_gpu) as profiler:
        for step in range(len(found.steps)):
            inputs.restore()
            interpreter = Interpreter(program.inputs, inputs.tensors)
            for index, instruction in enumerate(instructions):
                with record_function(f"{_LABEL}{step * len(instructions) + index}"):
                    interpreter.run(instruction)
            synchronize(program.placement.devices)

    seen = calls_of(profiler)
    for call in (call for thread in seen.threads for call in thread):
        if call.name.startswith(_LABEL):
            step, index = divmod(int(call.name.removeprefix(_LABEL)), len(instructions))
            found.steps[step][instructions[index]] = call
        elif call.outer:
            found.inner[call.outer].append(call)
    return found


def attached_notices(on_gpu: bool) -> list[Notice]:
    """To be asked before anything is timed."""
    message = (
        "This process has profiled the GPU before, and CUPTI has stayed attached, which slows each launch. "
        "A fresh process would lack the operators or rules that this one has defined. If the host bounds "
        "the step, pass their file in `imports` with repeats=2 or more."
    )
    return [Notice("profiler_attached", message)] if on_gpu and gpu_was_profiled() else []


def lost_notices(names: list[str]) -> list[Notice]:
    """`names` has the ops whose kernel time is unknown."""
    if not names:
        return []
    message = (
        f"The profiler lost kernels of {len(names):,} op(s), first {names[0]}, so their GPU times are "
        "unknown. Check that no other profiler is attached, and that CUPTI may be used here."
    )
    return [Notice("kernels_lost", message)]
