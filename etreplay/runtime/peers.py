"""What a session needs to know of the other ranks."""

from __future__ import annotations

from etreplay.graph.model import COLLECTIVE, Graph
from etreplay.program.model import Communicator, Program
from etreplay.program.placement import Placement
from etreplay.results.model import Result
from etreplay.results.notice import Notice
from etreplay.runtime.runner import Runner
from etreplay.trace.model import Group


class Peers:
    """The defaults suit a rank with no others. Every rank of a job calls these in one order."""

    own_gpu: int | None = None
    on_this_machine = 1
    groups: dict[int, Group] | None = None  # The agreed group of each collective, by node id.

    def connect(self, graph: Graph, placement: Placement) -> Communicator | None:
        return None

    def line_up(self) -> None:
        """Start a step together."""

    def least(self, count: int) -> int:
        """The smallest `count` of any rank."""
        return count

    def peak_bytes(self, runner: Runner) -> int:
        return runner.peak_bytes()

    def add_measurements(self, result: Result, program: Program, runner: Runner) -> None:
        """Fill in the times of the collectives."""

    def own_file(self, path: str) -> str:
        return path

    def notices(self, graph: Graph) -> list[Notice]:
        return []


class Alone(Peers):
    """One rank of a larger job, with stand-ins for its collectives."""

    def notices(self, graph: Graph) -> list[Notice]:
        count = sum(op.kind == COLLECTIVE for op in graph.ops)
        trace = graph.trace
        who = f"rank {trace.rank or 0}" + (f" of {trace.world_size}" if trace.world_size > 1 else "")
        message = (
            f"Communication was not timed: {who} ran alone, with stand-ins for its {count} collective(s)."
        )
        return [Notice("communication_not_timed", message)] if count else []
