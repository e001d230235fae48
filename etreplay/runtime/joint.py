"""Compiling a forward region together with its backward region, as torch.compile does with a model.

The recorded ops save what eager mode saved. From the joint graph a compiler chooses anew what to save and
what to compute again, which changes the kernels, their layouts and the peak memory. So it is given the two
regions as one `autograd.Function`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program.codegen import generate
from etreplay.program.instructions import REGION, Block, Instruction, Var
from etreplay.program.model import Program
from etreplay.program.passes.regions import empty_like

Compiled = Callable[[list[Any]], list[Any]]


class Pair(NamedTuple):
    forward: Block
    backward: Block
    returned: list[Var]  # The forward region's results that others than the backward region read.
    tangents: list[Var]  # What the backward region gets from elsewhere.


def find_pairs(program: Program) -> Iterator[Pair]:
    """A backward region goes with the forward region that made most of its inputs."""
    instructions, paired = program.instructions, set()
    regions = {at: each for at, each in enumerate(instructions) if each.role == REGION}
    backward = [at for at, each in regions.items() if each.op.phase == "backward"]
    makers = {var: at for at, each in regions.items() if at not in backward for var in each.defines}
    readers = Counter([*program.outputs, *(var for each in instructions for var in set(each.reads))])
    for end in backward:
        for start, _ in Counter(makers[var] for var in regions[end].reads if var in makers).most_common(1):
            if start not in paired and (pair := _pair(instructions[start : end + 1], readers)):
                paired.add(start)
                yield pair


def _pair(instructions: Sequence[Instruction], readers: Counter[Var]) -> Pair | None:
    """Of the first and the last of these, if they fit together as a function and its derivative."""
    first, *_, last = instructions
    assert first.body and last.body
    own, saved = {*first.reads, *first.defines}, set(last.reads)
    tangents = [var for var in last.reads if var not in own]
    are_floats = all("float" in var.ref.dtype for var in (*tangents, *last.defines))
    # Whatever the forward region saw may be read again, so it must not have changed.
    written = {var.storage for each in instructions[1:] for var in each.writes}
    if not (tangents and last.defines and are_floats) or last.writes or written & {v.storage for v in own}:
        return None
    returned = [var for var in first.defines if readers[var] != 1 or var not in saved]
    return Pair(first.body, last.body, returned, tangents)


class Joint:
    """The functions of the two regions. A result that only the second reads comes back as None."""

    def __init__(self, pair: Pair, compiled: Callable[[Compiled], Compiled]) -> None:
        self._pair, self._function = pair, compiled(_differentiable(pair))
        # Autograd computes only the gradients of inputs, so each result of the backward region needs one.
        self._weights = list(map(_without_memory, pair.backward.outputs))
        self._edges: list[Any] = []

    def forward(self, inputs: list[Any]) -> list[Any]:
        returned = self._pair.returned
        with torch.enable_grad():
            results = self._function([*inputs, *self._weights])
            self._edges = list(map(get_gradient_edge, results[len(returned) :]))
        return list(map(dict(zip(returned, results, strict=False)).get, self._pair.forward.outputs))

    def backward(self, inputs: list[Any]) -> list[Any]:
        values = dict(zip(self._pair.backward.inputs, inputs, strict=True))
        edges, self._edges = self._edges, []
        return list(torch.autograd.grad(edges, self._weights, [values[var] for var in self._pair.tangents]))


def _without_memory(var: Var) -> torch.Tensor:
    scalar = torch.empty((), dtype=TORCH_DTYPES[var.ref.dtype], device=var.storage.device)
    return scalar.expand(var.ref.shape).requires_grad_()


def _differentiable(pair: Pair) -> Compiled:
    """It takes the inputs and the weights. It gives `returned`, and an empty result for each tangent."""
    forward, backward, returned, tangents = pair
    run_forward, run_backward = generate(forward).function, generate(backward).function
    count = len(forward.inputs)

    class Regions(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Any) -> tuple[Any, ...]:
            values = dict(zip(forward.inputs, tensors, strict=False))
            values |= zip(forward.outputs, run_forward(tensors[:count]), strict=True)
            ctx.values = values
            ctx.mark_non_differentiable(*map(values.get, returned))
            return *map(values.get, returned), *map(empty_like, tangents)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            values = ctx.values | dict(zip(tangents, gradients[len(returned) :], strict=True))
            return *[None] * count, *run_backward([values[var] for var in backward.inputs])

    @torch.compiler.allow_in_graph
    def apply(*tensors: Any) -> Any:
        return Regions.apply(*tensors)

    return lambda tensors: apply(*tensors)
