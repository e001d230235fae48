"""This machine: choosing the device, setting torch up for a replay, and checking that it fits."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import psutil
import torch

from etreplay.errors import InputError
from etreplay.graph.model import Graph
from etreplay.graph.tf32 import used_tf32
from etreplay.host import cpu_name, free_main_memory
from etreplay.options import Options
from etreplay.program.lifetimes import MemoryPlan
from etreplay.program.model import Program
from etreplay.program.placement import CPU, Placement, recorded_devices
from etreplay.results.notice import Notice
from etreplay.runtime.heap import heap_kept
from etreplay.switches import among, set_to
from etreplay.torch_private.modes import outside_callers_modes
from etreplay.trace.model import Trace
from etreplay.version import VERSION

_SWITCH_OPTIONS = ("tf32", "cudnn_benchmark")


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


def may_use_gpu(options: Options) -> bool:
    return options.device != "cpu" and not options.dry_run and torch.cuda.is_available()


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


def tf32_notices(trace: Trace, placement: Placement, options: Options) -> list[Notice]:
    if placement.target.type != "cuda" or trace.recording or not used_tf32(trace):
        return []
    here = "so the replay allows it too; --no-tf32 would not" if options.tf32 else "but --no-tf32 forbids it"
    return [Notice("tf32_in_profile", f"The profile shows float32 matrix products that used TF32, {here}.")]


def recorded_switches(trace: Trace) -> dict[str, Any]:
    if trace.recording:
        return among(trace.recording.environment)
    return {"tf32": True} if used_tf32(trace) else {}


def with_recorded_settings(options: Options, trace: Trace) -> Options:
    """Fill in what was left open from what is known of the original."""
    threads = trace.recording.environment.get("threads") if trace.recording else None
    fits = type(threads) is int and 0 < threads <= (psutil.cpu_count() or 1)
    saved = recorded_switches(trace)
    chosen: dict[str, Any] = {
        name: saved.get(name) for name in _SWITCH_OPTIONS if getattr(options, name) is None
    }
    return replace(options, threads=options.threads or (threads if fits else None), **chosen)


@contextmanager
def configured(options: Options, placement: Placement, recorded: dict[str, Any]) -> Iterator[None]:
    """Apply the options and the recorded switches, and leave torch as it was, which matters in a notebook."""
    on_gpu = placement.target.type == "cuda" and not options.dry_run
    wanted = (
        {"default_dtype": "float32"}
        | recorded
        | {name: value for name in _SWITCH_OPTIONS if (value := getattr(options, name)) is not None}
    )
    if not placement.as_recorded:
        wanted.pop("deterministic", None)  # Another kind of device has no deterministic kernel for some ops.
    with ExitStack() as undo:
        if options.threads not in (None, torch.get_num_threads()):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(options.threads or 1)
        undo.enter_context(outside_callers_modes())
        if on_gpu:
            undo.enter_context(torch.cuda.device(placement.target))
        gpus = [device.index for device in placement.devices if on_gpu and device.type == "cuda"]
        with set_to(wanted), torch.random.fork_rng(devices=gpus), torch.no_grad(), heap_kept():
            yield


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
