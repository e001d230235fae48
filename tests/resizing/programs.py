"""Record a program at several sizes, resize it, and hold that against a recording at the new size."""

import torch

import etreplay
from benchmarks.resize import calls_of
from tests.replaying import recorded


def recordings(program, sizes, folder, record=recorded):
    """`program` takes a size, and returns the step."""
    for size in sizes:
        (folder / str(size)).mkdir(parents=True, exist_ok=True)
    return [record(program(size), folder / str(size)) for size in sizes]


def resized(program, sizes, to, folder, record=recorded):
    sources = recordings(program, sizes, folder, record)
    return etreplay.resize(sources, sizes=sizes, to=to, output=folder / "resized")


def assert_exact(program, sizes, to, folder, record=recorded):
    """Returns the resized recording and the real one."""
    made, [real] = resized(program, sizes, to, folder, record), recordings(program, [to], folder, record)
    assert calls_of(made.path) == calls_of(real)
    assert "estimated_shapes" not in {notice.code for notice in made.warnings}
    return made, real


def training(model, *inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(*inputs).square().mean().backward()
        optimizer.step()

    return step


def mlp(batch, width=32, device="cpu"):
    layers = torch.nn.Linear(width, 4 * width), torch.nn.GELU(), torch.nn.Linear(4 * width, width)
    return training(torch.nn.Sequential(*layers).to(device), torch.ones(batch, width, device=device))


def on_ones(function, shape):
    """The program that calls `function` on one tensor, whose shape `shape` makes from the size."""

    def program(size):
        x = torch.ones(shape(size))
        return lambda: function(x)

    return program
