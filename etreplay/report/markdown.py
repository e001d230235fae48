"""Reports as GitHub-flavoured Markdown."""

import re

from etreplay.core.text import printable
from etreplay.report.document import Document, Section, Table, clipped, first_lines
from etreplay.report.replay.summary import full_document
from etreplay.results.model import Result

_WARNING_ROWS = 20
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]")
# Mentions, emoji codes and bare links work on GitHub even when escaped. A word joiner breaks them.
_MARKDOWN_AUTOLINK = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//|[\w+-]+:(?!:))|(?<=www)(?=\.)", re.I)
_COMMAND = re.compile(r"(?<!\S)(`etreplay [a-z]+`)(?!`)")


def result_markdown(result: Result) -> str:
    return document_markdown(full_document(result))


def document_markdown(document: Document, level: int = 2) -> str:
    subheading = "#" * (level + 1)
    blocks = [f"{'#' * level} {markdown_text(document.headline)}", _line(document.subject)]
    facts = [
        f"- **{markdown_text(label)}:** {markdown_text(text)}" if label else f"  - {_line(text)}"
        for label, text in document.facts
    ]
    blocks.append("\n".join(facts))
    for section in document.sections:
        blocks += [f"{subheading} {markdown_text(section.title)}", _section(section.shortened())]
    if document.warnings:
        messages = [clipped(notice.message, 1000) for notice in document.warnings]
        blocks += [f"{subheading} Warnings", _bullets(first_lines(messages, _WARNING_ROWS))]
    return "\n\n".join(block for block in blocks if block) + "\n"


def markdown_text(text: object) -> str:
    """Escape text to show as written, in a table cell too. Only etreplay's own commands become code."""
    parts = _COMMAND.split(printable(text))
    parts[::2] = (
        _MARKDOWN_AUTOLINK.sub("&#8288;", _MARKDOWN_SPECIAL.sub(r"\\\g<0>", part)) for part in parts[::2]
    )
    return "".join(parts)


def _section(section: Section) -> str:
    if not isinstance(section, Table):
        return _bullets(section.rows)
    alignments = ["---" if index < section.text_columns else "--:" for index in range(len(section.headers))]
    header, *body = ([markdown_text(cell) for cell in row] for row in [section.headers, *section.rows])
    for row, depth in zip(body, section.depths, strict=False):
        row[0] = "&emsp;" * depth + row[0]
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *body])
    return f"{table}\n\n{_line(section.note)}" if section.note else table


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_line(line)}" for line in lines)


def _line(text: str) -> str:
    """At the start of a line, a digit, dash or indent could open a block. A character reference cannot."""
    safe = markdown_text(text.strip())
    opens_block = safe[:1] in set("-+=0123456789")
    return f"&#{ord(safe[0])};{safe[1:]}" if opens_block else safe
