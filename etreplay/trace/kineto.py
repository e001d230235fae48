"""The reader for Kineto profiles (Chrome trace JSON)."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from etreplay.trace.damage import Damage
from etreplay.trace.scanner import Item, Layout, Scanner, frame_value
from etreplay.trace.source import Source

HOST_CATEGORIES = ("cpu_op", "user_annotation", "Operator")
LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime")
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset")

_LAYOUT = Layout("event", re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{)'), lambda item: "ph" in item)
_NUMBERS = (int, float)


class Event(NamedTuple):
    """A timed event."""

    category: str
    name: str
    pid: int | str
    tid: int | str
    start_us: float
    duration_us: float
    args: dict[str, Any]


class KinetoFile:
    def __init__(self, source: Source, damage: Damage | None = None) -> None:
        self.source = source
        self.damage = damage or Damage(source.label)
        self._scanner = Scanner(_LAYOUT, self.damage)

    def events(self) -> Iterator[Event]:
        """The timed events in the file's order, which is not that of time. It can be run through once."""
        for item in self._scanner.scan(self.source.text_chunks(self.damage)):
            if item and item["ph"] == "X" and (event := _event(item)):
                yield event

    def header(self, key: str) -> Any:
        """A top-level value such as deviceProperties, once the events have been read."""
        return frame_value(self._scanner.frame, key)


def _event(item: Item) -> Event | None:
    start, duration, args = item.get("ts"), item.get("dur"), item.get("args")
    pid, tid = item.get("pid"), item.get("tid")
    if type(start) not in _NUMBERS or type(duration) not in _NUMBERS or duration < 0:  # type: ignore[operator]
        return None
    return Event(
        str(item.get("cat")),
        str(item.get("name")),
        pid if type(pid) is int else _identifier(pid),
        tid if type(tid) is int else _identifier(tid),
        start,  # type: ignore[arg-type]
        duration,  # type: ignore[arg-type]
        args if type(args) is dict else {},
    )


def _identifier(value: Any) -> int | str:
    return int(value) if re.fullmatch("[0-9]{1,18}", str(value)) else str(value)
