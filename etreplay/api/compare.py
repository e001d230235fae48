"""`etreplay.compare`, and the verdicts that it returns."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etreplay.analysis.gate import by_time, by_work
from etreplay.analysis.gate import suite as suites
from etreplay.analysis.stats import Gate
from etreplay.api.trace import Trace, job_of
from etreplay.core.collector import long_lived
from etreplay.core.errors import InputError
from etreplay.core.files import StrPath, write_output
from etreplay.core.options import Options
from etreplay.core.text import printable
from etreplay.report.gate.outputs import outcome_json
from etreplay.report.gate.suite import outcome_documents
from etreplay.report.terminal import document_text
from etreplay.results.file import load_result
from etreplay.results.model import Result
from etreplay.trace.find.listing import TRACE_KINDS, Kind, list_path
from etreplay.trace.job import Job, input_files
from etreplay.trace.recording.authorship import RESULT

Side = Result | Trace | StrPath

_JUDGES: dict[str, suites.Judge] = {"time": by_time.compare_results, "work": by_work.compare_work}
_LABELS = "the base result", "the new result"


class _Printable:
    """What the public Comparison and Suite add to the plain ones: printing, saving and a truth value.

    One is true if the gate passed and prints as its report, so `assert compare(...)` explains itself.
    """

    _inputs: Sequence[Path] = ()  # The results that were compared, which `save` must not replace.

    def __bool__(self: Any) -> bool:
        return bool(self.passed)

    def __repr__(self: Any) -> str:
        return printable(outcome_documents(self)[0].headline)

    def __str__(self: Any) -> str:
        return "\n".join(map(document_text, outcome_documents(self)))

    def _repr_html_(self: Any) -> str:
        from etreplay.report.gate.page import outcome_page
        from etreplay.report.html import document_fragment

        first, *others = outcome_documents(self)
        return document_fragment(first, outcome_page(self)) + "".join(map(document_fragment, others))

    def save(self: Any, path: StrPath) -> None:
        """Write the JSON of `etreplay compare --json`."""
        write_output(path, outcome_json(self), self._inputs)


class Comparison(_Printable, by_time.Comparison):
    """The verdict on two results."""


class WorkComparison(_Printable, by_work.WorkComparison):
    """The verdict on the work of two results."""


class Suite(_Printable, suites.Suite):
    """The verdict on two folders of results."""


def compare(
    base: Side,
    new: Side,
    *,
    by: str = "time",
    threshold: float | str = Gate.threshold,
    memory_threshold: float | str = Gate.memory_threshold,
    fail_inconclusive: bool = False,
) -> Comparison | WorkComparison | Suite:
    """Gate `new` against `base`, and explain the change. Nothing is replayed.

    Each is a trace, a profile, a job or a result, or its path; or both are folders of results. `by` is
    "time", or "work", which needs no timings. Unless both are results, the times are the recorded ones.
    Thresholds are fractions, or text such as "5%". Raises InputError if the two cannot be compared.
    """
    if by not in _JUDGES:
        raise InputError(f"cannot compare by {by!r}. Choose from {', '.join(_JUDGES)}.")
    gate = by_time.parse_gate(threshold, memory_threshold, fail_inconclusive)
    outcome = _compare_sides(base, new, gate, by)
    outcome._inputs = [path.absolute() for path in compared_files(base, new)]
    return outcome


def compared_files(*sides: Side) -> list[Path]:
    found: list[Path] = []
    for side in sides:
        if isinstance(side, Trace):
            found += job_of(side, None).inputs
        elif not isinstance(side, Result):
            found += (
                input_files(side)
                if is_trace(side)
                else [Path(side), *suites.result_files(Path(side)).values()]
            )
    return found


def is_trace(side: Side) -> bool:
    """Whether it is a job, and no result or folder of results."""
    if isinstance(side, Result | Trace):
        return isinstance(side, Trace)
    with suppress(InputError):  # Reading it as a result says what is wrong.
        entries = list_path(Path(side)).entries
        return any(
            each.kind in (*TRACE_KINDS, Kind.KINETO) and not RESULT.match(each.head) for each in entries
        )
    return False


def _compare_sides(base: Side, new: Side, gate: Gate, by: str) -> Comparison | WorkComparison | Suite:
    paths = [
        None if isinstance(side, Result | Trace) or is_trace(side) else Path(side) for side in (base, new)
    ]
    folders = [path for path in paths if path and path.is_dir()]
    if len(folders) == 2:
        found = suites.compare_folders(folders[0], folders[1], gate, _JUDGES[by])
        return Suite(list(map(_public, found.results)), found.failures, found.warnings)
    if folders and suites.result_files(folders[0]):
        other = next((path for path in paths if path and not path.exists()), None)
        problem = f"{other} does not exist" if other else "the other side is not"
        raise InputError(
            f"{folders[0]} is a folder of results, but {problem}. Compare two files or two folders."
        )
    sides = [_open(side, path) for side, path in zip((base, new), paths, strict=True)]
    first, second = (
        label if isinstance(side, Result | Trace) else str(side)
        for side, label in zip((base, new), _LABELS, strict=True)
    )
    if by == "time" and any(isinstance(side, Job) for side in sides):
        return _public(_by_recorded_time(sides, (first, second), gate))
    before, after = (_dry_run(side) if isinstance(side, Job) else side for side in sides)
    return _public(_JUDGES[by](before, after, gate, (first, second)))


def _open(side: Side, result_file: Path | None) -> Job | Result:
    if isinstance(side, Result):
        return side
    return load_result(result_file) if result_file and not result_file.is_dir() else job_of(side, None)


@long_lived()
def _by_recorded_time(sides: list[Job | Result], sources: tuple[str, str], gate: Gate) -> by_time.Comparison:
    from etreplay.analysis.diff.recorded import Recorded
    from etreplay.analysis.gate.by_recorded_time import compare_recorded
    from etreplay.jobs.timeline import recorded_side

    base, new = (
        recorded_side(side) if isinstance(side, Job) else Recorded.of_result(side, source)
        for side, source in zip(sides, sources, strict=True)
    )
    return compare_recorded(base, new, gate)


def _dry_run(job: Job) -> Result:
    from etreplay.jobs.run import run_job

    return run_job(job, Options(dry_run=True))


def _public(pair: suites.Pair) -> Comparison | WorkComparison:
    return (Comparison if isinstance(pair, by_time.Comparison) else WorkComparison)(**vars(pair))
