"""Record a function with PyTorch's own observer."""

from pathlib import Path

from torch.profiler import ExecutionTraceObserver, profile

from benchmarks.observe import record


def observe(step, folder, name="trace", kineto=False):
    """Run `step` once under the observer and return the trace's path."""
    path = Path(folder) / f"{name}.et.json"
    if not kineto:
        record(step, path)
        return path
    observer = ExecutionTraceObserver().register_callback(str(path))
    with profile(record_shapes=True, execution_trace_observer=observer) as profiler:
        step()
    profiler.export_chrome_trace(str(Path(folder) / f"{name}.kineto.json"))
    return path
