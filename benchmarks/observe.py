"""Record a function with PyTorch's own observer, and nothing else."""

from collections.abc import Callable
from pathlib import Path

from torch.profiler import ExecutionTraceObserver


def record(step: Callable[[], object], path: Path) -> None:
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    try:
        step()
    finally:
        observer.stop()
        observer.unregister_callback()
