"""What the pipeline needs to know of a job's other ranks. `jobs/ranks` has the version for real ones."""

from contextlib import suppress

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.core.recorded import Group
from etreplay.graph.build import refuse_outside_access, require_ops
from etreplay.graph.model import COLLECTIVE, Graph
from etreplay.measure.original import add_timeline
from etreplay.measure.settings import place
from etreplay.program.lowering.lower import Issuer
from etreplay.program.placement import Placement
from etreplay.results.model import Result
from etreplay.runtime.runner import Runner
from etreplay.timeline.model import RankProfile
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.job import Job
from etreplay.trace.model import Trace


class Peers:
    """These defaults involve no other rank. Every rank of a job calls the methods in the same order."""

    own_gpu: int | None = None
    on_this_machine = 1
    default_threads: int | None = None
    groups: dict[int, Group] | None = None  # The agreed group of each collective, by node id.

    def as_launched(self, trace: Trace) -> Trace:
        """The trace with the rank and the world size that this process has."""
        return trace

    def place(self, graph: Graph, options: Options) -> Placement:
        """Raises InputError if the graph may not or cannot run here."""
        refuse_outside_access(graph)
        return place(graph, options, self.own_gpu)

    def connect(self, graph: Graph, placement: Placement) -> Issuer | None:
        return None

    def ready(self) -> None:
        """Wait until all have prepared their steps."""

    def start_together(self) -> None:
        """Called before each step."""

    def combine(self, numbers: list[float], reduction: str) -> list[float]:
        """The "min", "max" or "sum" of each number over the ranks."""
        return numbers

    def other_profiles(self, rank: int) -> list[RankProfile]:
        """Those of the ranks that do not run. They tell how much of a held collective was waiting."""
        return []

    def peak_bytes(self, runner: Runner) -> int:
        return runner.peak_bytes()

    def time_collectives(self, result: Result, runner: Runner) -> None:
        """Fill in the times of `result.collectives`."""

    def own_file(self, path: str) -> str:
        return path

    def notices(self, graph: Graph) -> list[Notice]:
        return []

    def finish(self, result: Result, profile: RankProfile | None) -> Result:
        """The job's result, from this rank's and the profile of its original."""
        return add_timeline(result, [profile])


class Alone(Peers):
    """A single process, or one rank of a larger job with stand-ins for its collectives."""

    def __init__(self, job: Job | None = None) -> None:
        self._job = job
        self._others: list[RankProfile] | None = None

    def other_profiles(self, rank: int) -> list[RankProfile]:
        if self._job and self._others is None:
            self._others = []
            for other in progress([each for each in self._job.ranks if each != rank], "Reading", unit="rank"):
                with suppress(InputError):  # The replay itself does not need that file.
                    self._others += filter(None, [rank_profile(self._job.read(other), other)])
        return self._others or []

    def finish(self, result: Result, profile: RankProfile | None) -> Result:
        profiles = [profile] if profile else []
        if profile and any(op.held_us and op.kind == "collective" for op in result.ops):
            profiles += self.other_profiles(profile.rank)
        return add_timeline(result, sorted(profiles, key=lambda each: each.rank))

    def place(self, graph: Graph, options: Options) -> Placement:
        require_ops(graph)
        return super().place(graph, options)

    def notices(self, graph: Graph) -> list[Notice]:
        count = sum(op.kind == COLLECTIVE for op in graph.ops)
        who = f"rank {graph.rank} of {graph.world_size}" if graph.world_size > 1 else f"rank {graph.rank}"
        message = (
            f"Communication was not timed: {who} ran alone, with stand-ins for its {count} collective(s). "
            "A replay with --network gives them a time, if the trace has a profile."
        )
        return [Notice("communication_not_timed", message)] if count else []
