"""Reports in the terminal. Text reaches rich only as `Text`, so none of it is read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from etreplay.report.document import Document, Listing, Table
from etreplay.report.modes import modes_document
from etreplay.report.summary import brief_document
from etreplay.report.text import clipped, printable
from etreplay.results.model import Result
from etreplay.results.notice import Notice

__all__ = ["print_document", "print_modes", "print_result", "print_warnings", "printable"]

_STYLES = {"good": "bold green", "neutral": "bold", "doubtful": "bold yellow", "bad": "bold red"}
_LOG_WIDTH = 200  # Logs and pipes have no edge, and a wrapped name cannot be searched for.
_WARNING_LIMIT = 4000


def print_result(result: Result, console: Console | None = None) -> None:
    """The summary of one replay, without its warnings."""
    print_document(brief_document(result), console)


def print_modes(results: Sequence[Result], console: Console | None = None) -> None:
    print_document(modes_document(results), console)


def print_warnings(notices: Iterable[Notice], console: Console | None = None) -> None:
    console = console or _console(stderr=True)
    for notice in notices:
        message = _text(clipped(notice.message, _WARNING_LIMIT), console)
        console.print(Text.assemble(("warning: ", "bold yellow"), message), soft_wrap=True)


def print_document(document: Document, console: Console | None = None) -> None:
    console = console or _console()
    console.print(_text(document.headline, console, _STYLES[document.tone]), soft_wrap=True)
    if document.subject:
        console.print(_text(document.subject, console, "dim"), soft_wrap=True)
    if document.facts:
        console.print()
        _print_facts(document.facts, console)
    for section in document.sections:
        console.print()
        if isinstance(section, Table):
            _print_table(section, console)
        else:
            _print_listing(section, console)


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _LOG_WIDTH, force_jupyter=False)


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
    lines = body.wrap(console, max(console.width - len(lead), 20)) if console.is_terminal else [body]
    for index, line in enumerate(lines):
        line.rstrip()
        console.print(Text.assemble(" " * len(lead) if index else lead, line), soft_wrap=True)


def _print_table(table: Table, console: Console) -> None:
    console.print(_text(table.title, console, "bold"))
    grid = RichTable(box=None, pad_edge=False, header_style="dim")
    for index, header in enumerate(table.headers):
        is_text = index < table.text_columns
        grid.add_column(
            _text(header, console),
            justify="left" if is_text else "right",
            overflow="fold",
            # Shapes give way first; a number must stay whole.
            no_wrap=not is_text and console.width >= 12 * len(table.headers),
        )
    for row in table.rows:
        grid.add_row(*(_text(cell, console) for cell in row))
    console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    if table.note:
        _print_hanging(Text("  "), _text(table.note, console, "dim"), console)
