"""A small transformer's training loop: `python train.py DEVICE [CHANGE ...]`. Each word changes one thing."""

import os
import random
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

DEVICE, *CHANGES = sys.argv[1:]
WIDTH, BATCH, LENGTH, PAUSE_S = 128, 8, 128, 0.025


def pause(change: str) -> None:
    if change in CHANGES:
        time.sleep(PAUSE_S)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.MATH) if "math" in CHANGES else nullcontext():
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Activation(nn.Module):
    def forward(self, x):
        if "cast" in CHANGES:
            x = x.double().float().double().float()
        if "sort" in CHANGES:
            x.detach().sort()
        return x.relu()


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), Activation(), nn.Linear(hidden, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        if "checkpoint" in CHANGES:
            return x + checkpoint(self.mlp, x, use_reentrant=False)
        return x + self.mlp(x)


class Head(nn.Module):
    def forward(self, x):
        pause("python")
        pause("late" if dist.is_initialized() and dist.get_rank() == 1 else "")
        if "sync" in CHANGES:
            x.sum().item()
        if "prepares" in CHANGES:
            time.sleep(PAUSE_S / 5)
        return x.square().mean()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = Block(WIDTH * (16 if "wider" in CHANGES else 8 if "double" in CHANGES else 4))
        self.second, self.head = Block(4 * WIDTH), Head()
        self.extra = Block(8 * WIDTH) if "deeper" in CHANGES else nn.Identity()

    def forward(self, x):
        x = self.second(self.first(x))
        if "again" in CHANGES:  # Half as much again.
            x = self.second(x)
        return self.head(self.extra(x))


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        whole = torch.randn(BATCH * 2 * LENGTH * WIDTH)
        while True:
            pause("loader")
            length = random.randint(16, 2 * LENGTH) if "varying" in CHANGES else LENGTH
            yield whole[: BATCH * length * WIDTH].view(BATCH, length, WIDTH)


def main() -> None:
    if "WORLD_SIZE" in os.environ:
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    model, statistics = (
        Model().to(DEVICE),
        torch.ones(8 << 20 if "message" in CHANGES else 1024, device=DEVICE),
    )
    table = [torch.zeros(1 << 20, device=DEVICE, requires_grad=True) for _ in range(4)]
    for each in table if "table" in CHANGES else ():
        each.grad = torch.ones_like(each)
    optimizer = torch.optim.AdamW([*model.parameters(), *table], lr=1e-6)
    for _, batch in zip(range(120), torch.utils.data.DataLoader(Batches(), batch_size=None), strict=False):
        work = dist.all_reduce(statistics, async_op=True) if dist.is_initialized() else None
        if work and "blocking" in CHANGES:
            work.wait()
        loss = model(batch if DEVICE == "cpu" else torch.empty_like(batch, device=DEVICE))
        loss.backward()
        if work:
            work.wait()
        optimizer.step()
        model.zero_grad()
        if "reads" in CHANGES:
            loss.item()


if __name__ == "__main__":
    main()
