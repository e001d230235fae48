import pytest
import torch
from torch.profiler import record_function

from tests.observe import observe


@pytest.fixture(scope="session")
def clean_path(tmp_path_factory):
    x, index = torch.randn(4, 6), torch.tensor([1, 3])

    def step():
        with record_function("a label"):
            y = x.t().masked_fill(x.t() > 0, float("-inf")).clamp(min=-0.0)
        torch.cat([y[:, index], y[1:].reshape(10, 2)]).to("cpu", torch.bfloat16).sum().item()
        torch.nn.functional.gelu(x, approximate="tanh")

    return observe(step, tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="session")
def clean(clean_path):
    return clean_path.read_bytes()
