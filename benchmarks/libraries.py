"""A graph network's peak memory, and a detector with `nms`: `python -m benchmarks.libraries`.

It needs torch_geometric and torchvision.
"""

import sys
import tempfile
from collections.abc import Callable
from itertools import accumulate

import torch
import torch_geometric.nn
import torchvision
from torch.profiler import profile

import etreplay

Step = Callable[[], object]


def graph_network(layer: type) -> tuple[Step, Callable[[], list[torch.Tensor]]]:
    """The step, and the tensors that are alive between two."""
    nodes, edges = torch.randn(1000, 32), torch.randint(1000, (2, 5000))
    layers = torch.nn.ModuleList([layer(32, 64), layer(64, 8)])
    optimizer = torch.optim.Adam(layers.parameters())

    def step() -> None:
        layers[1](layers[0](nodes, edges).relu(), edges).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def kept() -> list[torch.Tensor]:
        return [
            nodes,
            edges,
            *layers.parameters(),
            *(t for own in optimizer.state.values() for t in own.values()),
        ]

    return step, kept


def detector() -> Step:
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=5, rpn_score_thresh=0.0
    ).eval()
    image = torch.rand(3, 160, 160)
    return torch.no_grad()(lambda: model([image]))


def allocated_bytes(step: Step) -> int:
    """The most that the step has added at any moment, by the allocator's own events."""
    with profile(profile_memory=True) as profiler:
        step()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def replayed(step: Step) -> etreplay.Result:
    with tempfile.TemporaryDirectory() as folder:
        with etreplay.record(folder, steps=1) as recorder:
            while not recorder.done:
                step()
                recorder.step()
        return etreplay.replay(folder, iters=3, verify=True)


def is_whole(name: str, result: etreplay.Result, text: str) -> bool:
    wrong = len(result.coverage.skipped) + len(result.verification.mismatches)
    print(f"{name:14}{result.coverage.ops:6,} ops, {wrong} skipped or mismatched; {text}", flush=True)
    return not wrong


def main() -> int:
    met = []
    for layer in (torch_geometric.nn.GCNConv, torch_geometric.nn.GATConv, torch_geometric.nn.SAGEConv):
        step, kept = graph_network(layer)
        step()
        real = allocated_bytes(step) + sum(each.nbytes for each in kept())
        error = (result := replayed(step)).memory.peak_bytes / real - 1
        met += [is_whole(layer.__name__, result, f"peak {real / 2**20:.2f} MiB, error {error:+.1%}")]
        met += [abs(error) <= 0.03]
    result = replayed(detector())
    calls = sum(op.name == "torchvision::nms" for op in result.ops)
    met += [is_whole("Faster R-CNN", result, f"{calls} calls of nms"), calls > 0]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
