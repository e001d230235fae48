"""Exporting a job in each format."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from etreplay.core import switches
from etreplay.core.collectives import POINT_TO_POINT, Agreement
from etreplay.core.errors import InputError
from etreplay.core.files import StrPath, write_output, writing
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.core.recorded import Group
from etreplay.export.chakra import ChakraWriter, is_export, numbered_groups, transfer_bytes
from etreplay.export.graphs import Dag
from etreplay.export.script import Script
from etreplay.export.timings import Timings, without_waiting
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.model import Graph
from etreplay.jobs.ranks.whole_job import check_ranks
from etreplay.jobs.replay import communicates_alone
from etreplay.jobs.timeline import job_accounts
from etreplay.measure.describe import op_rows
from etreplay.measure.peers import Alone, Peers
from etreplay.results.file import to_json
from etreplay.runtime import machine, plugins
from etreplay.timeline.model import Timeline
from etreplay.trace.find.chakra_groups import group_file_for
from etreplay.trace.job import Job
from etreplay.trace.model import Trace
from etreplay.transforms.infer.trace import open_trace


class Export:
    """Call the method for one format. The attributes then say what was written."""

    def __init__(self, job: Job, options: Options) -> None:
        self._switches = switches.current()
        plugins.load_modules(options.imports)
        self._job, self._options = job, options
        self.ranks = job.ranks if options.rank is None else [options.rank]
        self.op_count, self.warnings = 0, list(job.warnings)
        self.group_file: Path | None = None  # The list of process groups that goes with Chakra traces.

    def python(self, path: Path) -> None:
        job, options = self._job, self._options
        machine.check_device(options)
        communicates = len(self.ranks) > 1 or communicates_alone(
            job.read(self.ranks[0]), replace(options, dry_run=False)
        )
        agreement = self._agreement() if communicates else None
        script, peers = Script(agreement, self._switches), Peers() if communicates else Alone()
        if len(self.ranks) > 1:
            peers.own_gpu = int((options.device or "").partition(":")[2] or 0)
        for rank in progress(self.ranks, "Exporting", unit="rank"):
            trace = replace(open_trace(job, rank, options.step), rank=rank)
            graph, notices = script.add(trace, options, peers)
            self.warnings += notices
            self._note(trace, graph)
        write_output(path, script.source())

    def chakra_paths(self, path: Path) -> list[Path]:
        """Simulators take a prefix, and add the rank and the suffix to it."""
        if os.path.isdir(path):
            prefix = path / Path(self._job.name).name
        elif len(self.ranks) == 1:
            return [path]
        else:
            prefix = path.with_name(path.name.removesuffix(".et"))
        paths = [prefix.with_name(f"{prefix.name}.{rank}.et") for rank in self.ranks]
        # The user did not name these files, so only an earlier export's may go.
        if other := next((each for each in paths if each.is_file() and not is_export(each)), None):
            raise InputError(f"cannot write {other}: another program wrote it. Move it away, or change -o.")
        return paths

    def chakra(self, paths: list[Path], timings: Timings, inputs: list[StrPath | None]) -> None:
        agreement = self._agreement() if self._is_whole() else None
        members: dict[str, tuple[int, ...]] = {}
        replaces_export, timeline = (
            is_export(paths[0]),
            self._timeline() if timings.source == "original" else None,
        )
        sizes = self._largest_sizes(agreement) if agreement else {}
        with ExitStack() as stack:  # No rank's file appears unless all do.
            for path, (trace, graph) in zip(paths, self._graphs(), strict=True):
                rows = {row.node: row for row in op_rows(graph)}
                times = timings.of(trace, graph, rows)
                if all(each.cost_us is None for each in times.values()):
                    self.warnings.append(_NO_DURATIONS)
                if timeline and graph.rank in timeline.ranks:
                    times = without_waiting(times, graph, timeline.ranks[graph.rank])
                world, groups = self._groups(graph, agreement)
                own = {
                    op.id: transfer_bytes(op, len(groups[op.id].ranks)) for op in graph.ops if op.collective
                }
                own |= sizes.get(graph.rank, {})
                terms = agreement.terms[graph.rank] if agreement else {}
                members |= {group.name: group.ranks for group in groups.values()}
                stream = stack.enter_context(writing(path))
                stream.writelines(
                    ChakraWriter(trace, graph, rows, times, groups, own, terms).frames(world, timings.source)
                )
                stream.flush()
            if members and (paths[0].is_file() or not paths[0].exists()):  # A pipe has nothing beside it.
                self.group_file = group_file_for(paths[0], inputs, replaces_export)
                write_output(self.group_file, to_json(members, indent=False), inputs)

    def dag(self, path: Path, form: str, timings: Timings) -> None:
        dag = Dag(self._job.name, timings.source, several=len(self.ranks) > 1)
        for trace, graph in self._graphs():
            rows = {row.node: row for row in op_rows(graph)}
            dag.add(graph, rows, timings.of(trace, graph, rows))
        write_output(path, dag.graphml() if form == "graphml" else dag.dot())

    def _graphs(self) -> Iterator[tuple[Trace, Graph]]:
        graph = None
        for rank in progress(self.ranks, "Exporting", unit="rank"):
            trace = open_trace(self._job, rank, self._options.step)
            graph = build_graph(trace, self._options)
            self._note(trace, graph)
            yield trace, graph
        if graph and not self.op_count:
            require_ops(graph)

    def _timeline(self) -> Timeline | None:
        timeline = next((each.timeline for each in job_accounts(self._job)), None)
        if timeline and any(span.kind == "collective" for span in timeline.spans if not span.is_leftover):
            self.warnings.append(_WITH_WAITING)
        return timeline

    def _largest_sizes(self, agreement: Agreement) -> dict[int, dict[int, int]]:
        """By rank and node, for uneven calls. A simulator hangs unless all members state one size."""
        if not any(terms.uneven for rank in self.ranks for terms in agreement.terms[rank].values()):
            return {}
        calls: dict[tuple[Group, int], list[tuple[int, int, int]]] = defaultdict(list)
        for rank in self.ranks:
            groups, seen = agreement.groups_of(rank), Counter[Group]()
            for op in build_graph(open_trace(self._job, rank, self._options.step), self._options).ops:
                if op.collective and op.collective.kind not in POINT_TO_POINT:
                    seen[group := groups[op.id]] += 1
                    calls[group, seen[group]].append((rank, op.id, transfer_bytes(op, len(group.ranks))))
        sizes: dict[int, dict[int, int]] = defaultdict(dict)
        for members in calls.values():
            for rank, node, _ in members:
                sizes[rank][node] = max(size for _, _, size in members)
        return sizes

    def _note(self, trace: Trace, graph: Graph) -> None:
        self.op_count += len(graph.ops)
        self.warnings += [*trace.warnings, *graph.warnings]

    def _is_whole(self) -> bool:
        return len(self.ranks) > 1 and self._job.read(self.ranks[0]).world_size == len(self.ranks)

    def _agreement(self) -> Agreement:
        # Like a dry run, an export needs no GPU for each rank.
        agreement = check_ranks(self._job, replace(self._options, dry_run=True))
        self.warnings += agreement.warnings
        return agreement

    def _groups(self, graph: Graph, agreement: Agreement | None) -> tuple[Group, dict[int, Group]]:
        """The default group, and that of each collective."""
        if agreement:
            own, everyones = agreement.groups_of(graph.rank), agreement.groups
        else:
            own = {op.id: op.collective.groups[0] for op in graph.ops if op.collective}
            everyones = list(dict.fromkeys(own.values()))
        world, numbered = numbered_groups(everyones, graph.world_size)
        renamed = dict(zip(everyones, numbered, strict=True))
        return world, {node: renamed[group] for node, group in own.items()}


_WITH_WAITING = Notice(
    "durations_hold_waiting",
    "The collectives' durations include waiting for other ranks, which only all ranks' profiles can tell.",
)
_NO_DURATIONS = Notice(
    "no_durations",
    "Every duration is 0, since no profile of the original was found. Pass --kineto FILE, or save a replay "
    "with `etreplay TRACE --json FILE` and pass --result FILE.",
)
