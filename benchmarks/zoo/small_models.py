"""Workloads short enough to write out in plain torch."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.zoo.workload import LEARNING_RATE, Setup, Step, training_step


def tiny_ops(setup: Setup) -> Step:
    """A deep, narrow network whose time all goes into dispatching."""
    depth, width = setup.pick(4, 100, 100), 16
    model = mlp(*[width] * (depth + 1), activation=nn.Tanh)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)  # Keeps the gradients of so deep a network from vanishing.
    model.to(setup.device)
    inputs, targets = setup.randn(setup.batch or 4, width), setup.randn(setup.batch or 4, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    return training_step(setup, lambda: functional.mse_loss(model(inputs), targets), optimizer)


def gradient_penalty(setup: Setup) -> Step:
    """A GAN's critic, whose loss has its own gradient in it, so that backward runs through a backward."""
    width, batch = setup.pick((16, 8), (512, 512), (4096, 8192))
    critic = mlp(width, width, width, width, 1, activation=nn.Tanh).to(setup.device)
    samples = setup.randn(setup.batch or batch, width)

    def loss() -> torch.Tensor:
        scores = critic(given := samples.clone().requires_grad_())
        [slope] = torch.autograd.grad(scores.sum(), given, create_graph=True)
        return scores.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return training_step(setup, loss, torch.optim.Adam(critic.parameters(), lr=LEARNING_RATE))


def embedding_bags(setup: Setup) -> Step:
    """A recommender: bags of uneven length, pairwise interactions and Adagrad."""
    count, rows, width, hidden, batch = setup.pick(
        (2, 50, 8, 16, 8), (6, 10_000, 64, 768, 2560), (16, 500_000, 128, 4096, 16_384)
    )
    batch = setup.batch or batch
    tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode=("sum", "mean")[i % 2]) for i in range(count))
    bottom, top = mlp(13, hidden, width), mlp(width + (count + 1) ** 2, hidden, hidden, 1)
    model = nn.ModuleList([tables, bottom, top]).to(setup.device)
    bags = []
    for _ in tables:
        lengths = setup.randint(10, batch) + 1
        bags.append((setup.randint(rows, int(lengths.sum())), lengths.cumsum(0) - lengths))
    features, clicks = setup.randn(batch, 13), setup.randint(2, batch, 1).float()

    def loss() -> torch.Tensor:
        dense = bottom(features)
        vectors = torch.stack([dense, *(table(*bag) for table, bag in zip(tables, bags, strict=True))], dim=1)
        pairs = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1) / width
        return functional.binary_cross_entropy_with_logits(top(torch.cat([dense, pairs], dim=1)), clicks)

    return training_step(setup, loss, torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE))


def lstm(setup: Setup) -> Step:
    """A two-layer recurrent language model with gradient clipping and RMSprop."""
    vocabulary, width, batch, length = setup.pick(
        (50, 16, 2, 6), (2000, 256, 40, 48), (30_000, 1024, 128, 128)
    )
    embedding, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    recurrent = nn.LSTM(width, width, num_layers=2, batch_first=True)
    model = nn.ModuleList([embedding, recurrent, head]).to(setup.device)
    tokens = setup.randint(vocabulary, setup.batch or batch, (setup.length or length) + 1)

    def loss() -> torch.Tensor:
        states, _ = recurrent(embedding(tokens[:, :-1]))
        return functional.cross_entropy(head(states).flatten(0, 1), tokens[:, 1:].flatten())

    return training_step(setup, loss, torch.optim.RMSprop(model.parameters(), lr=LEARNING_RATE), clip=True)


def expert_routing(setup: Setup) -> Step:
    """Each token goes to its two best experts, so the experts' shapes depend on the data."""
    count, width, tokens = setup.pick((4, 16, 32), (8, 256, 3072), (8, 2048, 16_384))
    tokens = setup.batch or tokens
    router = nn.Linear(width, count)
    experts = nn.ModuleList(mlp(width, 4 * width, width, activation=nn.GELU) for _ in range(count))
    model = nn.ModuleList([router, experts]).to(setup.device)
    inputs, targets = setup.randn(tokens, width), setup.randn(tokens, width)

    def loss() -> torch.Tensor:
        weights, chosen = router(inputs).softmax(-1).topk(2)
        weights = weights / weights.sum(-1, keepdim=True)
        mixed = torch.zeros_like(inputs)
        for index, expert in enumerate(experts):
            token, slot = torch.where(chosen == index)
            mixed.index_add_(0, token, expert(inputs[token]) * weights[token, slot, None])
        return functional.mse_loss(mixed, targets)

    return training_step(setup, loss, torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, foreach=True))


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(len(widths) - 1):
        layers += [nn.Linear(widths[index], widths[index + 1]), activation()]
    return nn.Sequential(*layers[:-1])
