"""An inference engine's own all-reduce: stand in for its operator, and try another way of doing it.

etreplay traces/ddp --import examples/custom_all_reduce.py --verify
"""

import torch
import torch.distributed as dist

from etreplay import rules

# Where a trace calls `engine::all_reduce(Tensor input) -> Tensor` and the engine is not installed,
# torch.distributed's all-reduce runs in its place.
rules.collective("engine::all_reduce", "all_reduce", input="input")


@rules.implementation("all_reduce")
def one_shot(input: torch.Tensor, output: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Every rank fetches all the inputs and adds them itself: one exchange, which suits small tensors."""
    everyones = input.new_empty(group.size(), input.numel())
    dist.all_gather(list(everyones), input, group=group)
    torch.sum(everyones, 0, out=output)
