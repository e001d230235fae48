"""Record a step the way PyTorch's documentation does, with none of etreplay's help."""

from pathlib import Path

import torch
from torch.profiler import ExecutionTraceObserver, profile, schedule

from benchmarks.zoo.workload import Step

WARMUP_STEPS = 2


def record_plain(step: Step, folder: str | Path, kineto: bool = True, name: str = "trace") -> Path:
    """Write NAME.et.json, and NAME.kineto.json if asked, for one warm step. Returns the trace's path."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.et.json"
    for _ in range(WARMUP_STEPS):
        step()
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.set_extra_resource_collection(torch.cuda.is_initialized())  # Triton sources.

    def export(profiler: profile) -> None:
        if kineto:
            profiler.export_chrome_trace(str(folder / f"{name}.kineto.json"))

    with profile(
        schedule=schedule(wait=0, warmup=1, active=1, repeat=1),
        record_shapes=True,
        execution_trace_observer=observer,
        on_trace_ready=export,
    ) as profiler:
        for _ in range(2):
            step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            profiler.step()
    return path
