"""Record DeepSpeed's ZeRO-3 and pipeline engines on CPU ranks. Needs `pip install deepspeed`.

torchrun --standalone --nproc-per-node 2 -m benchmarks.zoo.deepspeed_jobs zero3|pipeline FOLDER

The results are gzipped and scrubbed, ready for tests/recordings.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from benchmarks.zoo.distributed import process_group
from benchmarks.zoo.plain import record_plain
from benchmarks.zoo.publish import publish
from benchmarks.zoo.small_models import mlp
from benchmarks.zoo.workload import LEARNING_RATE, Step

WIDTH, BATCH, CLASSES = 32, 4, 10

CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "torch_adam": True}},
    "steps_per_print": 1_000_000,
}


class _ReturnsDict(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> dict[str, object]:
        return {"hidden": super().forward(inputs).relu(), "rows": len(inputs), "cache": None}


class _ReturnsMix(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> tuple[torch.Tensor, int, None]:
        return super().forward(inputs).tanh(), 2, None


class _ReturnsInts(nn.Module):
    def forward(self, inputs: torch.Tensor) -> tuple[int, ...]:
        return tuple(inputs.shape)  # ZeRO-3 itself fails on a module that returns a bare int.


class _ReturnsNone(nn.Module):
    def forward(self, inputs: torch.Tensor) -> None:
        self.peak = inputs.detach().amax()


class _Classifier(nn.Module):
    """ZeRO-3 hooks the output of every module, whatever its type."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = _ReturnsDict(WIDTH, WIDTH), _ReturnsMix(WIDTH, WIDTH)
        self.measure, self.watch, self.head = _ReturnsInts(), _ReturnsNone(), nn.Linear(WIDTH, CLASSES)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, object]:
        hidden, scale, _ = self.second(self.first(inputs)["hidden"])
        self.watch(hidden)
        logits = self.head(hidden * scale / self.measure(hidden)[1])
        return {"loss": functional.cross_entropy(logits, labels), "count": len(labels), "extra": None}


def zero3() -> Step:
    import deepspeed

    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,  # Or parameters this small would never be partitioned.
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 1200,
        "reduce_bucket_size": 2000,
    }
    model = _Classifier()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=CONFIG | {"zero_optimization": zero}
    )
    inputs, labels = torch.randn(BATCH, WIDTH), torch.randint(CLASSES, (BATCH,))

    def step() -> None:
        engine.backward(engine(inputs, labels)["loss"])
        engine.step()

    return step


def pipeline() -> Step:
    import deepspeed
    from deepspeed.pipe import PipelineModule

    layers = list(mlp(WIDTH, WIDTH, WIDTH, WIDTH, CLASSES))
    model = PipelineModule(layers, num_stages=dist.get_world_size(), loss_fn=functional.cross_entropy)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=CONFIG | {"gradient_accumulation_steps": 3}
    )
    batches = itertools.repeat((torch.randn(BATCH, WIDTH), torch.randint(CLASSES, (BATCH,))))
    return lambda: engine.train_batch(batches)


def main() -> None:
    jobs = {"zero3": zero3, "pipeline": pipeline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=jobs)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    with process_group(), tempfile.TemporaryDirectory() as scratch:
        deepspeed.init_distributed("gloo")
        torch.manual_seed(0)
        record_plain(jobs[args.name](), scratch, name=f"rank{dist.get_rank()}")
        publish(Path(scratch), args.folder)


if __name__ == "__main__":
    main()
