"""Writing the sidecar, X.recording.json, and reading its first keys. The recorder needs only this of it."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal, NamedTuple

from etreplay.core.notice import Notice
from etreplay.core.recorded import NO_SITE, CallSite, Group, with_ancestors
from etreplay.trace.model import Knows, Recording, ResizedFrom

FORMAT = 1
Author = Literal["record", "share", "resize"]
_HEAD = re.compile(
    rb'\s*\{\s*"format":\s*\d+,\s*"rank":.*?"world_size":\s*(\d+),\s*"pid":\s*(\d+),\s*"complete":\s*(\w+)',
    re.DOTALL,
)
# Earlier releases' copies name their author only by their first warning.
_AUTHOR = re.compile(rb'"author":\s*"(\w+)"|"warnings":\s*\[\s*\[\s*"(\w+)"')
_AUTHORS: dict[bytes, Author] = {
    b"record": "record",
    **dict.fromkeys((b"share", b"shared_copy"), "share"),
    **dict.fromkeys((b"resize", b"resized"), "resize"),
}


@dataclass
class Sidecar:
    """What the observer's file has no place for."""

    author: Author
    rank: int
    world_size: int
    pid: int
    groups: list[Group]
    recording: Recording | None
    nodes: dict[int, dict[str, Any]]  # By node id, what its arguments lost.
    packed: list[dict[str, Any] | None]  # The layouts of quantised weights, which `nodes` gives by position.
    sites: Mapping[int, CallSite]  # By node id.
    complete: bool = True  # False if the program failed during the step.
    graphs: bool = False  # Some of its ops ran in CUDA graphs.
    short: bool = False  # The trace is of a step in the warm-up.
    scrubbed: bool | None = None  # The recorder left the program's data out.
    ranges: bool | None = (
        None  # False if the observer failed on a tensor, so the trace has no integer ranges.
    )
    # The rest is for a recording that was written from another trace.
    schema: str | None = None
    knows: Knows = field(default_factory=Knows)
    resized: ResizedFrom | None = None
    warnings: list[Notice] = field(default_factory=list)
    times: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """`read_head` relies on the order of the first keys."""
        origin = {"author": self.author, "schema": self.schema, "recorder": self.recording is not None}
        return {
            "format": FORMAT,
            **{key: getattr(self, key) for key in ("rank", "world_size", "pid", "complete")},
            "origin": origin | {"shared": not self.knows.names, "salvaged": not self.knows.all_calls},
            **{key: getattr(self, key) for key in ("graphs", "short", "scrubbed", "ranges", "packed")},
            "warnings": list(map(astuple, self.warnings)),
            "resized": self.resized and self.resized._asdict(),
            **(_recorders_keys(self.recording) if self.recording else {}),
            "groups": list(map(asdict, self.groups)),
            "nodes": {str(id): notes for id, notes in self.nodes.items()},
            **_site_tables(self.sites),
            "times": self.times,
        }


class Head(NamedTuple):
    world_size: int
    pid: int
    complete: bool
    author: Author | None


def read_head(start: bytes) -> Head | None:
    """None unless etreplay wrote the file that starts so."""
    if not (found := _HEAD.match(start)):
        return None
    named = _AUTHOR.search(start)
    author = _AUTHORS.get(named[1] or named[2]) if named else "record"
    return Head(int(found[1]), int(found[2]), found[3] == b"true", author)


def json_number(number: complex) -> Any:
    """A number in a form that JSON allows, which has neither complex numbers nor infinities."""
    if isinstance(number, complex):
        return [json_number(number.real), json_number(number.imag)]
    if isinstance(number, float):
        return float(number) if math.isfinite(number) else str(float(number))
    return number


def _recorders_keys(recording: Recording) -> dict[str, Any]:
    return {
        "step_ms": recording.step_ms,
        "waited": recording.waited,
        "cycle": recording.cycle and recording.cycle._asdict(),
        "variation": recording.variation and recording.variation._asdict(),
        "magnitudes": {str(id): value for id, value in recording.magnitudes.items()},
        "page_faults": recording.page_faults,
        "environment": recording.environment,
        "settled": recording.settled and recording.settled._asdict(),
        "gpu_state": recording.gpu_state and asdict(recording.gpu_state),
        "orphans": recording.may_have_raised,
        "timed_mode": recording.timed_mode,
        "libraries": {name: library._asdict() for name, library in recording.libraries.items()},
        "memory": {
            device: vars(memory) | {"allocations": [list(vars(each).values()) for each in memory.allocations]}
            for device, memory in recording.memory.items()
        },
    }


def _site_tables(sites: Mapping[int, CallSite]) -> dict[str, Any]:
    nodes: dict[CallSite, list[int]] = {}
    for node, site in sites.items():
        if site != NO_SITE:
            nodes.setdefault(site, []).append(node)
    modules = with_ancestors(site.module for site in nodes)
    positions: dict[object, int] = {module: position for position, module in enumerate(modules)}
    return {
        "modules": [[each.path, each.type, positions.get(each.parent)] for each in modules],
        "sites": [
            site._asdict() | {"module": positions.get(site.module), "ids": own} for site, own in nodes.items()
        ],
    }
