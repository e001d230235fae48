"""A gate's outcome as JUnit XML. It holds a failure exactly when the gate fails."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from etreplay.analysis.comparison import Comparison
from etreplay.analysis.suite import Suite
from etreplay.report.comparison import Outcome, comparison_document, comparisons_of, time_sentence
from etreplay.report.terminal import document_text
from etreplay.report.text import printable
from etreplay.results.notice import Notice


def outcome_junit(outcome: Outcome) -> bytes:
    suite = Element("testsuite", name="etreplay")
    for comparison in comparisons_of(outcome):
        _add_step_time(suite, comparison)
        memory = [failure for failure in comparison.failures if failure.code == "memory"]
        if comparison.memory_change is not None:
            _add_check(suite, comparison.name, "peak memory", memory)
        _add_check(suite, comparison.name, "same work", [f for f in comparison.failures if f not in memory])
    if isinstance(outcome, Suite):
        _add_check(suite, "suite", "every result is there", outcome.failures)
    return _document(suite)


def failure_junit(message: str) -> bytes:
    """For a gate that could not reach a verdict."""
    suite, lines = Element("testsuite", name="etreplay"), list(map(printable, message.split("\n")))
    SubElement(_add_case(suite, "gate", "could run"), "error", message=lines[0]).text = "\n".join(lines)
    return _document(suite)


def _document(suite: Element) -> bytes:
    root = Element("testsuites", name="etreplay")
    root.append(suite)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib.update({name: str(len(suite.findall(path))) for name, path in counts.items()})
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add_step_time(suite: Element, comparison: Comparison) -> None:
    case = _add_case(suite, comparison.name, "step time")
    details = document_text(comparison_document(comparison))
    message = printable(f"{comparison.time_verdict}: {comparison.name} {time_sentence(comparison)}")
    inconclusive = comparison.time_verdict == "inconclusive"
    if comparison.time_verdict == "regression" or (inconclusive and comparison.gate.fail_inconclusive):
        SubElement(case, "failure", message=message, type=comparison.time_verdict).text = details
        return
    if inconclusive:
        SubElement(case, "skipped", message=message)
    SubElement(case, "system-out").text = details


def _add_check(suite: Element, subject: str, name: str, failures: list[Notice]) -> None:
    case = _add_case(suite, subject, name)
    if failures:
        message = printable(" ".join(failure.message for failure in failures))
        SubElement(case, "failure", message=message, type=failures[0].code).text = message


def _add_case(suite: Element, subject: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=printable(f"etreplay.{subject}"), name=name)
