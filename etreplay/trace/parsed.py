"""What each format's reader returns."""

from dataclasses import dataclass, field

from etreplay.recorded import Kernel
from etreplay.trace.model import Node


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
