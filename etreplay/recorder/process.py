"""What a recording says of the process that made it: its rank, its machine and its process groups."""

import os
import platform
from typing import Any

import torch
import torch.distributed as dist

from etreplay.core import switches
from etreplay.core.host import cpu_name
from etreplay.core.recorded import Group
from etreplay.core.version import VERSION
from etreplay.torch_private.recording import gpus_in_use, process_groups


def rank_and_world_size() -> tuple[int, int]:
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    # Workers that a launcher started but that never talk must not all write rank 0's files.
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size):
        return int(rank), int(world_size)
    return 0, 1


def describe_environment() -> dict[str, Any]:
    gpus = gpus_in_use()
    facts = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "etreplay": VERSION,
        "device": torch.cuda.get_device_name(gpus[0]) if gpus else cpu_name(),
        "threads": torch.get_num_threads(),
        **switches.current(),
    }
    if torch.cuda.is_initialized():
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return facts


def describe_groups() -> list[Group]:
    return [
        Group(group.group_name, group.group_desc, tuple(dist.get_process_group_ranks(group)), _backend(group))
        for group in (process_groups() if is_distributed() else ())
    ]


def _backend(group: Any) -> str:
    name = str(dist.get_backend(group))
    return dist.get_backend_config(group) if name == "undefined" else name


def has_other_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1 and "fake" not in str(dist.get_backend())


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
