"""The files that a gate writes: JSON, Markdown, HTML and JUnit XML."""

from collections.abc import Callable

from etreplay.report.document import Document, Listing
from etreplay.report.gate.junit import failure_junit, outcome_junit
from etreplay.report.gate.suite import Outcome, outcome_documents
from etreplay.report.markdown import document_markdown
from etreplay.report.terminal import default_console, print_document, print_warnings
from etreplay.results.file import to_json

_COMMENT_LIMIT = 60_000  # GitHub refuses comments of over 65,536 characters.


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
    from etreplay.report.gate.page import outcome_page
    from etreplay.report.html import page_html

    return page_html(outcome_page(outcome))


def _failure_document(message: str) -> Document:
    return Document("The gate could not run", "", "bad", sections=[Listing("Error", message.split("\n"))])


def _failure_html(message: str) -> str:
    from etreplay.report.html import page_html
    from etreplay.report.page import Page

    return page_html(Page(_failure_document(message)))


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
