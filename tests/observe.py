"""Record a function with PyTorch's own observer."""

from pathlib import Path

from torch.profiler import ExecutionTraceObserver, profile


def observe(step, folder, name="trace", kineto=False):
    """Run `step` once under the observer and return the trace's path."""
    path = Path(folder) / f"{name}.et.json"
    observer = ExecutionTraceObserver().register_callback(str(path))
    if kineto:
        with profile(record_shapes=True, execution_trace_observer=observer) as profiler:
            step()
        profiler.export_chrome_trace(str(Path(folder) / f"{name}.kineto.json"))
        return path
    observer.start()
    try:
        step()
    finally:
        observer.stop()
        observer.unregister_callback()
    return path
