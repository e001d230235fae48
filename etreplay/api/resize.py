"""`etreplay.resize`, and the checks of its arguments, which need no torch."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path

from etreplay.api.trace import Trace, job_of
from etreplay.core.errors import InputError
from etreplay.core.files import StrPath
from etreplay.core.options import Options
from etreplay.core.text import excerpt
from etreplay.results.transformed import Resized
from etreplay.trace.new_folder import earlier_output

_LARGEST_SIZE = 1 << 40
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([KMGT])(i?))?B", re.IGNORECASE)


def resize(
    recordings: Iterable[Trace | StrPath],
    *,
    sizes: Iterable[int],
    to: int | None = None,
    fit: int | str | None = None,
    output: StrPath | None = None,
    imports: Sequence[str] = (),
) -> Resized:
    """The recording that another batch size or sequence length would give, from recordings at `sizes`.

    The new size is `to`, or the largest that is estimated to run within `fit`: a number of bytes, or a
    text such as "80GiB". With `output`, the recording is written to that folder.

    Raises InputError if the recordings do not settle it, and says what to record then.
    """
    sources = [recordings] if isinstance(recordings, str | Path | Trace) else list(recordings)
    recorded = _recorded_sizes(sizes, len(sources))
    if (to is None) == (fit is None):
        raise InputError(
            "give either the new size (--to 64) or the memory that it must fit in (--fit 80GiB)."
        )
    size, limit_bytes = (_size(to, "--to"), 0) if fit is None else (0, _bytes(fit))
    jobs = {size: job_of(source, None) for size, source in zip(recorded, sources, strict=True)}
    folder = None if output is None else Path(output)
    if folder:
        earlier_output(folder, jobs.values(), "resize")  # To refuse before the long work.

    from etreplay.runtime import plugins
    from etreplay.transforms.resize.job import JobResizer

    plugins.load_modules(Options(imports=imports).imports)  # type: ignore[arg-type]
    resizer = JobResizer(jobs)
    return resizer.to(size, folder) if fit is None else resizer.fitting(limit_bytes, folder)


def _recorded_sizes(sizes: Iterable[int], count: int) -> list[int]:
    if count < 2:
        raise InputError(
            "one recording cannot show what depends on the size. Record at two batch sizes, such as 2 and 4, "
            "or at three sequence lengths."
        )
    is_list = isinstance(sizes, Iterable) and not isinstance(sizes, str)
    found = [_size(size, "--sizes") for size in (sizes if is_list else [sizes])]
    if not len(found) == len(set(found)) == count:
        raise InputError(
            f"--sizes is {','.join(map(str, found))}, for {count} recordings. Give the size of each, "
            "in the same order, and record at each size once."
        )
    return found


def _size(size: object, flag: str) -> int:
    if isinstance(size, Integral) and size == 1:
        raise InputError(
            f"{flag} cannot be 1: torch takes other paths for a dimension of 1, so it lines up with no "
            "other size. Resize between sizes of 2 or more, and record size 1 itself if you need it."
        )
    if not isinstance(size, Integral) or not 1 < int(size) <= _LARGEST_SIZE:
        raise InputError(f"{flag} cannot be {excerpt(repr(size))}. Use a whole number from 2 to 2**40.")
    return int(size)


def _bytes(amount: object) -> int:
    amount = int(amount) if isinstance(amount, Integral) else amount
    if isinstance(amount, int | float) and 1 <= amount < 2**80:
        return int(amount)
    if isinstance(amount, str) and (found := _AMOUNT.fullmatch(amount.strip())):
        number, prefix, is_binary = found.groups()
        return int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index((prefix or " ").upper()))
    raise InputError(
        f"--fit cannot be {excerpt(repr(amount))}. Give an amount and its unit, such as 80GiB or 500MB."
    )
