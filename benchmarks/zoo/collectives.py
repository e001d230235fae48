"""Every kind of collective, on constants made inside the step, so that a replay must give the same sums."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.zoo.workload import Setup, Step

LENGTH = 4

# torch 2.13 renamed these two.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_collectives(setup: Setup) -> Step:
    """The step returns the sum of each result. Needs two ranks or more."""
    job = _Job(setup.device)

    def step() -> list[float]:
        kinds = (job.reductions, job.gathers, job.rooted, job.exchanges, job.coalesced, job.functional)
        return [result.sum().item() for kind in kinds for result in kind()]

    return step


class _Job:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()

    def mine(self, length: int = LENGTH) -> torch.Tensor:
        return torch.full((length,), self.rank + 1.0, device=self.device)

    def zeros(self, length: int = LENGTH) -> torch.Tensor:
        return torch.zeros(length, device=self.device)

    def each(self) -> list[torch.Tensor]:
        return [self.mine() for _ in range(self.size)]

    def reductions(self) -> Iterator[torch.Tensor]:
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT):
            dist.all_reduce(result := self.mine(), op)
            yield result
        first, second = self.mine(), self.mine(2 * LENGTH)
        pending = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)]
        yield self.mine().square()
        for work in reversed(pending):
            work.wait()
        yield from (first, second)
        dist.reduce_scatter(result := self.zeros(), self.each())
        yield result
        _reduce_scatter_single(result := self.zeros(), self.mine(LENGTH * self.size))
        yield result

    def gathers(self) -> Iterator[torch.Tensor]:
        dist.all_gather(results := self.each(), self.mine())
        yield torch.cat(results)
        _all_gather_single(result := self.zeros(LENGTH * self.size), self.mine())
        yield result

    def rooted(self) -> Iterator[torch.Tensor]:
        root = self.size - 1
        is_root = self.rank == root
        dist.broadcast(result := self.mine(), root)
        yield result
        dist.reduce(result := self.mine(), root)
        if is_root:  # Elsewhere the tensor is left undefined.
            yield result
        dist.gather(self.mine(), results := self.each() if is_root else None, root)
        if results:
            yield torch.cat(results)
        dist.scatter(result := self.zeros(), self.each() if is_root else None, root)
        yield result
        dist.barrier()

    def exchanges(self) -> Iterator[torch.Tensor]:
        dist.all_to_all_single(result := self.zeros(LENGTH * self.size), self.mine(LENGTH * self.size))
        yield result
        sent = [1 + self.rank + 2 * peer for peer in range(self.size)]
        received = [1 + peer + 2 * self.rank for peer in range(self.size)]
        dist.all_to_all_single(result := self.zeros(sum(received)), self.mine(sum(sent)), received, sent)
        yield result
        if dist.get_backend() != "gloo" or torch.__version__ >= "2.13":
            dist.all_to_all(results := self.each(), self.each())
            yield torch.cat(results)
        if self.rank == 0:
            dist.send(self.mine(), 1)
        elif self.rank == 1:
            dist.recv(result := self.zeros(), 0)
            yield result
        ring = [
            dist.P2POp(dist.isend, self.mine(), (self.rank + 1) % self.size),
            dist.P2POp(dist.irecv, result := self.zeros(), (self.rank - 1) % self.size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        yield result

    def coalesced(self) -> Iterator[torch.Tensor]:
        lengths = (LENGTH, 2 * LENGTH)
        results = [self.mine(length) for length in lengths]
        with dist._coalescing_manager():
            for result in results:
                dist.all_reduce(result)
        yield from results
        results = [self.zeros(length * self.size) for length in lengths]
        with dist._coalescing_manager():
            for result, length in zip(results, lengths, strict=True):
                _all_gather_single(result, self.mine(length))
        yield from results
        results = [self.zeros(length) for length in lengths]
        with dist._coalescing_manager():
            for result, length in zip(results, lengths, strict=True):
                _reduce_scatter_single(result, self.mine(length * self.size))
        yield from results

    def functional(self) -> Iterator[torch.Tensor]:
        ops, group, size = torch.ops._c10d_functional, dist.group.WORLD.group_name, self.size
        even, wide = [LENGTH] * size, LENGTH * size
        yield ops.wait_tensor(ops.all_reduce(self.mine(), "max", group))
        yield ops.wait_tensor(ops.all_gather_into_tensor(self.mine(), size, group))
        yield ops.wait_tensor(ops.reduce_scatter_tensor(self.mine(wide), "sum", size, group))
        yield ops.wait_tensor(ops.all_to_all_single(self.mine(wide), even, even, group))
        yield ops.wait_tensor(ops.broadcast(self.mine(), 0, group))
        for result in ops.all_reduce_coalesced([self.mine(), self.mine(2 * LENGTH)], "sum", group):
            yield ops.wait_tensor(result)
