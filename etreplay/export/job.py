"""Exporting a job in each format."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from etreplay.core import switches
from etreplay.core.collectives import Agreement
from etreplay.core.errors import InputError
from etreplay.core.files import StrPath, write_output, writing
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.core.recorded import Group
from etreplay.export.chakra import ChakraWriter, is_export, numbered_groups
from etreplay.export.graphs import Dag
from etreplay.export.script import Script
from etreplay.export.timings import Timings
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.model import Graph
from etreplay.jobs.ranks.whole_job import check_ranks
from etreplay.jobs.replay import communicates_alone
from etreplay.measure.describe import op_rows
from etreplay.measure.peers import Alone, Peers
from etreplay.results.file import to_json
from etreplay.runtime import machine, plugins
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
            trace = replace(open_trace(job, rank), rank=rank)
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
        replaces_export = is_export(paths[0])
        with ExitStack() as stack:  # No rank's file appears unless all do.
            for path, (trace, graph) in zip(paths, self._graphs(), strict=True):
                rows = {row.node: row for row in op_rows(graph)}
                times = timings.of(trace, graph, rows)
                if all(each.cost_us is None for each in times.values()):
                    self.warnings.append(_NO_DURATIONS)
                world, groups = self._groups(graph, agreement)
                members |= {group.name: group.ranks for group in groups.values()}
                stream = stack.enter_context(writing(path))
                stream.writelines(
                    ChakraWriter(trace, graph, rows, times, groups).frames(world, timings.source)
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
            trace = open_trace(self._job, rank)
            graph = build_graph(trace, self._options)
            self._note(trace, graph)
            yield trace, graph
        if graph and not self.op_count:
            require_ops(graph)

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


_NO_DURATIONS = Notice(
    "no_durations",
    "Every duration is 0, since no profile of the original was found. Pass --kineto FILE, or save a replay "
    "with `etreplay TRACE --json FILE` and pass --result FILE.",
)
