"""An ordinary training script, with nothing of etreplay's in it, to try `etreplay record` on."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(20):
    images, labels = torch.randn(256, 784), torch.randint(10, (256,))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.2f}")
