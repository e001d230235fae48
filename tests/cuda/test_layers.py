"""Layers whose CUDA kernels differ in kind from the CPU's replay with exactly the recorded launches."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.profiles import differences
from tests.cuda.steps import replayed
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


class Attention(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, heads):
        with sdpa_kernel(self.backend), torch.autocast("cuda", torch.bfloat16):
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.125)


def training(layer, inputs):
    return lambda: (layer.zero_grad(), layer(inputs.detach().requires_grad_()).sum().backward())


@pytest.mark.parametrize(
    "layer",
    [
        nn.RMSNorm(64),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 4, 2),
        *(
            Attention(backend)
            for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
        ),
    ],
    ids=lambda layer: layer.backend.name if isinstance(layer, Attention) else type(layer).__name__,
)
def test_a_layer(tmp_path, layer):
    layout = torch.contiguous_format if isinstance(layer, Attention) else torch.channels_last
    inputs = torch.randn(2, 4, 64, 64, device="cuda").contiguous(memory_format=layout)
    trace = recorded(training(layer.cuda(), inputs), tmp_path / "trace")
    assert replayed(trace, profile=tmp_path / "replayed.json").coverage.substituted == 0
    assert differences(trace / "rank0.kineto.json", tmp_path / "replayed.json") == []


def test_made_up_lengths_of_a_packed_sequence_are_no_mismatch(tmp_path):
    layer, inputs, packing = nn.GRU(8, 8).cuda(), torch.randn(5, 3, 8, device="cuda"), nn.utils.rnn

    def step():
        packed = layer(packing.pack_padded_sequence(inputs, [5, 4, 1]))[0]
        packing.pad_packed_sequence(packed)[0].sum().backward()

    assert "kernels" in replayed(recorded(step, tmp_path)).verification.checks
