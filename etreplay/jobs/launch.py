"""Who starts the ranks: torchrun, or etreplay itself."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from etreplay.errors import InputError
from etreplay.files import tagged
from etreplay.jobs.source import JobSource
from etreplay.options import Options

# Tells apart the jobs that the processes of one torchrun replay in turn, in workers or by themselves.
ROUND = "ETREPLAY_ROUND"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class Seat(NamedTuple):
    """A process's place in a job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def torchrun_seat() -> Seat | None:
    """Schedulers set RANK and WORLD_SIZE for a whole container too, so those alone do not count."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    try:
        return Seat(*(int(os.environ[name]) for name in names))
    except (KeyError, ValueError):
        raise InputError(
            f"TORCHELASTIC_RUN_ID is set, as under torchrun, but not all of {', '.join(names)} are numbers. "
            "Unset it, or start etreplay with torchrun."
        ) from None


def seat_in_job(options: Options) -> Seat | None:
    """The seat that torchrun gave this process, if it is to replay together with others."""
    seat = torchrun_seat()
    return seat if seat and options.rank is None and not options.dry_run else None


def is_whole_job(source: JobSource, options: Options) -> bool:
    """Whether several ranks are to be replayed."""
    return options.rank is None and len(source.ranks) > 1


def needs_crew(source: JobSource, options: Options) -> bool:
    return is_whole_job(source, options) and not options.dry_run and torchrun_seat() is None


def profile_paths(source: JobSource, options: Options) -> list[Path]:
    """The files that --profile writes on this machine."""
    if options.profile is None:
        return []
    seat = seat_in_job(options)
    if seat:
        return [profile_path(options.profile, seat)]
    ranks = source.ranks if is_whole_job(source, options) else [0]
    return [profile_path(options.profile, Seat(rank, len(ranks))) for rank in ranks]


def profile_path(path: str, seat: Seat) -> Path:
    return tagged(Path(path), f"rank{seat.rank}") if seat.world_size > 1 else Path(path)
