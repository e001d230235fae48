"""Programs and runners made by hand, for what the command line offers only on a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from etreplay.graph.build import graph_for
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.program.build import build_program
from etreplay.program.placement import Placement, recorded_devices
from etreplay.results.model import Verification
from etreplay.runtime.session import Session
from etreplay.runtime.staged import Staged


class Silent:
    def issuer(self, op, ends_batch):
        return lambda inputs, outputs: None, None


def cuda_program(path, **options):
    """It can be planned on any machine, with its collectives."""
    source = JobSource(path)
    graph = graph_for(source.read(source.ranks[0]), Options(**options))
    placement = Placement(recorded_devices(graph), torch.device("cuda", 0))
    return build_program(graph, placement, communicator=Silent())


@contextmanager
def staged(path, mode):
    with Session(JobSource(path).read(0), Options(device="cpu")).prepared() as session:
        yield Staged(session.program, session.inputs, Options(mode=mode, verify=True))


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

    def start_counting(self):
        return 0

    def peak(self):
        return 0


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
