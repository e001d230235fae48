"""What an exported script runs around its step. It is copied into the script, with all that it uses."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from math import prod
from statistics import median
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist

from etreplay.errors import EtreplayError
from etreplay.graph.model import Collective, Value
from etreplay.jobs.launch import LOOPBACK_INTERFACE
from etreplay.operators.domains import Domain, Saved
from etreplay.operators.dtypes import DTYPES
from etreplay.program.model import Storage, Var
from etreplay.program.placement import Placement
from etreplay.results.collector import collector_paused
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.machine import configured
from etreplay.runtime.network import Network, backend_for
from etreplay.runtime.plugins import load_modules
from etreplay.runtime.timing import synchronize, time_once
from etreplay.trace.model import TensorRef

Sizes = tuple[int, ...]
Step = Callable[[list[torch.Tensor]], None]
Builder = Callable[[Placement, float], tuple[list[Var], Step]]


def memory(
    device: torch.device, dtype: str, nbytes: int, fill: Domain, written: bool = False, pinned: bool = False
) -> Storage:
    """What is `written` is filled again before each step."""
    return Storage(device, dtype, True, nbytes, written, pinned, need=fill)


def view(storage: Storage, dtype: str, shape: Sizes, strides: Sizes, offset: int = 0, **rare: bool) -> Var:
    """An input may be `sparse`, or be `reshaped` in place by the step."""
    ref = _ref(dtype, shape, strides, "")._replace(offset=offset, storage=int(not rare.get("sparse")))
    return Var("", storage, ref, rare.get("reshaped", False))


def saved(text: bytes) -> Saved:
    import base64
    import zlib

    return Saved(lambda: zlib.decompress(base64.b64decode(text)))


def collective(
    network: Network, node: int, name: str, call: Collective, sides: list[list[tuple]], ends_batch: bool
) -> Callable[..., Any]:
    """`sides` has the dtype, shape, strides and device of each input and output."""
    tensors = [[Value(_ref(*layout), cast(Any, None), None) for layout in side] for side in sides]
    op = SimpleNamespace(id=node, name=name, collective=call, args=tensors, results=[])
    return network.issuer(cast(Any, op), ends_batch)[0]


def require(*operators: str) -> None:
    """For those that torch does not bring."""
    for operator in operators:
        namespace, _, name = operator.partition("::")
        if not hasattr(getattr(torch.ops, namespace), name):
            raise EtreplayError(f"{operator} is not registered. Load its library with --import MODULE.")


def _ref(dtype: str, shape: Sizes, strides: Sizes | None, device: str) -> TensorRef:
    return TensorRef(0, 1, 0, prod(shape), DTYPES[dtype].itemsize, device, dtype, shape, strides)


def main(ranks: Sequence[tuple[Builder, list[str]]], communicates: bool, **settings: Any) -> None:
    """`ranks` has the function that builds each rank's step, and the devices that it was recorded on."""
    parser = _parser()
    options = parser.parse_args(namespace=argparse.Namespace(dry_run=False, **settings))
    if options.iters < 1 or options.warmup < 0:
        parser.error("--iters must be at least 1, and --warmup at least 0")
    if int(os.environ.get("WORLD_SIZE", 1)) != len(ranks):
        parser.error(f"start one process for each rank: torchrun --nproc-per-node {len(ranks)} {parser.prog}")
    rank, device = int(os.environ.get("RANK", 0)), torch.device(options.device)
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            parser.error(f"there is no {device} here; export again with --device cpu")
    build, recorded = ranks[rank]
    placement = Placement(recorded, device, torch.cuda.device_count() if len(ranks) == 1 else 1)
    try:
        load_modules(options.imports)
        with configured(cast(Any, options), placement, options.switches):
            if communicates:
                _connect(device, len(ranks), options.timeout)
            samples_ms = _time(*build(placement, options.timeout), placement, options)
            threads = torch.get_num_threads()
    except EtreplayError as error:
        raise SystemExit(f"error: {error}") from None
    if communicates:
        dist.destroy_process_group()
    if rank == 0:
        _report(samples_ms, f"{len(ranks)} rank(s) on {device.type}, {threads} thread(s)", options.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Time one recorded step, on made-up inputs.")
    parser.add_argument("--iters", type=int, help="timed steps")
    parser.add_argument("--warmup", type=int, help="untimed steps first")
    parser.add_argument("--threads", type=int, help="CPU threads")
    parser.add_argument("--timeout", type=float, help="seconds to wait for another rank")
    parser.add_argument("--json", metavar="FILE", help="save the times")
    help = "load custom operators from a module, .py file or shared library"
    parser.add_argument("--import", dest="imports", metavar="MODULE", action="append", default=[], help=help)
    return parser


def _connect(device: torch.device, world_size: int, timeout: float) -> None:
    alone: dict[str, Any] = {}
    if world_size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend_for(device), timeout=timedelta(seconds=timeout), **alone)


def _time(variables: list[Var], step: Step, placement: Placement, options: Any) -> list[float]:
    """Milliseconds for each step, on the slowest rank."""
    storages = list(dict.fromkeys(var.storage for var in variables))
    program = SimpleNamespace(inputs=variables, input_storages=storages, placement=placement)
    inputs, samples_ms = Inputs(cast(Any, program), options.seed), []
    with collector_paused():
        for _ in range(options.warmup + options.iters):
            inputs.restore()
            synchronize(placement.devices)
            _slowest([0.0])  # So that the ranks start together.
            samples_ms.append(time_once(lambda: step(inputs.tensors), placement.devices))
    return _slowest(samples_ms[options.warmup :])


def _slowest(times: list[float]) -> list[float]:
    if not (dist.is_available() and dist.is_initialized()):
        return times
    tensor = torch.tensor(times, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _report(samples_ms: list[float], where: str, path: str | None) -> None:
    spread = f"{min(samples_ms):.3f} to {max(samples_ms):.3f}"
    print(f"{median(samples_ms):.3f} ms median ({spread}) of {len(samples_ms)} steps, {where}")
    if path:
        with open(path, "w") as file:
            json.dump({"median_ms": median(samples_ms), "samples_ms": samples_ms}, file)
