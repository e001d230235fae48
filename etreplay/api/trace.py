"""A loaded trace and its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from etreplay.core.collector import long_lived
from etreplay.core.files import StrPath
from etreplay.core.options import Options
from etreplay.results import explanation
from etreplay.results.explanation import JobFindings, WhatIf
from etreplay.trace.job import Job, open_job

if TYPE_CHECKING:
    import networkx
    import pandas

    from etreplay.graph import model as graphs
    from etreplay.results.inspection import Inspection
    from etreplay.timeline.what_if import Predictor


def load(path: StrPath, *, kineto: StrPath | None = None) -> Trace:
    """Open a trace file, a folder or an archive. `kineto` names the file with the original's timings."""
    job = open_job(path, kineto)
    job.read(job.ranks[0])
    return Trace(job)


class Trace:
    """The recording of a job: one trace for each of its ranks. Made by `load`."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def ranks(self) -> list[int]:
        return self._job.ranks

    def graph(
        self,
        *,
        rank: int | None = None,
        step: int | str | None = None,
        subgraph: str | None = None,
        ops: str = "all",
        skip: Sequence[str] = (),
    ) -> Graph:
        """The DAG of one step of one rank, by default the first rank."""
        from etreplay.graph.build import build_graph
        from etreplay.transforms.infer.trace import open_trace

        options = Options(rank=rank, step=step, subgraph=subgraph, ops=ops, skip=skip)  # type: ignore[arg-type]
        return Graph(build_graph(open_trace(self._job.with_step(options.step), rank, options.step), options))

    def explain(self) -> Explanation:
        """Where the original's step went on each rank, what bounds it, the late rank, and what would help."""
        from etreplay.timeline.explain import no_timeline

        found = self._inspect()
        if not (activities := [rank.activity for rank in found.ranks if rank.activity]):
            raise no_timeline(str(self._job.path))
        return Explanation(
            activities, **{each.name: getattr(found, each.name) for each in fields(JobFindings)}
        )

    def what_if(self, factors: Mapping[str, float] | None = None, /, **named: float) -> WhatIf:
        """The step if parts of it were so many times as fast: `what_if(gpu=2)`, `what_if({"*attn*": 3})`.

        A part is `host`, `gpu`, `network`, `loading`, or a glob of ops, kernels or modules.
        """
        return self._predictor.what_if({**(factors or {}), **named})

    @cached_property
    @long_lived()
    def _predictor(self) -> Predictor:
        from etreplay.jobs.timeline import job_accounts
        from etreplay.timeline.explain import required
        from etreplay.timeline.what_if import Predictor

        return Predictor(required(job_accounts(self._job), str(self._job.path)))

    def to_pandas(self) -> pandas.DataFrame:
        """The calls of each operator on each rank."""
        from etreplay.report.notebook.tables import inspection_table

        return inspection_table(self._inspect())

    def _repr_html_(self) -> str:
        from etreplay.report.html import document_fragment
        from etreplay.report.inspection import inspection_document
        from etreplay.report.original_page import inspection_page

        found = self._inspect()
        return document_fragment(inspection_document(found), inspection_page(found))

    @long_lived()
    def _inspect(self) -> Inspection:
        from etreplay.jobs.inspect import inspect_job

        return inspect_job(self._job, Options())

    def __repr__(self) -> str:
        return f"<Trace {self.name!r}: {len(self.ranks)} rank(s)>"


class Explanation(explanation.Explanation):
    """Made by `Trace.explain`. It has the keys of a result's `timeline` as attributes."""

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each rank."""
        from etreplay.report.notebook.tables import activity_table

        return activity_table(self.activities)

    def _repr_html_(self) -> str:
        from etreplay.report.explanation import explanation_document
        from etreplay.report.html import document_fragment
        from etreplay.report.original_page import explanation_page

        return document_fragment(explanation_document(self), explanation_page(self))

    def __str__(self) -> str:
        from etreplay.report.explanation import explanation_document
        from etreplay.report.terminal import document_text

        return document_text(explanation_document(self))


class Graph:
    """The ops of one step, and the data dependencies (hazards) between them. Made by `Trace.graph`."""

    def __init__(self, graph: graphs.Graph) -> None:
        self._graph = graph

    def __len__(self) -> int:
        return len(self._graph.ops)

    def to_networkx(self) -> networkx.DiGraph:
        """Nodes are the trace's node ids, and edges have `hazard`.

        A node has `name`, `shapes`, `phase`, `kind` and, if known, `original_us`, as its row in a result has.
        """
        return self._graph.to_networkx()

    def to_pandas(self) -> pandas.DataFrame:
        from etreplay.report.notebook.tables import graph_table

        return graph_table(self.to_networkx())

    def draw(self, around: int | None = None, count: int = 16, *, ax: Any = None) -> Any:
        """Draw the `count` ops nearest to the node `around`, by default the original's costliest op."""
        from etreplay.report.notebook.plots import draw_graph

        return draw_graph(self.to_networkx(), around, count, ax=ax)

    def _repr_html_(self) -> str:
        from etreplay.report.notebook import graph_html

        return graph_html(self.to_networkx())

    def __repr__(self) -> str:
        return f"<Graph of {self._graph.name!r}: {len(self)} ops>"

    def __str__(self) -> str:
        return str(self._graph)


def job_of(trace: Trace | StrPath, kineto: StrPath | None) -> Job:
    if not isinstance(trace, Trace):
        return open_job(trace, kineto)
    return trace._job if kineto is None else open_job(trace._job.path, kineto)
