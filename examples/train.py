"""An ordinary training script, with nothing of etreplay's in it, to try `etreplay record` on."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(20):
    images, labels = torch.randn(256, 784).to(device), torch.randint(10, (256,)).to(device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.2f}")
