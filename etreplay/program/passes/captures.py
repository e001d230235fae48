"""Cutting a program into CUDA graphs, with what cannot be captured running between their launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch

from etreplay.core.hazards import Hazards
from etreplay.operators import traits
from etreplay.program.instructions import CALL, GRAPH, ISSUE, REGION, WAIT, Instruction, OpInfo, Var
from etreplay.program.model import Program, count_ops
from etreplay.program.views import Views, resized

LEFT_EAGER = "the original ran it eagerly"


def hoist_uncapturable(program: Program) -> Program:
    """Move what cannot be captured to the step's end or start, where its hazards allow. That saves graphs.

    The end comes first: there host work overlaps the graph, and does not delay it.
    """
    if program.has_recorded_graphs:
        return program
    views = Views(program.instructions)
    movable = {each for each in uncapturable(program) if not each.communicates}
    follows = _dependencies(views, resized(program.instructions))
    pinned: set[Instruction] = set()  # Something that stays must follow them.
    last = set()
    for each in reversed(views.others):
        if each in movable and each not in pinned:
            last.add(each)
        else:
            pinned.update(follows[each])
    first: set[Instruction] = set()
    for each in views.others:
        if each in movable and each not in last and first.issuperset(follows[each]):
            first.add(each)
    order = sorted(views.others, key=lambda each: (each not in first, each in last))
    return replace(program, instructions=views.insert_into(order))


def form_graphs(program: Program) -> Program:
    views, reasons = Views(program.instructions), uncapturable(program)
    pieces, after_waits = _cut(program, views.others, reasons)
    graphs = sum(isinstance(piece, list) for piece in pieces)
    outside = count_ops(reasons)
    share = 1 - outside / program.op_count if graphs else 0.0
    line = f"{share:.1%} of ops captured, in {graphs:,} CUDA graph(s); {outside:,} op(s) run outside"
    ends = (
        *takewhile(reasons.__contains__, views.others),
        *takewhile(reasons.__contains__, views.others[::-1]),
    )
    if not program.has_recorded_graphs and (moved := count_ops(e for e in ends if not e.communicates)):
        line += f", {moved:,} of them moved before or after"
    program = replace(program, instructions=views.form_blocks(pieces, GRAPH, program.outputs))
    return program.with_plan(
        line,
        breaks_by_op(reasons if program.has_recorded_graphs else after_waits | reasons),
        graphs=graphs,
        captured_share=share,
    )


def move_attention_seeds(program: Program) -> Program:
    """Efficient attention keeps its random state on the CPU, but on the GPU while a graph is captured.

    Its backward takes the address on trust, and crashes if the state was made under the other regime: as an
    input of the step, or on the other side of a graph's edge.
    """

    def moving(each: Instruction) -> Instruction:
        positions = [each.args.index(var) for var in host_seeds(each)]
        if not positions:
            return each
        return replace(each, function=_WithSeeds(each.function, positions), overload=None)

    return replace(program, instructions=list(map(moving, program.instructions)))


def uncapturable(program: Program) -> dict[Instruction, str]:
    """The instructions that must stay outside of graphs, with the reasons."""
    reasons = {each: _why_not_captured(each, program) for each in Views(program.instructions).others}
    # A graph's result is one object in every step, so an op outside would see last step's size.
    unstable = resized(program.instructions) & {
        var for each in reasons if reasons[each] for var in each.reads
    }
    for each in reasons:
        if not (reasons[each] or each.body or unstable.isdisjoint((*each.reads, *each.defines))):
            reasons[each] = "it uses a tensor that is resized in place, and read outside the graph"
    return {each: reason for each, reason in reasons.items() if reason}


def breaks_by_op(reasons: Mapping[Instruction, str]) -> dict[OpInfo, str]:
    """The reasons by op, as the plan lists them. A wait goes under its collective."""
    return {each.awaited[0] if each.role == WAIT else each.op: why for each, why in reasons.items()}


def host_seeds(instruction: Instruction) -> list[Var]:
    """The random state that efficient attention's backward takes from the CPU, outside a capture."""
    op = instruction.op
    if instruction.role != CALL or op.name not in traits.TAKES_SEED_FROM_HOST or not op.operator.live:
        return []
    named = zip(op.operator.live.parameters, instruction.args, strict=False)
    seeds = (var for parameter, var in named if parameter.name in traits.SEED_ARGUMENTS and type(var) is Var)
    return [var for var in seeds if var.ref.device == "cpu"]


