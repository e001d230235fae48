"""Models and ways of training that the zoo does not have."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.replaying import assert_whole, replay

pytestmark = pytest.mark.filterwarnings("ignore")


def training(model, loss_of, optimizer=torch.optim.Adam):
    update = optimizer(model.parameters(), lr=1e-3)

    def step():
        update.zero_grad()
        loss_of().backward()
        update.step()

    return step


def u_net():
    down, norm, up = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 3, 2, stride=2)
    x, grid = torch.randn(2, 3, 8, 8), torch.rand(2, 8, 8, 2)

    def loss():
        pooled, where = F.max_pool2d(F.silu(norm(down(x))), 2, return_indices=True)
        skip = F.max_unpool2d(pooled, where, 2)[:, :3] + F.interpolate(
            pooled[:, :3], scale_factor=2.0, mode="bilinear"
        )
        return F.huber_loss(F.grid_sample(up(pooled) + skip, grid), x)

    return training(nn.ModuleList([down, norm, up]), loss)


def graph_network():
    layer, x, edges = nn.Linear(8, 8), torch.randn(20, 8), torch.randint(20, (2, 60))
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(60), (20, 20)).coalesce()

    def loss():
        source, target = edges
        degree = torch.zeros(20).index_add_(0, target, torch.ones(60)).clamp(min=1)
        messages = torch.zeros(20, 8).scatter_reduce(
            0, target[:, None].expand(-1, 8), layer(x)[source], "amax"
        )
        return torch.sparse.mm(adjacency, messages / degree[:, None].sqrt()).square().mean()

    return training(layer, loss)


def sparse_embeddings(optimizer):
    table, ids = nn.Embedding(50, 4, sparse=True), torch.randint(50, (30,))
    return training(table, lambda: table(ids).square().sum(), optimizer)


def fourier_operator():
    weight, x = nn.ParameterList([torch.randn(4, 4, 3, dtype=torch.cfloat)]), torch.randn(2, 4, 16)
    mixed = lambda: torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :3], weight[0])  # noqa: E731
    return training(weight, lambda: torch.fft.irfft(mixed(), n=16).abs().mean())


def gradient_penalty():
    critic = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.PReLU(), nn.Linear(8, 1)
    )
    x = torch.randn(4, 8, requires_grad=True)

    def loss():
        [gradient] = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (gradient.norm(dim=1) - 1).square().mean()

    return training(critic, loss, torch.optim.RMSprop)


def packed_gru():
    gru, x, lengths = nn.GRU(4, 4, bidirectional=True), torch.randn(5, 3, 4), torch.tensor([2, 5, 3])

    def loss():
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(gru(packed)[0])[0].sum()

    return training(gru, loss)


def transformer_fast_path():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    return torch.inference_mode()(lambda: layer(x, src_key_padding_mask=padding))


def per_sample_gradients():
    weight, x = torch.randn(4, 4), torch.randn(6, 4)
    gradient = torch.func.grad(lambda w, row: (row @ w).tanh().sum())
    return lambda: torch.func.vmap(gradient, in_dims=(None, 0))(weight, x).norm()


def gaussian_process():
    scale, x, y = nn.ParameterList([torch.ones(2)]), torch.randn(6, 2), torch.randn(6)

    def loss():
        covariance = torch.exp(-torch.cdist(x * scale[0], x * scale[0]).square()) + torch.eye(6)
        return -torch.distributions.MultivariateNormal(torch.zeros(6), covariance).log_prob(y)

    return training(scale, loss)


def policy_gradient():
    policy, states = nn.Linear(4, 3), torch.randn(8, 4)

    def loss():
        choice = torch.distributions.Categorical(logits=policy(states))
        return -(choice.log_prob(choice.sample()) + choice.entropy()).mean()

    return training(policy, loss)


def scaled_gradients():
    layer, x, scaler = nn.Linear(8, 8), torch.randn(4, 8), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(layer(x), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def quantization_aware():
    model = nn.Sequential(nn.Linear(8, 8), torch.ao.quantization.FusedMovingAvgObsFakeQuantize())
    x = torch.randn(4, 8)
    return training(model, lambda: model(x).sum())


MODELS = {
    **{
        build.__name__: build
        for build in (
            u_net,
            graph_network,
            fourier_operator,
            gradient_penalty,
            packed_gru,
            transformer_fast_path,
            per_sample_gradients,
            gaussian_process,
            policy_gradient,
            scaled_gradients,
            quantization_aware,
        )
    },
    "sparse_sgd": lambda: sparse_embeddings(torch.optim.SGD),
    "sparse_adagrad": lambda: sparse_embeddings(torch.optim.Adagrad),
    "sparse_adam": lambda: sparse_embeddings(torch.optim.SparseAdam),
}


@pytest.mark.parametrize("name", MODELS)
def test_replays_whole(name, tmp_path):
    torch.manual_seed(0)
    step = MODELS[name]()
    step()
    assert_whole(replay(step, tmp_path))
