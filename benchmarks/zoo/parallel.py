"""Training steps spread over the ranks of an initialised process group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from benchmarks.zoo.small_models import mlp
from benchmarks.zoo.workload import LEARNING_RATE, Setup, Step, training_step

BLOCKS = 3


def ddp(setup: Setup) -> Step:
    """Several gradient buckets, so that all-reduces overlap the backward pass."""
    model, width, batch = _blocks(setup)
    # Every rank built the model from the same seed, so there is nothing to broadcast.
    wrapped = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=setup.pick(0.005, 2, 25), init_sync=False
    )
    return _regression(setup, wrapped, *_own_batch(setup, batch, width))


def fsdp2(setup: Setup) -> Step:
    from torch.distributed.fsdp import fully_shard

    model, width, batch = _blocks(setup)
    mesh = init_device_mesh(setup.device.type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    inputs, targets = _own_batch(setup, batch, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    return training_step(setup, lambda: functional.mse_loss(model(inputs), targets), optimizer)


def tensor_parallel(setup: Setup) -> Step:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, width, batch = _blocks(setup)
    mesh = init_device_mesh(setup.device.type, (dist.get_world_size(),))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return _regression(setup, model, setup.randn(batch, width), setup.randn(batch, width))


def pipeline(setup: Setup) -> Step:
    """One stage a rank, under the one-forward-one-backward schedule, which batches sends with receives."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, width, batch = _blocks(setup)
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), setup.device)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=functional.mse_loss)
    inputs = (setup.randn(batch, width),) if stage.is_first else ()
    targets = setup.randn(batch, width) if stage.is_last else None
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        schedule.step(*inputs, target=targets)
        optimizer.step()

    return step


def expert_all_to_all(setup: Setup) -> Step:
    """One expert a rank. The router decides how many tokens travel each way, so the splits are uneven."""
    expert, width, batch = _blocks(setup)
    ranks = dist.get_world_size()
    router = nn.Linear(width, ranks).to(setup.device)
    inputs, targets = _own_batch(setup, batch, width)

    def loss() -> torch.Tensor:
        weights, chosen = router(inputs).softmax(-1).max(-1)
        order = chosen.argsort()
        leaving = torch.bincount(chosen, minlength=ranks)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving)
        sent, received = leaving.tolist(), arriving.tolist()
        tokens = _Exchange.apply(inputs[order] * weights[order, None], received, sent)
        return functional.mse_loss(_Exchange.apply(expert(tokens), sent, received), targets[order])

    optimizer = torch.optim.SGD([*router.parameters(), *expert.parameters()], lr=LEARNING_RATE)
    return training_step(setup, loss, optimizer)


def subgroups(setup: Setup) -> Step:
    """A grid of ranks: DDP down each column, activations summed along each row, the loss over everyone."""
    row, _ = dist.new_subgroups(group_size=2)
    ranks = dist.get_world_size()
    column, _ = dist.new_subgroups_by_enumeration([list(range(first, ranks, 2)) for first in (0, 1)])
    model, width, batch = _blocks(setup)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=column)
    inputs, targets = _own_batch(setup, batch, width)

    def loss() -> torch.Tensor:
        outputs = wrapped(inputs)
        total = outputs.detach().clone()
        dist.all_reduce(total, group=row)
        return functional.mse_loss(outputs + total, targets)

    train = training_step(setup, loss, torch.optim.SGD(model.parameters(), lr=LEARNING_RATE))

    def step() -> object:
        worst = train()
        dist.all_reduce(worst, op=dist.ReduceOp.MAX)
        return worst

    return step


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose gradients travel back the way they came."""

    @staticmethod
    def forward(ctx, rows: torch.Tensor, received: list[int], sent: list[int]) -> torch.Tensor:
        ctx.splits = sent, received
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Exchange.apply(gradient, *ctx.splits), None, None


def _blocks(setup: Setup) -> tuple[nn.Sequential, int, int]:
    width, batch = setup.pick((16, 16), (256, 1024), (2048, 8192), sample=(256, 256))
    blocks = (mlp(width, 4 * width, width, activation=nn.GELU) for _ in range(BLOCKS))
    return nn.Sequential(*blocks).to(setup.device), width, setup.batch or batch


def _own_batch(setup: Setup, batch: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(1 + dist.get_rank())
    return setup.randn(batch, width), setup.randn(batch, width)


def _regression(setup: Setup, model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
    return training_step(setup, lambda: functional.mse_loss(model(inputs), targets), optimizer)
