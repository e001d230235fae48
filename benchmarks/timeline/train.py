"""A small training job whose parts can each be made slower. It prints its step times by its own clock.

Each `--set` is one timed run of the loop: the null GPU's variables, or LOADING_MS, as NAME=VALUE;NAME=VALUE.
"""

import argparse
import json
import os
import time
from itertools import pairwise
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

WIDTH, BLOCKS, MICROBATCHES = 256, 4, 4
PLACES = ("loading", "forward", "optimizer")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["single", "ddp", "fsdp", "tensor", "pipeline"])
parser.add_argument("--device", default="cuda")
parser.add_argument("--reads-loss", action="store_true", help="wait for the GPU in every step")
parser.add_argument("--late", nargs=3, metavar=("RANK", "PLACE", "MS"), default=["-1", "", "0"])
parser.add_argument("--fake", type=int, metavar="RANKS", help="run alone, under the fake process group")
parser.add_argument("--set", action="append", default=[])
parser.add_argument("--steps", type=int, default=16)


def pause(place: str) -> None:
    if args.late[:2] == [str(rank), place]:
        time.sleep(float(args.late[2]) / 1e3)


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        batch = torch.randn(32, WIDTH, pin_memory=args.device == "cuda")
        while True:
            time.sleep(float(os.environ.get("LOADING_MS", 0)) / 1e3)
            pause("loading")
            yield batch


class Block(nn.Module):
    def __init__(self, is_slow: bool) -> None:
        super().__init__()
        self.up, self.down, self.is_slow = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), is_slow

    def forward(self, x):
        hidden = self.up(x).relu()
        if self.is_slow:
            pause("forward")
        return self.down(hidden)


class SGD(torch.optim.SGD):
    def step(self):
        pause("optimizer")
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(parameter.grad, alpha=-1e-4)


def reduce_without_a_future(state, bucket):
    """DDP needs a future with a result, which the fake process group does not give."""
    dist.all_reduce(bucket.buffer(), async_op=True)
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def parallel(model: nn.Module) -> nn.Module:
    if args.kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, init_sync=False, bucket_cap_mb=0.6)
        if args.fake:
            model.register_comm_hook(None, reduce_without_a_future)
    if args.kind in ("fsdp", "tensor"):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.device_mesh.init_device_mesh(args.device, (dist.get_world_size(),))
        if args.kind == "tensor":
            plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
            return parallelize_module(model, mesh, plan, src_data_rank=None)
        for each in (*model, model):
            fully_shard(each, mesh=mesh)
    return model


def through_pipeline(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    """All microbatches forward, and then all backward."""
    is_first, is_last, passed, sent = rank == 0, rank == dist.get_world_size() - 1, [], []
    for part in batch.chunk(MICROBATCHES):
        if not is_first:
            dist.recv(part := torch.empty_like(part), rank - 1)
        given = part.detach().requires_grad_()
        passed.append((given, made := model(given)))
        sent += [] if is_last else [dist.isend(made.detach(), rank + 1)]
    for given, made in passed:
        gradient = torch.ones_like(made) if is_last else torch.empty_like(made)
        if not is_last:
            dist.recv(gradient, rank + 1)
        made.backward(gradient)
        sent += [] if is_first else [dist.isend(given.grad, rank - 1)]
    for work in sent:
        work.wait()
    return made.detach().sum()


def step() -> None:
    batch = next(batches).to(args.device, non_blocking=True)
    optimizer.zero_grad()
    if args.kind == "pipeline":
        loss = through_pipeline(model, batch)
    else:
        loss = model(batch).sum()
        loss.backward()
    optimizer.step()
    if args.reads_loss:
        loss.item()


def step_ms(settings: str) -> float:
    """The median time between the ends of steps, which events mark without a wait."""
    os.environ.update(each.split("=", 1) for each in settings.split(";") if each)
    on_gpu, marks = args.device == "cuda", []
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    for _ in range(args.steps):
        step()
        marks.append(
            torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.time()
        )
    wait()
    pairs = pairwise(marks[3:])
    return median(start.elapsed_time(end) if on_gpu else (end - start) * 1e3 for start, end in pairs)


if __name__ == "__main__":
    args, rank = parser.parse_args(), int(os.environ.get("RANK", 0))
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    if args.fake:
        dist.init_process_group("fake", rank=0, world_size=args.fake, store=FakeStore())
    elif args.kind != "single":
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    model = parallel(nn.Sequential(*(Block(at == 2) for at in range(BLOCKS))).to(args.device))
    optimizer = SGD(model.parameters())
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None))
    times_ms = [step_ms(settings) for settings in args.set or [""]]
    if rank == 0:
        print(json.dumps(times_ms))
    if args.kind != "single":
        del model, optimizer  # gloo aborts the process if its group outlives Python.
        dist.barrier()
        dist.destroy_process_group()
