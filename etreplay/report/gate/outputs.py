"""`etreplay.compare`, and the files that a gate writes: JSON, Markdown, HTML and JUnit XML."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etreplay.analysis.gate import by_time, by_work
from etreplay.analysis.gate import suite as suites
from etreplay.analysis.stats import Gate
from etreplay.core.errors import InputError
from etreplay.core.files import StrPath, write_output
from etreplay.core.text import printable
from etreplay.report.document import Document, Listing
from etreplay.report.gate.junit import failure_junit, outcome_junit
from etreplay.report.gate.suite import Outcome, outcome_documents, pairs_of
from etreplay.report.gate.verdicts import TONES
from etreplay.report.markdown import document_markdown
from etreplay.report.terminal import default_console, document_text, print_document, print_warnings
from etreplay.report.units import change
from etreplay.results.file import load_result, to_json
from etreplay.results.model import Result

_COMMENT_LIMIT = 60_000  # GitHub refuses comments of over 65,536 characters.
_CHARTED_RESULTS = 40
_JUDGES: dict[str, suites.Judge] = {"time": by_time.compare_results, "work": by_work.compare_work}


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
        from etreplay.report.html import document_fragment

        return "".join(map(document_fragment, outcome_documents(self)))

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
    base: Result | StrPath,
    new: Result | StrPath,
    *,
    by: str = "time",
    threshold: float | str = Gate.threshold,
    memory_threshold: float | str = Gate.memory_threshold,
    fail_inconclusive: bool = False,
) -> Comparison | WorkComparison | Suite:
    """Gate `new` against `base`: two results, two result files, or two folders of them.

    `by` is "time", or "work", which needs no timings. Thresholds are fractions, or text such as "5%".
    Raises InputError if the two cannot be compared.
    """
    if by not in _JUDGES:
        raise InputError(f"cannot compare by {by!r}. Choose from {', '.join(_JUDGES)}.")
    gate = by_time.parse_gate(threshold, memory_threshold, fail_inconclusive)
    outcome = _compare_sides(base, new, gate, _JUDGES[by])
    outcome._inputs = [path.absolute() for path in compared_files(base, new)]
    return outcome


def compared_files(*sides: Result | StrPath) -> list[Path]:
    paths = [Path(side) for side in sides if not isinstance(side, Result)]
    return paths + [path for folder in paths for path in suites.result_files(folder).values()]


def _compare_sides(
    base: Result | StrPath, new: Result | StrPath, gate: Gate, judge: suites.Judge
) -> Comparison | WorkComparison | Suite:
    folders = [Path(side) for side in (base, new) if not isinstance(side, Result) and Path(side).is_dir()]
    if len(folders) == 2:
        found = suites.compare_folders(folders[0], folders[1], gate, judge)
        return Suite(list(map(_public, found.results)), found.failures, found.warnings)
    if folders:
        other = new if not isinstance(base, Result) and Path(base).is_dir() else base
        absent = not isinstance(other, Result) and not Path(other).exists()
        problem = f"{other} does not exist" if absent else "the other side is not"
        raise InputError(f"{folders[0]} is a folder, but {problem}. Compare two files or two folders.")
    (before, first), (after, second) = _load(base, "the base result"), _load(new, "the new result")
    return _public(judge(before, after, gate, (first, second)))


def _public(pair: suites.Pair) -> Comparison | WorkComparison:
    return (Comparison if isinstance(pair, by_time.Comparison) else WorkComparison)(**vars(pair))


def _load(side: Result | StrPath, label: str) -> tuple[Result, str]:
    """The result, and its name in error messages."""
    return (side, label) if isinstance(side, Result) else (load_result(side), str(side))


def print_outcome(outcome: Outcome) -> None:
    """The report on stdout, and its warnings on stderr."""
    console = default_console()
    for index, document in enumerate(outcome_documents(outcome)):
        if index:
            console.line(2)
        print_document(document, console)
        print_warnings(document.warnings)


def outcome_json(outcome: Outcome) -> bytes:
    return to_json(outcome.to_dict())


def outcome_markdown(outcome: Outcome) -> str:
    documents = enumerate(outcome_documents(outcome))
    text = "\n".join(document_markdown(document, level=3 if index else 2) for index, document in documents)
    if len(text) > _COMMENT_LIMIT:
        return text[:_COMMENT_LIMIT].rpartition("\n")[0] + "\n\nCut short here. The JSON has the rest.\n"
    return text


def outcome_html(outcome: Outcome) -> str:
    from etreplay.report.html import render

    documents = outcome_documents(outcome)
    timed = [pair for pair in pairs_of(outcome) if isinstance(pair, by_time.Comparison)]
    chart = _interval_chart(timed[:_CHARTED_RESULTS]) if timed else None
    return render("gate.html.jinja", document=documents[0], details=documents[1:], chart=chart)


def _failure_document(message: str) -> Document:
    return Document("The gate could not run", "", "bad", sections=[Listing("Error", message.split("\n"))])


def _failure_html(message: str) -> str:
    from etreplay.report.html import document_page

    return document_page(_failure_document(message))


def _interval_chart(results: list[by_time.Comparison]) -> dict[str, Any]:
    """Each change and its interval against the threshold, placed in percent of the chart's width."""
    threshold = results[0].gate.threshold
    ends = [end for result in results for end in result.interval]
    low, high = min(-1.5 * threshold, -0.01, *ends), max(1.5 * threshold, 0.01, *ends)

    def place(fraction: float) -> str:
        return f"{22 + 74 * (fraction - low) / (high - low):.2f}%"

    rows = [
        {
            "name": result.name,
            "tone": TONES[result.time_verdict],
            "label": change(result.change),
            "places": [place(result.interval[0]), place(result.change), place(result.interval[1])],
        }
        for result in results
    ]
    marks = [(place(0), "0"), *((place(limit), change(limit)) for limit in (-threshold, threshold) if limit)]
    return {"rows": rows, "marks": marks}


GATE_FORMATS: dict[str, Callable[[Outcome], str | bytes]] = {
    "json": outcome_json,
    "markdown": outcome_markdown,
    "junit": outcome_junit,
    "html": outcome_html,
}
# For a gate that ends in an error: from the error's message.
FAILURE_FORMATS: dict[str, Callable[[str], str | bytes]] = {
    "json": lambda message: to_json({"verdict": None, "passed": False, "error": message}),
    "markdown": lambda message: document_markdown(_failure_document(message)),
    "junit": failure_junit,
    "html": _failure_html,
}
