"""Random training steps replay all of their computing ops.

They are counted by a dispatch mode in the real step, and by the profiler in the replay.
"""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import etreplay
from benchmarks.zoo import record_plain
from tests.observe import observe
from tests.replaying import assert_whole, recorded

# None of these calls another of them, and each appears under its own name on both sides.
WITH_BACKWARD = ("tanh", "gelu", "sigmoid", "native_layer_norm")
COUNTED = ["mm", "addmm", "bernoulli_", "sin", "cos", "_softmax", "_softmax_backward_data", *WITH_BACKWARD]
COUNTED += [f"{name}_backward" for name in WITH_BACKWARD]
WIDTH = 6
LAYERS = [
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.Linear, WIDTH, WIDTH, bias=False),
    partial(nn.LayerNorm, WIDTH),
    partial(nn.Softmax, -1),
    nn.Tanh,
    nn.GELU,
    nn.Sigmoid,
    nn.Dropout,
]


class Counting(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **(kwargs or {}))
        self.counts[func.overloadpacket.__name__] += 1
        return returned


class RandomStep:
    def __init__(self, seed):
        self.chance, self.modules, self.counts = random.Random(seed), nn.ModuleList(), None
        self.pool, self.inputs = ThreadPoolExecutor(1), torch.randn(4, WIDTH, requires_grad=True)
        self.parts = [self.part(0) for _ in range(self.chance.randint(2, 4))]
        self.micro_batches, self.uses_closure = self.chance.randint(1, 2), self.chance.random() < 0.3
        self.optimizer = torch.optim.SGD([self.inputs, *self.modules.parameters()], lr=1e-3)

    def part(self, depth):
        kind = self.chance.choice(
            ["layer", "error", "thread", *["checkpoint"] * 3]
            if not depth
            else ["layer"] * 4 + ["checkpoint"] * (depth < 2)
        )
        if kind == "layer":
            return self.modules.append(self.chance.choice(LAYERS)())[-1]
        if kind in ("error", "thread"):
            return self.caught_error if kind == "error" else self.on_a_thread
        form = self.chance.choice(["plain", "plain", "selective", "reentrant"] if not depth else ["plain"])
        inner = [self.part(2 if form == "selective" else depth + 1) for _ in range(self.chance.randint(1, 3))]
        keeps_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        options = {"context_fn": keeps_products} if form == "selective" else {}
        return partial(checkpoint, partial(chain, inner), use_reentrant=form == "reentrant", **options)

    def caught_error(self, values):
        with suppress(RuntimeError):
            nn.functional.linear(values, torch.ones(2, WIDTH + 1))
        return values.sin()

    def on_a_thread(self, values):
        def aside():
            with Counting(self.counts) if self.counts is not None else nullcontext():
                return values.detach().cos() @ torch.ones(WIDTH, WIDTH)

        return values + self.pool.submit(aside).result()

    def losses(self):
        self.optimizer.zero_grad()
        for _ in range(self.micro_batches):
            chain(self.parts, self.inputs).sum().backward()

    def __call__(self):
        self.optimizer.step(self.losses if self.uses_closure else self.losses())

    def counted(self):
        self.counts = counts = Counter()
        with Counting(counts):
            self()
        self.counts = None
        return {name: counts[name] for name in COUNTED}


def chain(parts, values):
    for part in parts:
        values = part(values)
    return values


@pytest.mark.parametrize("seed", range(45))
def test_the_replay_computes_what_the_step_did(tmp_path, one_thread, seed):
    step = RandomStep(seed)
    expected = step.counted()
    trace = (recorded, record_plain, observe)[seed % 3](step, tmp_path)
    profile = tmp_path / "replayed.json"
    result = etreplay.replay(trace, iters=1, warmup=0, verify=True, strict=True, profile=profile)
    assert_whole(result)
    found = Counter(event["name"] for event in json.loads(profile.read_text())["traceEvents"])
    assert {name: found[f"aten::{name}"] for name in COUNTED} == expected
    assert any(op.phase == "optimizer" for op in result.ops)
