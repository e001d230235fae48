"""The device, threads and switches of a replay: as the options say, or else as the original had them."""

from dataclasses import replace
from typing import Any

import psutil
import torch

from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.switches import among
from etreplay.graph.gpu_profile import used_tf32
from etreplay.graph.model import Graph
from etreplay.program.placement import CPU, Placement
from etreplay.trace.model import Trace

_SWITCH_OPTIONS = ("tf32", "cudnn_benchmark")


def with_recorded_settings(options: Options, trace: Trace, default_threads: int | None = None) -> Options:
    """Fill in what was left open from what is known of the original."""
    threads = trace.recording.environment.get("threads") if trace.recording else None
    fits = type(threads) is int and 0 < threads <= (psutil.cpu_count() or 1)
    saved = _recorded_switches(trace)
    chosen: dict[str, Any] = {
        name: saved.get(name) for name in _SWITCH_OPTIONS if getattr(options, name) is None
    }
    return replace(options, threads=options.threads or (threads if fits else default_threads), **chosen)


def place(graph: Graph, options: Options, own_gpu: int | None = None) -> Placement:
    """`own_gpu` confines a rank of a larger job to that one."""
    recorded = graph.devices
    was_on_gpu = any(device not in ("cpu", "meta") for device in recorded)
    target = torch.device(options.device or ("cuda" if was_on_gpu and torch.cuda.is_available() else "cpu"))
    if target.type == "cpu":
        return Placement(recorded, CPU)
    index = own_gpu if own_gpu is not None else target.index or 0
    gpus = torch.cuda.device_count() if own_gpu is None else 1
    return Placement(recorded, torch.device("cuda", index), gpus)


def switches_for(trace: Trace, options: Options, placement: Placement) -> dict[str, Any]:
    chosen = {name: value for name in _SWITCH_OPTIONS if (value := getattr(options, name)) is not None}
    switches = {"default_dtype": "float32"} | _recorded_switches(trace) | chosen
    if not placement.as_recorded:
        switches.pop("deterministic", None)  # Another kind of device has no such kernel for some ops.
    return switches


def setting_notices(trace: Trace, options: Options, placement: Placement) -> list[Notice]:
    notices = []
    if not (placement.as_recorded or options.device or options.dry_run):
        device = placement.recorded_type
        message = f"The trace was recorded on {device}, but there is no GPU here: it ran on the CPU."
        notices.append(Notice("no_gpu", message))
    if placement.target.type == "cuda" and not (trace.recording or options.tf32) and used_tf32(trace):
        message = "The profile shows float32 matrix products that used TF32, but --no-tf32 forbids it."
        notices.append(Notice("tf32_in_profile", message))
    return notices


def _recorded_switches(trace: Trace) -> dict[str, Any]:
    if trace.recording:
        return among(trace.recording.environment)
    return {"tf32": True} if used_tf32(trace) else {}
