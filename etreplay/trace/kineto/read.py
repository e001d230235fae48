"""The reader for Kineto profiles (Chrome trace JSON)."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from etreplay.operators import traits
from etreplay.trace.kineto.python_frames import Frame, shows_a_site
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.scanner import Item, Layout, Scanner, header_value
from etreplay.trace.parsing.source import Source

OPERATOR_NAME = re.compile(r"\w+::\w+", re.ASCII)
HOST_CATEGORIES = ("cpu_op", "user_annotation")
LAUNCH_CATEGORY = "cuda_runtime"
MEMORY_CATEGORY = "memory"
_PYTHON_CATEGORY = "python_function"
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")

# How older releases and other vendors' builds spell a category or a key, in lower case, and its name today.
_CATEGORIES = {
    "operator": "cpu_op",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memset",
    **dict.fromkeys(("concurrent_kernel", "gpu_op", "mtia_ccp_events"), "kernel"),
}
_LAUNCHES = re.compile(r"(\w+_)?(runtime|driver)")
_KEYS = {
    key.lower(): key
    for key in (
        *("External id", "Record function id", "Sequence number", "correlation"),
        *("Input Dims", "Input type", "Input Strides", "Concrete Inputs"),
    )
} | {"correlation id": "correlation"}
_TRITON_SETTING = re.compile(r"(\w+)=([0-9]{1,9})", re.ASCII)
_LEGACY_PROCESS = "CPU functions"  # The profiler before Kineto wrote this, and no categories.

_LAYOUT = Layout("event", re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{)'), lambda item: "ph" in item)
NAMES = {"mps": "Apple GPU", "npu": "Ascend NPU", "xpu": "Intel GPU", "hpu": "Gaudi", "mtia": "MTIA"}
# By torch's number for the device type, which an allocation gives.
_ALLOCATED_ON = {1: "cuda", 6: "cuda", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia"}
# As in the categories `async_npu` and `xpu_runtime`, and the op `_mps_convolution`.
_WORD = re.compile(rf"(?<![a-z0-9])({'|'.join(NAMES)})(?![a-z0-9])")


class Event(NamedTuple):
    """An event with a duration, in today's spelling. A time that the file lacks is NaN."""

    category: str
    name: str
    pid: int | str
    tid: int | str
    start_us: float
    duration_us: float
    args: dict[str, Any]


class KinetoFile:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.damage = Damage(source.label)
        self._scanner = Scanner(_LAYOUT, self.damage)
        self.categories: set[str] = set()  # As spelled, and of events of every kind.
        self.python_calls: list[float] = []  # When each began. Only `with_stack` records them.
        self.frames: list[Frame] = []  # Those of them that show a module, or a line of the user's.

    def events(self) -> Iterator[Event]:
        """The timed events and the allocations, in file order. Iterate over them only once."""
        for item in self._scanner.scan(self.source.text_chunks(self.damage)):
            if not item:
                continue
            self.categories.add(str(item.get("cat")))
            if item["ph"] != "X":
                if item.get("name") == "[memory]":
                    yield _event(item)._replace(category=MEMORY_CATEGORY)
            elif item.get("cat") == _PYTHON_CATEGORY:  # They can outnumber all others.
                self.python_calls.append(_number(item.get("ts")))
                if shows_a_site(str(item.get("name"))):
                    _, name, pid, tid, start_us, duration_us, _ = _event(item)
                    self.frames.append(Frame((pid, tid), start_us, duration_us, name))
            else:
                yield _event(item)

    def header(self, key: str) -> Any:
        """A top-level value such as deviceProperties, once the events have been read."""
        return header_value(self._scanner.header, key)


@lru_cache(maxsize=256)
def category_of(spelling: str) -> str:
    lower = spelling.lower()
    return LAUNCH_CATEGORY if _LAUNCHES.fullmatch(lower) else _CATEGORIES.get(lower, lower)


def integer(value: Any) -> int | None:
    """`value` as an int, or None. Some tools write 4 as 4.0 or "4"."""
    if type(value) is int or value is None:
        return value
    return int(number) if (number := _number(value)).is_integer() else None


def _event(item: Item) -> Event:
    start, duration, args = item.get("ts"), item.get("dur"), item.get("args")
    pid, tid = item.get("pid"), item.get("tid")
    if type(args) is not dict:
        args = {}
    elif _has_other_spellings(tuple(args)):
        args = {_KEYS.get(key.lower(), key): value for key, value in args.items()}
    return Event(
        "cpu_op" if pid == _LEGACY_PROCESS else category_of(str(item.get("cat"))),
        str(item.get("name")),
        pid if type(pid) is int else _identifier(pid),
        tid if type(tid) is int else _identifier(tid),
        start if type(start) is float else _number(start),
        duration if type(duration) is float else _number(duration),
        args,
    )


@lru_cache(maxsize=1024)
def _has_other_spellings(keys: tuple[str, ...]) -> bool:
    return any(_KEYS.get(key.lower(), key) != key for key in keys)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _identifier(value: Any) -> int | str:
    """A pid or tid, as a number if possible. Old releases call a GPU's row "stream 7"."""
    number = integer(str(value).removeprefix("stream "))
    return str(value) if number is None else number


def launch_config(args: dict[str, Any]) -> dict[str, int] | None:
    """The block sizes, warps and stages that Triton's autotuner chose, from an event's arguments."""
    texts = [f"{key}={args.get(key)}" for key in ("num_warps", "num_stages")]
    texts += filter(None, str(args.get("kernel_kwargs", "?")).split(","))
    settings = [found for text in texts if (found := _TRITON_SETTING.fullmatch(text))]
    return {found[1]: int(found[2]) for found in settings} if len(settings) == len(texts) else None


def accelerator_of(
    categories: Iterable[str], ops: Iterable[str], device_types: Iterable[int | None]
) -> str | None:
    """torch's name for the device type, or None if nothing shows one."""
    words = (*categories, *(name for name in ops if name.startswith((traits.ATEN, "npu::", "hpu::"))))
    named = (found[1] for word in sorted(words) if (found := _WORD.search(word.lower())))
    allocated = (_ALLOCATED_ON[each] for each in device_types if each in _ALLOCATED_ON)
    return next(named, None) or next(allocated, None)
