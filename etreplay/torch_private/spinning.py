"""A kernel that does nothing for a given time."""

import torch


def keep_stream_busy(cycles: int) -> None:
    """It takes one thread of the GPU, so other streams run as if it were not there."""
    torch.cuda._sleep(cycles)
