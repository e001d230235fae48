"""This machine: checking the device, setting torch up for a replay, and checking that it fits."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from etreplay.core.errors import InputError
from etreplay.core.host import cpu_name, trim_heap
from etreplay.core.options import Options
from etreplay.core.switches import set_to
from etreplay.core.version import VERSION
from etreplay.program.placement import CPU, Placement
from etreplay.results.model import Environment
from etreplay.torch_private.modes import outside_callers_modes

_TUNING_VARIABLE = re.compile(
    r"(ATEN|BLIS|CUBLAS(LT)?|CUDNN|DNNL|GOMP|KMP|MALLOC|MKL|NVIDIA_TF32|OMP|ONEDNN|OPENBLAS)_\w+"
    r"|CUDA_LAUNCH_BLOCKING|LD_PRELOAD|PYTORCH_\w*ALLOC_CONF"
)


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


@contextmanager
def configured(options: Options, placement: Placement, switches: dict[str, Any]) -> Iterator[None]:
    """Set torch up for the replay, and afterwards leave it as it was, which matters in a notebook."""
    on_gpu = placement.target.type == "cuda" and not options.dry_run
    with ExitStack() as undo:
        if options.threads not in (None, torch.get_num_threads()):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(options.threads or 1)
        undo.enter_context(outside_callers_modes())
        if on_gpu:
            undo.enter_context(torch.cuda.device(placement.target))
        gpus = [device.index for device in placement.devices if on_gpu and device.type == "cuda"]
        with set_to(switches), torch.random.fork_rng(devices=gpus), torch.no_grad(), heap_kept():
            yield


def keep_heap() -> ctypes.CDLL | None:
    """Stop glibc from returning a step's memory to the system, only to fault it in again in the next."""
    is_tuned = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ)
    if is_tuned or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, where it ends up in a program that frees large tensors.
    libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never.
    return libc


@contextmanager
def heap_kept() -> Iterator[None]:
    """How much glibc gives back depends on where small objects happen to lie, so it differs by process.

    A replay has few of them, and would lose far more of its heap than the original did.
    """
    libc = keep_heap()
    try:
        yield
    finally:
        # glibc cannot go back to adjusting the thresholds itself. Their starting values, once fixed, would
        # map every tensor afresh, so they stay where its own adjustment ends.
        if libc:
            libc.mallopt(-1, 64 << 20)
            trim_heap()


def environment(device: torch.device) -> Environment:
    found = Environment(
        torch=str(torch.__version__),
        device=cpu_name() if device == CPU else "cuda",
        threads=torch.get_num_threads(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        etreplay=VERSION,
        variables={
            name: re.sub(r"[^\s:]*/", "", value)  # A folder may hold the user's name.
            for name, value in sorted(os.environ.items())
            if _TUNING_VARIABLE.fullmatch(name)
        },
    )
    if device.type == "cuda" and device.index < torch.cuda.device_count():
        name, cudnn = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
        found |= Environment(device=name, cuda=torch.version.cuda, cudnn=cudnn)
    return found
