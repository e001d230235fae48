"""The passes, and which of them each mode runs. A pass is a function from one Program to another."""

from collections.abc import Callable, Iterable

from etreplay.core.errors import checked
from etreplay.program.model import Program
from etreplay.program.passes import (
    async_copies,
    captures,
    frees,
    holding,
    inductor,
    regions,
    simplify,
    streams,
)

Pass = Callable[[Program], Program]

FREE: list[Pass] = [frees.free_dead_tensors, frees.delay_frees]

# Every program gets these. Coverage, the trial run, the memory estimate and the times of single ops describe
# the outcome. A mode's own passes come later, and change only the step that is timed and exported.
AFTER_LOWERING: list[Pass] = [async_copies.await_copies, *FREE]

# After these a program can be reordered, and cut between any two instructions.
SIMPLIFY: list[Pass] = [
    frees.remove_frees,
    simplify.bind_all_results,
    simplify.copy_for_host_reads,
    simplify.split_waits,
    simplify.mark_views,
    simplify.remove_no_ops,
]

# These change only what is inside regions, so a dry run leaves them out.
FOR_INDUCTOR: list[Pass] = [
    inductor.call_overloads,
    inductor.fuse_dropout,
    inductor.spell_out_scaled_adds,
    inductor.convolve_channels_last,
]

MODES: dict[str, list[Pass]] = {
    "eager": [holding.insert_holds, streams.assign_streams],
    "pt2": [
        *SIMPLIFY,
        regions.form_regions,
        *FOR_INDUCTOR,
        holding.insert_holds,
        streams.keep_one_stream,
        *FREE,
    ],
    "cuda-graph": [
        *SIMPLIFY,
        captures.hoist_uncapturable,
        captures.move_attention_seeds,
        captures.form_graphs,
        holding.insert_holds,
        streams.assign_streams_in_graphs,
        *FREE,
    ],
    "pt2-cuda-graph": [
        *SIMPLIFY,
        captures.hoist_uncapturable,
        regions.form_capturable_regions,
        *FOR_INDUCTOR,
        captures.move_attention_seeds,
        captures.form_graphs,
        holding.insert_holds,
        streams.keep_one_stream,
        *FREE,
    ],
}


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for each in passes:
        program = checked(each(program), each.__name__)
    return program
