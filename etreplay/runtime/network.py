"""The process groups of a replay, and the calls that its collectives make on them."""

import inspect
import time
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from etreplay.core.collectives import POINT_TO_POINT, Agreement, Collective, Terms
from etreplay.core.errors import InputError, ReplayError
from etreplay.core.recorded import Group
from etreplay.core.text import first_line
from etreplay.program.placement import Placement
from etreplay.runtime.backends import Gloo, Nccl, Works, adapt, flat
from etreplay.runtime.timing import Stopwatch
from etreplay.torch_private.collectives import Request, Start, Tensors

_RELEASE_SECONDS = 0.002


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


class Network:
    """Every rank creates one at the same time, once torch.distributed is initialised."""

    def __init__(self, agreement: Agreement, placement: Placement, timeout: float) -> None:
        self.rank = dist.get_rank()
        self.terms: dict[int, Terms] = agreement.terms[self.rank]
        self.waiting_for: Collective | None = None  # Stays set if the call fails.
        self.latest: Collective | None = None
        self.stopwatch: Stopwatch | None = None
        self.counts_memory = False
        self._members = [group.ranks for group in agreement.groups]
        self._placement, self._timeout = placement, timedelta(seconds=timeout)
        self._groups = [self._new_group(group) for group in agreement.groups]
        # NCCL runs a group's calls in turn, and a pending send must not hold up its collectives.
        self._transfer_groups = {
            position: self._new_group(agreement.groups[position])
            for position in sorted(agreement.transfer_groups)
            if placement.target.type == "cuda"
        }
        self._gloo = Gloo(dist.new_group([self.rank], backend="gloo", use_local_synchronization=True))
        self._batch = _Batch()
        self._to_self: dict[int, deque[torch.Tensor]] = defaultdict(deque)

    def group_of(self, collective: Collective) -> Any:
        return self._groups[self.terms[collective.node].group]

    def device_of(self, collective: Collective) -> torch.device:
        devices = (ref.device for ref in (*collective.inputs, *collective.outputs))
        return self._placement(next(devices, collective.barrier_device))

    def is_to_self(self, collective: Collective) -> bool:
        members = self._members[self.terms[collective.node].group]
        return collective.kind in POINT_TO_POINT and members[self._peer(collective)] == self.rank

    def issuer(self, collective: Collective, ends_batch: bool) -> tuple[Callable[..., Any], str | None]:
        """The function that starts the collective, and what stands in if the backend lacks its form."""
        start, notes = self._starter(collective, ends_batch)

        def issue(inputs: Tensors, outputs: Tensors) -> _Handle:
            self.latest = collective
            return _Handle(self, collective, self.blocking(collective, start, inputs, outputs))

        return issue, "; ".join(notes) or None

    def blocking(self, collective: Collective, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that the step stands still for, and that may depend on other ranks."""
        self.waiting_for, stopwatch = collective, self.stopwatch
        try:
            returned = stopwatch.time(collective.node, call, *arguments) if stopwatch else call(*arguments)
        except (RuntimeError, ValueError) as error:
            raise ReplayError(
                f"node {collective.node} ({collective.name}) of rank {self.rank} failed: "
                f"{gloo_message(error)}"
            ) from error
        self.waiting_for = None
        return returned

    def _new_group(self, group: Group) -> Any:
        ranks, target = list(group.ranks), self._placement.target
        keeps_order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
        if keeps_order and "sort_ranks" not in inspect.signature(dist.new_group).parameters:
            raise InputError(f"This torch cannot make a group of ranks in the order {ranks}. Upgrade torch.")
        made = dist.new_group(ranks, self._timeout, backend_for(target), **keeps_order)
        if target.type == "cuda" and self.rank in ranks:
            # NCCL connects on first use, which takes every member, and a send has only two.
            dist.all_reduce(torch.zeros(1, device=target), group=made)
            torch.cuda.synchronize(target)
        return made

    def _peer(self, collective: Collective) -> int:
        terms = self.terms[collective.node]
        if collective.peer is None and terms.source is not None:
            return self._members[terms.group].index(terms.source)
        return collective.peer or 0

    def _starter(self, collective: Collective, ends_batch: bool) -> tuple[Start, list[str]]:
        terms = self.terms[collective.node]
        if self.is_to_self(collective):
            return self._local_copy(collective.tag), ["a copy, since the rank sends to itself"]
        on_gpu = self.device_of(collective).type == "cuda"
        request = Request(
            collective.form,
            terms.reduce_op,
            self._peer(collective),
            collective.tag,
            collective.input_splits,
            collective.output_splits,
            collective.is_async,
            self.device_of(collective).index,
        )
        notes: list[str] = []
        if on_gpu and collective.kind in POINT_TO_POINT:
            start = self._batch.starter(self._transfer_groups[terms.group], request, ends_batch)
        else:
            backend, tensors = Nccl() if on_gpu else self._gloo, (collective.inputs, collective.outputs)
            start, notes = adapt(backend, self.group_of(collective), request, tensors, terms.uneven)
        if collective.kind == "recv" and collective.peer is None:
            notes.append(f"a receive from rank {terms.source}, in place of one from any rank")
        if terms.avoids_overflow:
            notes.append("max, since the trace names no reduction and so many sums would overflow")
        if collective.replaces_custom_op:
            notes.insert(0, f"torch.distributed's {collective.kind}")
        is_out_of_place = collective.replaces_custom_op and collective.kind == "all_reduce"
        return _out_of_place(start) if is_out_of_place else start, notes

    def _local_copy(self, tag: int) -> Start:
        sent = self._to_self[tag]

        def start(inputs: Tensors, outputs: Tensors) -> Works:
            sent.extend(flat(tensor).clone() for tensor in inputs)
            return Works([], lambda: [flat(tensor).copy_(sent.popleft()) for tensor in outputs if sent])

        return start


def gloo_message(error: BaseException) -> str:
    """gloo starts its messages with its own source file, and ends them with general advice."""
    text = str(error).strip()
    if text.startswith("[") and "] " in text:
        text = text.partition("] ")[2]
    return first_line(RuntimeError(text.partition(". This is typically")[0])) if text else first_line(error)


class _Handle:
    """A collective in flight."""

    __slots__ = ("_collective", "_network", "_work")

    def __init__(self, network: Network, collective: Collective, work: Any) -> None:
        self._network, self._collective, self._work = network, collective, work

    def wait(self) -> None:
        if self._work is not None:
            self._network.blocking(self._collective, self._work.wait)
            if self._network.counts_memory:
                # gloo's thread drops the buffers a moment later. torch counts only what this thread frees,
                # so it must be the last to hold them.
                time.sleep(_RELEASE_SECONDS)


class _Batch:
    """Sends and receives on NCCL, held back until their run ends: one at a time they can deadlock."""

    def __init__(self) -> None:
        self._held: dict[Any, list[dist.P2POp]] = defaultdict(list)
        self._works: list[Any] = []  # Of the batch being held, once it has left.

    def starter(self, group: Any, request: Request, ends_batch: bool) -> Start:
        call = dist.isend if request.form == "send" else dist.irecv

        def start(inputs: Tensors, outputs: Tensors) -> Works:
            works = self._works
            self._held[group] += [
                dist.P2POp(
                    call, flat(tensor, torch.uint8), group=group, tag=request.tag, group_peer=request.peer
                )
                for tensor in inputs + outputs
            ]
            if ends_batch:
                self._release()
            return Works([], lambda: self._finish(works))

        return start

    def _release(self) -> None:
        for transfers in self._held.values():
            self._works += dist.batch_isend_irecv(transfers)
        self._held, self._works = defaultdict(list), []

    def _finish(self, works: list[Any]) -> None:
        if works is self._works:  # The call that should have ended the batch was skipped.
            self._release()
        while works:
            works.pop().wait()


def _out_of_place(start: Start) -> Start:
    def copy_first(inputs: Tensors, outputs: Tensors) -> Any:
        if outputs[0].data_ptr() != inputs[0].data_ptr():
            outputs[0].copy_(inputs[0].view_as(outputs[0]))
        return start(outputs, outputs)

    return copy_first
