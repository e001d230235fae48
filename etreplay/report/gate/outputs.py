"""The files that a gate writes: JSON, Markdown, HTML and JUnit XML."""

from collections.abc import Callable
from typing import Any

from etreplay.analysis.gate import by_time
from etreplay.report.document import Document, Listing
from etreplay.report.gate.junit import failure_junit, outcome_junit
from etreplay.report.gate.suite import Outcome, outcome_documents, pairs_of
from etreplay.report.gate.verdicts import TONES
from etreplay.report.markdown import document_markdown
from etreplay.report.terminal import default_console, print_document, print_warnings
from etreplay.report.units import change
from etreplay.results.file import to_json

_COMMENT_LIMIT = 60_000  # GitHub refuses comments of over 65,536 characters.
_CHARTED_RESULTS = 40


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
