"""One rank of an FSDP job of any size, in one process: python examples/fsdp_alone.py 512"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

world_size, device = int(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
mesh = dist.device_mesh.init_device_mesh(device, (world_size,))

blocks = [nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(4)]
model = nn.Sequential(*blocks).to(device)
for module in (*blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(30):
    model(torch.randn(64, 512, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
