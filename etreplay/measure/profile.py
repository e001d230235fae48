"""`--profile`: a Kineto file of one replayed step, with the original's labels and its host work."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch.profiler import record_function

from etreplay.core.files import writing
from etreplay.graph.model import Graph
from etreplay.program.codegen import generate
from etreplay.program.holds import Stretch, spin
from etreplay.program.instructions import HELPER, helper
from etreplay.program.model import Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.profiling import profiling_for_users
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.profiler import exported
from etreplay.trace.model import STEP_LABEL


def write_profile(
    path: str, graph: Graph, program: Program, inputs: Inputs, warm_up: Callable[[], None]
) -> None:
    labels = _Labels()
    step = generate(_labelled(program, {op.id: op.context.scope for op in graph.ops}, labels)).function
    with (
        profiling_for_users(program.on_gpu, warm_up) as profiler,
        record_function(f"{STEP_LABEL}{graph.step or 0}"),
    ):
        try:
            step(inputs.tensors)
        finally:
            labels.move_to([])
        synchronize(program.placement.devices)
    with writing(path) as stream, exported(profiler) as profile, profile.open("rb") as content:
        shutil.copyfileobj(content, stream)


class _Labels:
    def __init__(self) -> None:
        self._open: list[record_function] = []

    def move_to(self, scope: Sequence[str]) -> None:
        while [label.name for label in self._open] != list(scope[: len(self._open)]):
            self._open.pop().__exit__(None, None, None)
        self._open += [record_function(name).__enter__() for name in scope[len(self._open) :]]


def host_work(time_us: float, stretch: Stretch) -> None:
    with record_function("host work"):
        spin(time_us, stretch)


def _labelled(program: Program, scopes: Mapping[int, tuple[str, ...]], labels: _Labels) -> Program:
    """A region or a graph gets the labels that are around all of its ops."""
    instructions, current = [], tuple[str, ...]()
    for each in program.instructions:
        inner = each.body.walk() if each.body else [] if each.role == HELPER else [each]
        own = [scopes[one.op.id] for one in inner if one.op.id in scopes]
        if each.function is spin:  # It comes before its op, and so before any label that begins there.
            own, each = [current, scopes.get(each.op.id, ())], replace(each, function=host_work)
        if own and (scope := _common_start(own)) != current:
            # torch writes a quote as it is, which would break the file.
            instructions.append(helper(each.op, labels.move_to, [name.replace('"', "'") for name in scope]))
            current = scope
        instructions.append(each)
    return replace(program, instructions=instructions)


def _common_start(scopes: list[tuple[str, ...]]) -> tuple[str, ...]:
    first, last = min(scopes), max(scopes)
    return first[
        : next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    ]
