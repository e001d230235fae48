"""Starting collectives on a process group directly.

torch.distributed's functions offer the coalesced forms only through a private context manager, and check
their arguments in Python on every call, which DDP and the functional collectives do not pay for.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

Tensors = list[torch.Tensor]
Start = Callable[[Tensors, Tensors], Any]  # From inputs and outputs to a Work, or to None if it is done.

_OPTIONS = {
    "all_reduce_coalesced": c10d.AllreduceCoalescedOptions,
    "all_reduce": c10d.AllreduceOptions,
    "all_gather": c10d.AllgatherOptions,
    "all_to_all": c10d.AllToAllOptions,
    "reduce_scatter": c10d.ReduceScatterOptions,
    "reduce": c10d.ReduceOptions,
    "broadcast": c10d.BroadcastOptions,
    "gather": c10d.GatherOptions,
    "scatter": c10d.ScatterOptions,
}


class Request(NamedTuple):
    form: str
    reduce_op: str | None = None
    peer: int = 0  # Within the group.
    tag: int = 0
    input_splits: Sequence[int] = ()
    output_splits: Sequence[int] = ()
    is_async: bool = True
    gpu: int | None = None  # For a barrier on NCCL.


def preload() -> None:
    """Import what the profiler and fake tensors would import on first use, in every rank."""
    import_module("torch._dynamo")
    import_module("torch._inductor.config")


def starter(group: Any, request: Request) -> Start:
    form, peer, tag = request.form, request.peer, request.tag
    if form == "send":
        return lambda inputs, outputs: group.send(inputs, peer, tag)
    if form == "recv":
        return lambda inputs, outputs: group.recv(outputs, peer, tag)
    if form == "barrier":
        barrier = _barrier_options(request)
        return lambda inputs, outputs: group.barrier(barrier)
    options, splits = _options(request), (list(request.output_splits), list(request.input_splits))

    def method(new: str, old: str) -> Any:
        return getattr(group, new, None) or getattr(group, old)

    gather_base = method("all_gather_single", "_allgather_base")
    gather_many = method("all_gather_single_coalesced", "allgather_into_tensor_coalesced")
    scatter_base = method("reduce_scatter_single", "_reduce_scatter_base")
    scatter_many = method("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced")
    exchange_base = method("all_to_all_single", "alltoall_base")
    starts: dict[str, Start] = {
        "all_reduce": lambda ins, outs: group.allreduce(outs, options),
        "all_reduce_coalesced": lambda ins, outs: group.allreduce_coalesced(outs, options),
        "broadcast": lambda ins, outs: group.broadcast(outs, options),
        "reduce": lambda ins, outs: group.reduce(outs, options),
        "all_gather": lambda ins, outs: group.allgather(_rows(outs, len(ins)), ins, options),
        "all_gather_base": lambda ins, outs: gather_base(outs[0], ins[0], options),
        "all_gather_coalesced": lambda ins, outs: gather_many(outs, ins, options),
        "all_gather_lists": lambda ins, outs: group.allgather_coalesced(
            _rows(outs, group.size()), ins, options
        ),
        "reduce_scatter": lambda ins, outs: group.reduce_scatter(outs, _rows(ins, len(outs)), options),
        "reduce_scatter_base": lambda ins, outs: scatter_base(outs[0], ins[0], options),
        "reduce_scatter_coalesced": lambda ins, outs: scatter_many(outs, ins, options),
        "all_to_all": lambda ins, outs: group.alltoall(outs, ins, options),
        "all_to_all_base": lambda ins, outs: exchange_base(outs[0], ins[0], *splits, options),
        "gather": lambda ins, outs: group.gather([outs] if outs else [], ins, options),
        "scatter": lambda ins, outs: group.scatter(outs, [ins] if ins else [], options),
    }
    return starts[form]


def _options(request: Request) -> Any:
    options: Any = next(kind for prefix, kind in _OPTIONS.items() if request.form.startswith(prefix))()
    options.asyncOp = request.is_async
    if request.reduce_op:
        options.reduceOp = getattr(dist.ReduceOp, request.reduce_op.upper())
    if hasattr(options, "rootRank"):
        options.rootRank = request.peer
    return options


def _barrier_options(request: Request) -> Any:
    """torch.distributed's `barrier` takes gloo wherever a group has both backends."""
    options: Any = c10d.BarrierOptions()
    options.asyncOp, options.device = request.is_async, torch.device("cpu")
    if request.gpu is not None:
        options.device, options.device_ids = torch.device("cuda", request.gpu), [request.gpu]
    return options


def _rows(tensors: Tensors, count: int) -> list[Tensors]:
    length = len(tensors) // count
    return [tensors[row * length : (row + 1) * length] for row in range(count)]
