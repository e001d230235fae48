"""Programs and runners made by hand, for what the command line offers only on a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.prepared import tried
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.program.lowering.lower import lower
from etreplay.program.placement import Placement
from etreplay.results.model import Verification
from etreplay.runtime.runner import BlockRunner
from etreplay.trace.job import open_job


def graph_of(path, **options):
    return build_graph(open_job(path).read(), Options(**options))


def on_cuda(graph):
    """A program that can be planned on any machine, with its collectives."""
    return lower(graph, Placement(graph.devices, torch.device("cuda", 0)))


def cuda_program(path, **options):
    return on_cuda(graph_of(path, **options))


@contextmanager
def staged(path, mode):
    with tried(path, device="cpu") as trial:
        yield BlockRunner(trial.program, trial.inputs, Options(mode=mode, verify=True))


def mismatches(runner):
    verification = Verification()
    runner.verify(verification)
    assert "values" in verification.checks
    return verification.mismatches


class TapeRecorder:
    """Stands in for `capture.Gpu`. Like a CUDA graph, its tape knows addresses, and refuses host reads."""

    def __init__(self, device):
        pass

    def close(self):
        pass

    @contextmanager
    def side_stream(self):
        yield

    def capture(self, run):
        with _Tape() as tape:
            outputs = run()
        return tape.play, outputs

    def synchronises(self, run):
        run()
        return False


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        returned = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, returned)))
            )
        return returned

    def play(self):
        for func, args, kwargs, returned in self.calls:
            for old, new in zip(tree_leaves(returned), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
