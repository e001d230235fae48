"""This machine: choosing the device, setting torch up for a replay, and checking that it fits."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from etreplay.errors import InputError
from etreplay.graph.model import Graph
from etreplay.host import cpu_name, free_main_memory
from etreplay.options import Options
from etreplay.program.lifetimes import MemoryPlan
from etreplay.program.model import Program
from etreplay.program.placement import CPU, Placement, recorded_devices
from etreplay.results.notice import Notice
from etreplay.runtime.heap import heap_kept
from etreplay.trace.model import Recording, Trace
from etreplay.version import VERSION


def check_device(options: Options) -> None:
    """A dry run may name any device."""
    if options.device in (None, "cpu") or options.dry_run:
        return
    if not torch.cuda.is_available():
        cause = (
            "torch finds no GPU" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        )
        raise InputError(
            f"--device {options.device}: {cause}. Use --device cpu, or --dry-run to check the ops."
        )
    if (torch.device(options.device).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {options.device}: there are {torch.cuda.device_count()} GPUs, counted from 0."
        )


def place(graph: Graph, options: Options, own_gpu: int | None = None) -> Placement:
    """`own_gpu` confines a rank of a larger job to that one."""
    recorded = recorded_devices(graph)
    was_on_gpu = any(device not in ("cpu", "meta") for device in recorded)
    target = torch.device(options.device or ("cuda" if was_on_gpu and torch.cuda.is_available() else "cpu"))
    if target.type == "cpu":
        return Placement(recorded, CPU)
    index = own_gpu if own_gpu is not None else target.index or 0
    return Placement(
        recorded, torch.device("cuda", index), torch.cuda.device_count() if own_gpu is None else 1
    )


def placement_notices(placement: Placement, options: Options) -> list[Notice]:
    if placement.as_recorded or options.device:
        return []
    message = (
        f"The trace was recorded on {placement.recorded_type}, but there is no GPU here: it ran on the CPU."
    )
    return [] if options.dry_run else [Notice("no_gpu", message)]


def with_recorded_settings(options: Options, trace: Trace) -> Options:
    """Fill in what was left open from what the recorder saved."""
    saved = trace.recording.environment if trace.recording else {}
    threads = saved.get("threads")
    fits = type(threads) is int and 0 < threads <= (psutil.cpu_count() or 1)
    switches = {
        name: saved[name]
        for name in ("tf32", "cudnn_benchmark")
        if getattr(options, name) is None and type(saved.get(name)) is bool
    }
    return replace(options, threads=options.threads or (threads if fits else None), **switches)


@contextmanager
def configured(options: Options, placement: Placement, recording: Recording | None = None) -> Iterator[None]:
    """Apply the options to torch, and leave it as it was, which matters in a notebook."""
    on_gpu = placement.target.type == "cuda" and not options.dry_run
    with ExitStack() as undo:

        def change(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
            if value is not None and value != read():
                undo.callback(write, read())
                write(value)

        change(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
        change(torch.get_num_threads, torch.set_num_threads, options.threads)
        if on_gpu:
            for owner, name, value in _gpu_switches(options, recording.environment if recording else {}):
                change(partial(getattr, owner, name), partial(setattr, owner, name), value)
            undo.enter_context(torch.cuda.device(placement.target))
        gpus = [device.index for device in placement.devices if on_gpu and device.type == "cuda"]
        with torch.random.fork_rng(devices=gpus), torch.no_grad(), heap_kept():
            yield


def _gpu_switches(options: Options, saved: dict[str, Any]) -> list[tuple[Any, str, Any]]:
    """Through the older flags, which keep the newer `fp32_precision` in step. The reverse does not hold."""
    cudnn = torch.backends.cudnn
    recorded = {name: value for name, value in saved.items() if type(value) is bool}
    return [
        (torch.backends.cuda.matmul, "allow_tf32", options.tf32),
        (cudnn, "allow_tf32", recorded.get("cudnn_tf32")),
        (cudnn, "benchmark", options.cudnn_benchmark),
        (cudnn, "deterministic", recorded.get("cudnn_deterministic")),
    ]


def environment(device: torch.device) -> dict[str, Any]:
    has_gpu = device.type == "cuda" and device.index < torch.cuda.device_count()
    found = {
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if has_gpu else cpu_name() if device == CPU else "cuda",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "etreplay": VERSION,
    }
    return found | ({"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if has_gpu else {})


def check_fits(program: Program, plan: MemoryPlan, sharers: int = 1) -> None:
    """`sharers` is how many such processes share this machine's main memory."""
    for device, peak in plan.peak.items():
        if device.type == "meta":
            continue
        needed = peak * (sharers if device == CPU else 1)
        free = free_memory(device)
        if needed > free:
            raise InputError(
                f"{program.graph.trace.path}: the replay needs about {needed / 2**30:,.1f} GiB of memory on "
                f"{device}, and {free / 2**30:,.1f} GiB is free. Replay a part with --subgraph or --skip, "
                "or check the ops with --dry-run."
            )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_main_memory(psutil.Process().memory_info().rss)
