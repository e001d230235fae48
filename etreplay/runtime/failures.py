"""Telling what an exception from torch means. torch gives most of them no type of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from etreplay.core.errors import EtreplayError, InputError, OutOfMemoryError
from etreplay.core.text import first_line


def is_fatal(error: BaseException) -> bool:
    """After these, no other op can be trusted to run."""
    return _is_out_of_memory(error) or isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)


@contextmanager
def converting_oom_errors(path: object) -> Iterator[None]:
    """Wherever memory runs out within it, the error is an OutOfMemoryError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        is_ours = isinstance(error, EtreplayError)
        if not _is_out_of_memory(error.__cause__ if is_ours else error):
            raise
        raise OutOfMemoryError(str(error) if is_ours else f"{path}: {first_line(error)}") from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    says_so = any(text in str(error) for text in ("can't allocate memory", "error: out of memory"))
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)