def _dependencies(views: Views, changing: set[Var]) -> dict[Instruction, dict[Instruction, str]]:
    """The earlier instructions that each must follow."""
    hazards: Hazards[Instruction] = Hazards()
    follows = {}
    for each in views.others:
        reads = {var.storage for own in views.insert_into([each]) for var in own.reads}
        changed = (*each.writes, *each.defines, *changing.intersection(each.reads))
        # A device stands for its generator, whose state each random op changes.
        generators = {var.storage.device for var in changed} if each.draws_random_numbers else set()
        follows[each] = hazards.add(each, reads, [*(var.storage for var in changed), *generators])
    return follows


def _cut(
    program: Program, instructions: Sequence[Instruction], outside: Mapping[Instruction, str]
) -> tuple[list[list[Instruction] | Instruction], dict[Instruction, str]]:
    """A capture must end with every stream joined, so a wait moves up into the graph of its collective."""
    waits = {each.args[0]: each for each in instructions if each.role == WAIT}
    pieces: list[list[Instruction] | Instruction] = []
    graph: list[Instruction] = []
    in_flight: dict[Var, None] = {}
    after_waits = {}
    for each in instructions:
        if graph and each.role != WAIT and (why := program.break_between(graph[0], each)):
            after_waits[each] = why
        if graph and (each in outside or each in after_waits):
            pieces.append(graph + [waits[handle] for handle in in_flight])
            graph, in_flight = [], {}
        if each in outside:
            pieces.append(each)
        elif each.role != WAIT:
            graph.append(each)
            if each.role == ISSUE:
                in_flight[each.results[0]] = None
        elif each.args[0] in in_flight:
            graph.append(each)
            del in_flight[each.args[0]]
    return [*pieces, graph] if graph else pieces, after_waits


def _why_not_captured(instruction: Instruction, program: Program) -> str | None:
    gpu, op = program.placement.target, instruction.op
    if instruction.role == REGION:  # It was formed from what can be captured.
        return None
    if op.id in program.left_eager:
        return LEFT_EAGER
    if instruction.communicates:
        buffers = [var for var in instruction.reads if not var.is_handle]
        on_gpu = buffers and all(var.storage.device == gpu for var in buffers)
        return None if on_gpu else "the host waits for this collective"
    touched = [*instruction.reads, *instruction.defines]
    if not all(var.is_plain for var in touched):
        return "it uses a sparse, quantised or opaque tensor, whose memory is not fixed"
    elsewhere = [var for var in touched if var.storage.device != gpu]
    if any(var.on_gpu for var in elsewhere):
        return "it uses another GPU"
    if elsewhere and len(elsewhere) == len(touched):
        return "it runs on the CPU"
    if not all(_is_launch_argument(instruction, var) for var in elsewhere):
        return "it copies between the GPU and host memory"
    return (op.synchronises or program.not_captured.get(op.id)) if instruction.role == CALL else None


def _is_launch_argument(instruction: Instruction, var: Var) -> bool:
    """A kernel takes a CPU scalar by value. Uncaptured attention returns its random state as such."""
    is_scalar = not var.ref.shape and var not in instruction.writes
    if not is_scalar or instruction.op.name in traits.TRANSFERS | traits.TAKES_MASKS:
        return False
    return var in instruction.reads or instruction.op.operator.random


class _WithSeeds:
    """Calls a function with the arguments at `positions` on the CPU, or under capture on the GPU."""

    __name__ = "with_seeds_in_place"

    def __init__(self, function: Callable[..., Any], positions: list[int]) -> None:
        self._function, self._positions = function, positions
        self._on_gpu: dict[int, torch.Tensor] = {}  # Made while warming up, since a capture cannot upload.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        moved, capturing = list(args), torch.cuda.is_current_stream_capturing()
        for position in self._positions:
            seed = args[position]
            if not capturing:
                if position not in self._on_gpu:
                    self._on_gpu[position] = seed.to(args[0].device)
                moved[position] = seed.cpu()
            elif not seed.is_cuda:
                moved[position] = self._on_gpu[position]
        return self._function(*moved, **kwargs)
