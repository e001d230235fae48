"""Record the small traces whose printed programs are kept as golden files.

python -m tests.golden.record cpu
tests/null_gpu/run .venv-cuda/bin/python -m tests.golden.record cuda
"""

import gzip
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from benchmarks.zoo import record_plain

TRACES = Path(__file__).with_name("traces")


def three_ops(device):
    inputs, weight = torch.randn(4, 8, device=device), torch.randn(8, 2, device=device)
    return lambda: torch.mm(inputs, weight).relu_().sum()


def training(device):
    model, batch = nn.Linear(8, 4, bias=False, device=device), torch.randn(2, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, foreach=False)

    def step():
        optimizer.zero_grad()
        functional.dropout(model(batch), 0.5).sum().backward()
        optimizer.step()

    return step


def views(device):
    bucket = torch.randn(8, 4, device=device)
    return lambda: (bucket[:4].mul_(bucket[4:]), bucket.t().sin().t_().reshape(-1).cos())


def host_reads(device):
    values = torch.randn(8, device=device)

    def step():
        total = values.sum()
        total.item()
        total.mul_(total)
        values.sin()[torch.arange(8, device=device) < 3].cos()

    return step


def indices(device):
    table, tokens = torch.randn(10, 4, device=device), torch.tensor([1, 9, 3], device=device)
    return lambda: functional.embedding(tokens, table).gather(1, torch.tensor([[0], [3], [2]], device=device))


def convolution(device):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)).to(device)
    images = torch.randn(2, 3, 6, 6, device=device)
    return lambda: (layers.zero_grad(), layers(images).sum().backward())


def unknown_op(device):
    @torch.library.custom_op("golden::opaque", mutates_args=())
    def opaque(values: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(values.numpy() + 1)

    values = torch.randn(6, device=device)
    return lambda: opaque(values.sin()).cos()


def all_reduce(device):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    square = torch.randn(4, 4, device=device)

    def step():
        gradient = square @ square
        work = dist.all_reduce(gradient, async_op=True)
        square.sin()
        work.wait()
        gradient.cos()

    return step


def two_streams(device):
    square, side = torch.randn(64, 64, device=device), torch.cuda.Stream()

    def step():
        first = square @ square
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = first.cos()
        third = square.sin()
        torch.cuda.current_stream().wait_stream(side)
        return second + third

    return step


def copies(device):
    batch, result = torch.randn(8).pin_memory(), torch.empty(8).pin_memory()

    def step():
        result.copy_(batch.to(device, non_blocking=True).sin(), non_blocking=True)
        torch.cuda.synchronize()
        result.sum()

    return step


STEPS = {
    "cpu": [three_ops, training, views, indices, convolution, unknown_op, all_reduce],
    "cuda": [training, host_reads, convolution, two_streams, copies, all_reduce],
}

if __name__ == "__main__":
    [device] = sys.argv[1:]
    for build in STEPS[device]:
        folder = TRACES / f"{device}_{build.__name__}"
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)  # A profile holds the path that it was saved under.
            record_plain(build(device), ".", kineto=device == "cuda")
            for path in Path().glob("*.json"):
                (folder / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
