"""The process groups of a replay, and the calls that its collectives make on them."""

from __future__ import annotations

import inspect
import time
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from etreplay.errors import InputError, ReplayError
from etreplay.graph.agreement import Agreement, Terms
from etreplay.graph.collectives import POINT_TO_POINT
from etreplay.graph.model import Op
from etreplay.graph.schedule import sides
from etreplay.program.placement import Placement
from etreplay.runtime.backends import Gloo, Nccl, Works, adapt, flat
from etreplay.runtime.rehearsal import first_line
from etreplay.runtime.stopwatch import Stopwatch
from etreplay.torch_private.collectives import Request, Start, Tensors
from etreplay.trace.model import Group

_RELEASE_SECONDS = 0.002


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


class Network:
    """A Communicator. Every rank creates one at the same time, once torch.distributed is initialised."""

    def __init__(self, agreement: Agreement, placement: Placement, timeout: float) -> None:
        self.rank = dist.get_rank()
        self.terms: dict[int, Terms] = agreement.terms[self.rank]
        self.waiting_for: Op | None = None  # Stays set if the call fails.
        self.latest: Op | None = None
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

    def group_of(self, op: Op) -> Any:
        return self._groups[self.terms[op.id].group]

    def device_of(self, op: Op) -> torch.device:
        assert op.collective is not None
        inputs, outputs = sides(op)
        devices = (value.ref.device for value in inputs + outputs)
        return self._placement(next(devices, op.collective.barrier_device))

    def is_to_self(self, op: Op) -> bool:
        assert op.collective is not None
        return (
            op.collective.kind in POINT_TO_POINT
            and self._members[self.terms[op.id].group][self._peer(op)] == self.rank
        )

    def issuer(self, op: Op, ends_batch: bool) -> tuple[Callable[..., Any], str | None]:
        start, notes = self._starter(op, ends_batch)

        def issue(inputs: Tensors, outputs: Tensors) -> _Flight:
            self.latest = op
            return _Flight(self, op, self.attend(op, start, inputs, outputs))

        return issue, "; ".join(notes) or None

    def attend(self, op: Op, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that the step stands still for, and that may depend on other ranks."""
        self.waiting_for, stopwatch = op, self.stopwatch
        try:
            returned = stopwatch.time(op.id, call, *arguments) if stopwatch else call(*arguments)
        except (RuntimeError, ValueError) as error:
            raise ReplayError(
                f"node {op.id} ({op.name}) of rank {self.rank} failed: {cause(error)}"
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

    def _peer(self, op: Op) -> int:
        assert op.collective is not None
        terms = self.terms[op.id]
        if op.collective.peer is None and terms.source is not None:
            return self._members[terms.group].index(terms.source)
        return op.collective.peer or 0

    def _starter(self, op: Op, ends_batch: bool) -> tuple[Start, list[str]]:
        collective, terms = op.collective, self.terms[op.id]
        assert collective is not None
        if self.is_to_self(op):
            return self._local_copy(collective.tag), ["a copy, since the rank sends to itself"]
        on_gpu = self.device_of(op).type == "cuda"
        request = Request(
            collective.form,
            terms.reduce_op,
            self._peer(op),
            collective.tag,
            collective.input_splits,
            collective.output_splits,
            collective.is_async,
            self.device_of(op).index,
        )
        notes: list[str] = []
        if on_gpu and collective.kind in POINT_TO_POINT:
            start = self._batch.starter(self._transfer_groups[terms.group], request, ends_batch)
        else:
            start, notes = adapt(
                Nccl() if on_gpu else self._gloo, self.group_of(op), request, sides(op), terms.uneven
            )
        if collective.kind == "recv" and collective.peer is None:
            notes.append(f"a receive from rank {terms.source}, in place of one from any rank")
        if terms.avoids_overflow:
            notes.append("max, since the trace names no reduction and so many sums would overflow")
        if collective.stands_in:
            notes.insert(0, f"torch.distributed's {collective.kind}")
        return _out_of_place(
            start
        ) if collective.stands_in and collective.kind == "all_reduce" else start, notes

    def _local_copy(self, tag: int) -> Start:
        sent = self._to_self[tag]

        def start(inputs: Tensors, outputs: Tensors) -> Works:
            sent.extend(flat(tensor).clone() for tensor in inputs)
            return Works([], lambda: [flat(tensor).copy_(sent.popleft()) for tensor in outputs if sent])

        return start


def cause(error: BaseException) -> str:
    """gloo starts its messages with its own source file, and ends them with general advice."""
    text = str(error).strip()
    if text.startswith("[") and "] " in text:
        text = text.partition("] ")[2]
    return first_line(RuntimeError(text.partition(". This is typically")[0])) if text else first_line(error)


class _Flight:
    __slots__ = ("_network", "_op", "_work")

    def __init__(self, network: Network, op: Op, work: Any) -> None:
        self._network, self._op, self._work = network, op, work

    def wait(self) -> None:
        if self._work is not None:
            self._network.attend(self._op, self._work.wait)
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
