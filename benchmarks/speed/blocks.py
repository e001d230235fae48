"""A training script with a long step of tiny ops: `python blocks.py BLOCKS [BATCH]`. A block has 22 ops."""

import sys

import torch
from torch import nn

count, batch = map(int, [*sys.argv[1:], 4][:2])
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(count)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    model(torch.ones(batch, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
