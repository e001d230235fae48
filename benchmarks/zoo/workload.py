"""What a workload is, and the training step that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

Step = Callable[[], object]
T = TypeVar("T")

# For tests; for the bundled traces; for measuring.
SIZES = ("small", "sample", "full")

# Low enough that a fixed batch is not learnt by heart, which would fill the gradients with denormals.
LEARNING_RATE = 1e-6

POSITIONS = 1024


@dataclass(frozen=True)
class Setup:
    device: torch.device
    size: str
    compile: bool = False
    # In place of the workload's own. With a `length`, its table of positions has POSITIONS rows.
    batch: int | None = None
    length: int | None = None

    def pick(self, small: T, cpu: T, gpu: T, sample: T | None = None) -> T:
        """The dimensions for this size and device."""
        if self.size == "small":
            return small
        if self.size == "sample" and sample is not None:
            return sample
        return cpu if self.device.type == "cpu" else gpu

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        return torch.compile(function) if self.compile else function

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape).to(self.device)

    def randint(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape).to(self.device)


@dataclass(frozen=True)
class Workload:
    name: str
    builder: Callable[[Setup], Step]
    compute_bound: bool = True

    def build(
        self,
        device: str | torch.device = "cpu",
        size: str = "small",
        compile: bool = False,
        **dimensions: int,
    ) -> Step:
        """A callable that runs one step, and returns its loss if it trains. It takes `batch` and `length`."""
        if size not in SIZES:
            raise ValueError(f"size is {size!r}; choose from {SIZES}")
        torch.manual_seed(0)
        return self.builder(Setup(torch.device(device), size, compile, **dimensions))


def training_step(
    setup: Setup, loss_of: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer, clip: bool = False
) -> Step:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def update() -> None:
        optimizer.step()

    forward, apply = setup.compiled(loss_of), setup.compiled(update)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        apply()
        return loss.detach()

    return step
