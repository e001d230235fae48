"""Who starts the ranks: torchrun, or etreplay itself."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.trace.job import Job
from etreplay.trace.recording.authorship import tagged

# Tells apart the jobs that the processes of one torchrun replay in turn, in workers or by themselves.
ROUND = "ETREPLAY_ROUND"
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # In the order of RankEnv.
LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class RankEnv(NamedTuple):
    """A process's rank, as torchrun's environment variables give it."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def torchrun_env() -> RankEnv | None:
    """Schedulers set RANK and WORLD_SIZE for a whole container too, so those alone do not count."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        return RankEnv(*(int(os.environ[name]) for name in RANK_VARIABLES))
    except (KeyError, ValueError):
        raise InputError(
            f"TORCHELASTIC_RUN_ID is set, as under torchrun, but not all of {', '.join(RANK_VARIABLES)} "
            "are numbers. Unset it, or start etreplay with torchrun."
        ) from None


def env_in_job(options: Options) -> RankEnv | None:
    """The rank that torchrun gave this process, if it is to replay together with others."""
    env = torchrun_env()
    return env if env and options.rank is None and not options.dry_run else None


def is_whole_job(job: Job, options: Options) -> bool:
    """Whether several ranks are to be replayed."""
    return options.rank is None and len(job.ranks) > 1


def starts_local_ranks(job: Job, options: Options) -> bool:
    return is_whole_job(job, options) and not options.dry_run and torchrun_env() is None


def profile_paths(job: Job, options: Options) -> list[Path]:
    """The files that --profile writes on this machine."""
    if options.profile is None:
        return []
    env = env_in_job(options)
    if env:
        return [profile_path(options.profile, env)]
    ranks = job.ranks if is_whole_job(job, options) else [0]
    return [profile_path(options.profile, RankEnv(rank, len(ranks))) for rank in ranks]


def profile_path(path: str, env: RankEnv) -> Path:
    return tagged(Path(path), f"rank{env.rank}") if env.world_size > 1 else Path(path)
