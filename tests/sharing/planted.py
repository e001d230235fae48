"""A training script with a mark wherever a trace could pick one up. Each marked text holds SECRET."""

import torch
from torch import nn

TOKEN, LOWEST, HIGHEST, ROW, PADDING, COUNT, FIRST = (
    8765431,
    1357913,
    7913571,
    6543217,
    5432167,
    4321567,
    3215467,
)
RATE, LOSS, FILL = 0.00246813, 97.53186, 8642.875
VOCABULARY = 9_000_000


@torch.library.custom_op("planted::scale", mutates_args=())
def scale(x: torch.Tensor, prompt: str, factor: float) -> torch.Tensor:
    return x * factor


class SECRETFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient.cos()


class SECRETOptimizer(torch.optim.SGD):
    pass


class SECRETData(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.linspace(LOWEST, HIGHEST, 96, dtype=torch.float64).long()


class SECRETModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.SECRET_table = nn.Embedding(VOCABULARY, 1, dtype=torch.bfloat16)
        self.SECRET_layer = nn.Linear(96, 96)

    def forward(self, tokens):
        hidden = self.SECRET_table(tokens).squeeze(-1) + self.SECRET_table(torch.tensor([TOKEN]))
        hidden = hidden + self.SECRET_table.weight[ROW][None, 0:]
        scores = self.SECRET_table.weight.clone()
        scores[ROW] = 0
        row = scores[TOKEN]
        scores.neg_()
        hidden = hidden + row
        hidden = hidden.float().masked_fill(tokens == PADDING, FILL) + torch.arange(FIRST, FIRST + 96)
        with torch.profiler.record_function("SECRET label", "SECRET argument"):
            hidden = SECRETFunction.apply(self.SECRET_layer(hidden))
        return torch.einsum("SECRT,SECRT->SECR", *[hidden.view(2, 2, 2, 2, 12)] * 2)


def make_step():
    model, batches = SECRETModel(), iter(torch.utils.data.DataLoader(SECRETData(), batch_size=2))
    optimizer = SECRETOptimizer(model.SECRET_layer.parameters(), lr=RATE)
    count, loss = torch.tensor(COUNT), torch.tensor(LOSS, dtype=torch.float64)

    def step():
        optimizer.zero_grad()
        model(next(batches)).sum().backward()
        optimizer.step()
        scale(torch.ones(3), "SECRET prompt", loss.item())
        return torch.full((2,), count.item()) * LOSS

    return step
