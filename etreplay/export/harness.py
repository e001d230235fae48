"""What an exported script runs around its step. The script gets a copy of each function that it calls."""

import argparse
import atexit
import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from etreplay.runtime.machine import keep_heap
from etreplay.runtime.plugins import load_module
from etreplay.runtime.timing import synchronize, time_once


def main(ranks: list, device: str, seed: int, slowest: Callable = list, **defaults: Any) -> None:
    parser = argparse.ArgumentParser(description="Time one recorded step, on made-up inputs.")
    parser.add_argument("--iters", type=int, help="timed steps")
    parser.add_argument("--warmup", type=int, help="untimed steps first")
    parser.add_argument("--threads", type=int, help="CPU threads")
    parser.add_argument("--timeout", type=float, help="seconds to wait for another rank")
    parser.add_argument("--json", type=Path, help="save the times in this file")
    parser.add_argument("--import", dest="imports", action="append", help="load custom operators")
    options = parser.parse_args(namespace=argparse.Namespace(**defaults))
    if options.iters < 1 or options.warmup < 0:
        parser.error("--iters must be at least 1, and --warmup at least 0")
    if int(os.getenv("WORLD_SIZE", 1)) != len(ranks):
        parser.error(f"start one process for each rank: torchrun --nproc-per-node {len(ranks)} {parser.prog}")
    rank, target = int(os.getenv("RANK", 0)), torch.device(device)
    if target.type == "cuda":
        target = torch.device("cuda", target.index + int(os.getenv("LOCAL_RANK", 0)))
        if target.index >= torch.cuda.device_count():
            parser.error(f"there is no {target} here; export again with --device cpu")
        torch.cuda.set_device(target)
    for name in options.imports or ():
        try:
            if Path(name).stem not in defaults.get("carried", ()):  # Its copy in this script is loaded.
                load_module(name)
        except Exception as error:
            parser.error(f"--import {name} failed: {error!r}")
    torch.set_num_threads(options.threads or torch.get_num_threads())
    keep_heap()
    with torch.no_grad():
        inputs, step, devices = ranks[rank](target, options.timeout)
        gc.disable()
        samples = []
        for _, tensors in zip(range(options.warmup + options.iters), inputs, strict=False):
            torch.manual_seed(seed)
            synchronize(devices)
            slowest([0.0])  # So that the ranks start together.
            samples.append(time_once(partial(step, tensors), devices) / defaults.get("steps", 1))
    samples = slowest(samples[options.warmup :])
    if rank == 0:
        print(
            f"{median(samples):.3f} ms median ({min(samples):.3f} to {max(samples):.3f}) of {len(samples)} "
            f"steps, {len(ranks)} rank(s) on {target.type}, {torch.get_num_threads()} thread(s)"
        )
        if options.json:
            options.json.write_text(json.dumps({"median_ms": median(samples), "samples_ms": samples}))


def require(*operators: str) -> None:
    """Stop with advice unless these custom operators are registered."""
    for operator in operators:
        namespace, _, name = operator.partition("::")
        if not hasattr(getattr(torch.ops, namespace), name):
            sys.exit(f"error: {operator} is not registered. Load its library with --import MODULE.")


def connect(backend: str, timeout: float) -> None:
    alone: dict[str, Any] = {}
    if int(os.getenv("WORLD_SIZE", 1)) == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout), **alone)
    atexit.register(torch.distributed.destroy_process_group)


def leading_rank(times: list[float]) -> list[float]:
    tensor = torch.tensor(times, dtype=torch.float64, device="cpu")
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
    return tensor.tolist()


def unpack(files: dict[str, str]) -> tempfile.TemporaryDirectory:
    """Make the files importable, for as long as the returned folder lives."""
    folder = tempfile.TemporaryDirectory()
    for name, text in files.items():
        Path(folder.name, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder.name, name).write_text(text, encoding="utf-8")
    sys.path.insert(0, folder.name)
    return folder
