"""What each format's reader gives back: the nodes that it read, and a log of what was wrong with the file."""

from dataclasses import dataclass, field

from etreplay.core.notice import Code, Notice
from etreplay.core.recorded import Kernel
from etreplay.trace.model import Node

UNREADABLE_NODE = "left out a half-written or unreadable node"


class Damage:
    """The warnings about one file: one for each kind of fault, however often it occurs."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.notices: list[Notice] = []
        self.has_losses = False
        self._seen: dict[tuple[str, str], tuple[Notice, int]] = {}

    def lose(self, fault: str, count: int = 1) -> None:
        self.has_losses = True
        self.note("salvaged", fault, count)

    def note(self, code: Code, fault: str, count: int = 1) -> None:
        earlier, total = self._seen.get((code, fault), (None, 0))
        total += count
        notice = Notice(code, f"{self.label}: {fault}{f' ({total:,} times)' if total > 1 else ''}.")
        self._seen[code, fault] = notice, total
        if earlier in self.notices:
            self.notices[self.notices.index(earlier)] = notice
        else:
            self.notices.append(notice)


@dataclass
class Parsed:
    """A file's nodes, not yet a tree."""

    schema: str = ""
    pid: int | None = None
    documents: list[list[Node]] = field(default_factory=lambda: [[]])
    kernels: list[tuple[Node, Kernel]] = field(default_factory=list)  # With the node that launched each.
    timed: bool = False  # The file holds the original's timings itself.
    has_ranges: bool = False
    from_chakra: bool = False
    is_flat: bool = False  # The nodes form no tree, and are already in order.
    local_time_s: float | None = None  # When the observer was registered: its local time, read as UTC.
    lasted_s: float | None = None
