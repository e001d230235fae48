"""A gate's outcome as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from etreplay.analysis.gate.by_time import Comparison
from etreplay.analysis.gate.suite import Pair, Suite
from etreplay.analysis.stats import Verdict
from etreplay.core.notice import Notice
from etreplay.core.text import printable
from etreplay.report.document import Document
from etreplay.report.gate.by_time import time_sentence
from etreplay.report.gate.suite import Outcome, pair_document, pairs_of
from etreplay.report.terminal import document_text


def outcome_junit(outcome: Outcome) -> bytes:
    """JUnit XML that holds a failure exactly when the gate fails."""
    suite = Element("testsuite", name="etreplay")
    for comparison in pairs_of(outcome):
        document = pair_document(comparison)
        if not isinstance(comparison, Comparison):
            _add_verdict(suite, comparison, document, "work", comparison.verdict, document.headline)
            continue
        message = f"{comparison.time_verdict}: {comparison.name} {time_sentence(comparison)}"
        _add_verdict(suite, comparison, document, "step time", comparison.time_verdict, message)
        memory = [failure for failure in comparison.failures if failure.code == "memory"]
        if comparison.memory_change is not None:
            _add_check(suite, comparison.name, "peak memory", memory)
        _add_check(suite, comparison.name, "same work", [f for f in comparison.failures if f not in memory])
    if isinstance(outcome, Suite):
        _add_check(suite, "suite", "every result is there", outcome.failures)
    return _junit_xml(suite)


def failure_junit(message: str) -> bytes:
    """JUnit XML for a gate that could not reach a verdict."""
    suite, lines = Element("testsuite", name="etreplay"), list(map(printable, message.split("\n")))
    SubElement(_add_case(suite, "gate", "could run"), "error", message=lines[0]).text = "\n".join(lines)
    return _junit_xml(suite)


def _junit_xml(suite: Element) -> bytes:
    root = Element("testsuites", name="etreplay")
    root.append(suite)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib.update({name: str(len(suite.findall(path))) for name, path in counts.items()})
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add_verdict(
    suite: Element, pair: Pair, document: Document, name: str, verdict: Verdict, message: str
) -> None:
    case, details = _add_case(suite, pair.name, name), document_text(document)
    if not pair.gate.passes(verdict):
        SubElement(case, "failure", message=printable(message), type=verdict).text = details
        return
    if verdict == "inconclusive":
        SubElement(case, "skipped", message=printable(message))
    SubElement(case, "system-out").text = details


def _add_check(suite: Element, subject: str, name: str, failures: list[Notice]) -> None:
    case = _add_case(suite, subject, name)
    if failures:
        message = printable(" ".join(failure.message for failure in failures))
        SubElement(case, "failure", message=message, type=failures[0].code).text = message


def _add_case(suite: Element, subject: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=printable(f"etreplay.{subject}"), name=name)
