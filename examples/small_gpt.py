"""A small language model that learns from Python's own source, on the CPU. `make demo` records it."""

import argparse
import inspect

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH, LAYERS, LENGTH, BATCH, STEPS = 192, 3, 128, 8, 30


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, LAYERS), nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.layers(self.tokens(text) + self.positions, mask, is_causal=True))


corpus = torch.tensor(list(inspect.getsource(argparse).encode()))
passages = corpus.unfold(0, LENGTH + 1, LENGTH)[: STEPS * BATCH]
model = GPT()
optimizer = torch.optim.AdamW(model.parameters())

for batch in DataLoader(list(passages), BATCH):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.2f}")
