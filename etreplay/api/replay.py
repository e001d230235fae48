"""`etreplay.replay`, and the Result that it returns, which can be saved, tabulated and plotted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from etreplay.api.trace import Trace, job_of
from etreplay.core.errors import ReplayError
from etreplay.core.files import StrPath, check_outputs
from etreplay.core.options import Options
from etreplay.results import file, model

if TYPE_CHECKING:
    import pandas


class Result(model.Result):
    """Everything that one replay measured. Its fields are those of the result file."""

    _inputs: Sequence[StrPath] = ()  # The files that were replayed, which `save` must not replace.

    @classmethod
    def load(cls, path: StrPath) -> Result:
        return cast(Result, file.load_result(path, cls))

    def save(self, path: StrPath) -> None:
        file.save_result(self, path, self._inputs)

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        return file.to_dict(self)

    def to_pandas(self, table: str = "ops", *, by: str = "operator") -> pandas.DataFrame:
        """ops, differences, costliest, throughput, critical_path, collectives, steps, modules or memory."""
        from etreplay.report.notebook.tables import result_table

        return result_table(self, table, by=by)

    def plot(self, kind: str = "timeline", *, rank: int | None = None, ax: Any = None) -> Any:
        """Draw one of: timeline, scatter, differences, costliest, memory, collectives, steps."""
        from etreplay.report.notebook.plots import plot_result

        return plot_result(self, kind, rank=rank, ax=ax)

    def _repr_html_(self) -> str:
        from etreplay.report.html import document_fragment
        from etreplay.report.replay.page import result_page
        from etreplay.report.replay.summary import brief_document

        return document_fragment(brief_document(self), result_page(self))

    def __repr__(self) -> str:
        step = "not timed" if self.step.median_ms is None else f"{self.step.median_ms:.4g} ms"
        if self.whole_step:
            step = f"{self.whole_step.median_ms:.4g} ms ({step} for the ops alone)"
        return f"<Result of {self.trace.name!r}: {step}, {self.coverage.replayed} of {self.coverage.ops} ops>"


def replay(trace: Trace | StrPath, *, kineto: StrPath | None = None, **options: Any) -> Result:
    """Replay one step and time it.

    The options are those of the command line: `mode`, `device`, `iters`, `budget`, `warmup`, `repeats`,
    `threads`, `seed`, `tf32`, `cudnn_benchmark`, `step`, `subgraph`, `ops`, `skip`, `hold`, `network`,
    `imports`, `trust_kernels`, `verify`, `dry_run`, `strict`, `rank`, `timeout` and `profile`.

    Raises InputError for bad input, and ReplayError if the replay fails or `strict` finds a skipped op.
    What `verify` finds is in `result.verification`.
    """
    from etreplay.core import switches
    from etreplay.jobs.ranks.launch import profile_paths
    from etreplay.jobs.run import default_mode, run_job, strict_failure

    settings = Options(**options)
    check_outputs([settings.profile])
    source = job_of(trace, kineto).with_step(settings.step)
    if "mode" not in options:
        settings = replace(settings, mode=default_mode(source, settings.device))
    inputs = [path.absolute() for path in (*source.inputs, *settings.named_files())]
    check_outputs(profile_paths(source, settings), inputs)
    result = Result(**vars(run_job(source, replace(settings, callers_switches=switches.current()))))
    result._inputs = inputs
    if settings.strict and (failure := strict_failure(result)):
        raise ReplayError(failure)
    return result
