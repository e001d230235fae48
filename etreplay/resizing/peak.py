"""The estimated peak memory of a resized step, and what the estimate leaves out."""

from typing import NamedTuple

from etreplay.graph.model import Graph
from etreplay.options import Options
from etreplay.pipeline.memory import estimate_memory
from etreplay.pipeline.settings import place
from etreplay.program.lowering.lower import for_planning, lower

_ON_A_GPU = (
    "The memory of CUDA, NCCL and other libraries, often 1 GiB or more, so leave room for it. What torch's "
    "allocator reserves beyond the tensors: --fit counts that for a recording, as one stream would need it."
)
_ON_A_CPU = "The memory of Python, torch and its libraries, and what malloc keeps beyond the tensors."
_OTHER_KERNELS = "A kernel's own workspace is scaled from the recordings, but it may choose another method."
_OTHER_STEPS = "Other steps, such as an evaluation or the saving of a checkpoint."
_NOT_RECORDED = (
    "Tensors that the step does not touch or that the program keeps after their last use, and kernels' "
    "workspaces. That can be much; `etreplay record` saves them."
)


class Peak(NamedTuple):
    nbytes: int
    left_out: list[str]


def estimated_peak(graph: Graph) -> Peak:
    around = _ON_A_GPU if any(op.uses_gpu for op in graph.ops) else _ON_A_CPU
    if graph.memory:
        return Peak(graph.memory.peak_bytes, [around, _OTHER_KERNELS, _OTHER_STEPS])
    program = lower(graph, place(graph, Options()), issuer=for_planning)
    return Peak(estimate_memory(program).estimated_peak_bytes or 0, [_NOT_RECORDED, around, _OTHER_STEPS])
