"""Record a function with PyTorch's own observer or its profiler, and nothing else."""

from collections.abc import Callable
from pathlib import Path

from torch.profiler import ExecutionTraceObserver, profile


def record(step: Callable[[], object], path: Path) -> None:
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    try:
        step()
    finally:
        observer.stop()
        observer.unregister_callback()


def record_profile(step: Callable[[], object], path: Path, **settings: object) -> None:
    with profile(**{"record_shapes": True} | settings) as profiler:
        step()
    profiler.export_chrome_trace(str(path))
