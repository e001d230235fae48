"""Reports in the terminal. Text reaches rich only as `Text`, so none of it is read as markup."""

import io
import os
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from etreplay.core.notice import Notice
from etreplay.core.text import printable
from etreplay.report.document import Document, Listing, Table, clipped

_STYLES = {"good": "bold green", "neutral": "bold", "warning": "bold yellow", "bad": "bold red"}
_LOG_WIDTH = 200  # For logs and pipes, which have no width. A wrapped name could not be searched for.
_WARNING_LIMIT = 4000
_GAP = 2
_LABEL_WIDTH = 24  # A column of text may wrap down to this.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go quiet when the reader leaves, as `head` does. rich would exit with 1, which means regression."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def print_warnings(notices: Iterable[Notice], console: Console | None = None) -> None:
    console = console or default_console(stderr=True)
    for notice in notices:
        message = _text(clipped(notice.message, _WARNING_LIMIT), console)
        console.print(Text.assemble(("warning: ", "bold yellow"), message), soft_wrap=True)


def print_document(document: Document, console: Console | None = None) -> None:
    console = console or default_console()
    console.print(_text(document.headline, console, _STYLES[document.tone]), soft_wrap=True)
    if document.subject:
        console.print(_text(document.subject, console, "dim"), soft_wrap=True)
    if document.facts:
        console.print()
        _print_facts(document.facts, console)
    for section in document.sections:
        console.print()
        if isinstance(section, Table):
            _print_table(section.shortened(), console)
        else:
            _print_listing(section.shortened(), console)


def print_documents(documents: Iterable[Document]) -> None:
    console = default_console()
    for index, document in enumerate(documents):
        console.line(2 if index else 0)
        print_document(document, console)


def document_text(document: Document) -> str:
    """Plain text, warnings included."""
    output = io.StringIO()
    console = Console(file=output, width=_LOG_WIDTH, force_terminal=False, force_jupyter=False)
    print_document(document, console)
    print_warnings(document.warnings, console)
    return output.getvalue()


def default_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return _Console(file=stream, width=None if stream.isatty() else _LOG_WIDTH, force_jupyter=False)


def _text(text: str, console: Console, style: str = "") -> Text:
    safe = printable(text)
    if not console.encoding.startswith("utf"):
        safe = safe.replace("µ", "u").encode("ascii", "backslashreplace").decode()
    return Text(safe, style=style)


def _print_facts(facts: list[tuple[str, str]], console: Console) -> None:
    indent = max(len(label) for label, _ in facts) + 4
    for label, fact in facts:
        _print_hanging(_text(f"  {label}".ljust(indent), console, "bold"), _text(fact, console), console)


def _print_listing(listing: Listing, console: Console) -> None:
    console.print(_text(listing.title, console, _STYLES[listing.tone]))
    for row in listing.rows:
        _print_hanging(Text("  "), _text(row, console), console)


def _print_hanging(lead: Text, body: Text, console: Console) -> None:
    """Print `lead`, then `body` wrapped with a hanging indent."""
    lines = body.wrap(console, max(console.width - len(lead), 20)) if console.is_terminal else [body]
    for index, line in enumerate(lines):
        line.rstrip()
        console.print(Text.assemble(" " * len(lead) if index else lead, line), soft_wrap=True)


def _print_table(table: Table, console: Console) -> None:
    console.print(_text(table.title, console, "bold"))
    columns = [
        [_text(header, console, "dim"), *(_text(row[index], console) for row in table.rows)]
        for index, header in enumerate(table.headers)
    ]
    for cell, guide in zip(columns[0][1:], _guides(table.depths, console), strict=False):
        cell.plain = guide + cell.plain
        cell.stylize("dim", 0, len(guide))
    labels, numbers = columns[: table.text_columns], columns[table.text_columns :]
    room = console.width - _GAP
    while table.single_lines and len(labels) > 1 and _width(numbers) + _width(labels) > room:
        labels.pop()
    if numbers and len(labels) > 1 and _width(numbers) + _width(labels, _LABEL_WIDTH) > room:
        labels = [[_stacked(cells) for cells in zip(*labels, strict=True)]]
    for part in _fitting_parts(numbers, room - _width(labels, _LABEL_WIDTH)):
        grid = RichTable.grid(padding=(0, _GAP))
        for _ in labels:
            grid.add_column(overflow="fold")
        for _ in part:
            grid.add_column(justify="right", no_wrap=True)
        for row in zip(*labels, *part, strict=True):
            grid.add_row(*row)
        console.print(Padding(grid, (0, 0, 0, _GAP), expand=False))
    if table.note:
        _print_hanging(Text("  "), _text(table.note, console, "dim"), console)


def _guides(depths: list[int], console: Console) -> list[str]:
    """The lines that lead to each row of a tree."""
    through, branch, last = ("│ ", "├ ", "└ ") if console.encoding.startswith("utf") else ("| ", "+ ", "` ")
    guides, continuing = [], set[int]()  # The depths at which a later row follows.
    for depth in reversed(depths):
        lead = "".join(through if level in continuing else "  " for level in range(1, depth))
        guides.append(lead + (branch if depth in continuing else last) if depth else "")
        continuing = {level for level in continuing if level < depth} | {depth}
    return guides[::-1]


def _width(columns: list[list[Text]], limit: int = _LOG_WIDTH) -> int:
    return sum(min(max(cell.cell_len for cell in column), limit) + _GAP for column in columns)


def _stacked(cells: tuple[Text, ...]) -> Text:
    """A row's text columns as one cell for a narrow terminal, with shapes and scopes under the name."""
    details = ", ".join(cell.plain for cell in cells[1:] if cell.plain)
    return Text.assemble(cells[0], (f"\n{details}" if details else "", "dim"))


def _fitting_parts(columns: list[list[Text]], room: int) -> list[list[list[Text]]]:
    """Split columns of numbers into groups that fit, each for a table of its own, so that none wraps."""
    parts: list[list[list[Text]]] = [[]]
    for column in columns:
        if parts[-1] and _width([*parts[-1], column]) - _GAP > room:
            parts.append([])
        parts[-1].append(column)
    return parts
