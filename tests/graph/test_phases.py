import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.replaying import replay


def phases(result, name):
    return [op.phase for op in result.ops if op.name == f"aten::{name}"]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closures_forward_pass_is_forward(tmp_path, kind):
    model, inputs = nn.Linear(4, 4), torch.randn(2, 4)
    optimizer = kind(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).tanh().sum()
        loss.backward()
        return loss

    result = replay(lambda: optimizer.step(closure), tmp_path, dry_run=True)
    assert set(phases(result, "tanh")) == {"forward"} and set(phases(result, "add_")) == {"optimizer"}


def test_loading_and_clipping_are_not_forward(tmp_path):
    model, loader = nn.Linear(4, 4), DataLoader(list(torch.randn(4, 4)), batch_size=2)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        for batch in loader:
            model(batch).tanh().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    result = replay(step, tmp_path, dry_run=True)
    assert phases(result, "stack") == ["data", "data", "optimizer"]
    assert phases(result, "tanh") == ["forward"] * 2 and phases(result, "clamp") == ["optimizer"]
