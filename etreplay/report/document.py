"""The content of a report, without its format. The terminal, Markdown and HTML each render a Document.

Every string in one is plain, untrusted text, which each format must escape in its own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from etreplay.core.notice import Notice

Tone = Literal["good", "neutral", "warning", "bad"]  # Decides the colour of a heading.

_CELL_LIMIT = 160
_LINE_LIMIT = 1000


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # How many leading columns hold text. The others hold numbers.
    note: str = ""
    depths: list[int] = field(default_factory=list)  # Of each row, if the rows form a tree.
    single_lines: bool = False  # A narrow terminal drops the later columns of text, and wraps no row.

    def __post_init__(self) -> None:
        self.rows = [[clipped(cell, _CELL_LIMIT) for cell in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        """Drop what no row has, such as the original's times when there is no profile."""
        kept = [i for i in range(len(self.headers)) if any(row[i] not in ("", "-") for row in self.rows)]
        return replace(
            self,
            headers=[self.headers[i] for i in kept],
            rows=[[row[i] for i in kept] for row in self.rows],
            text_columns=len([i for i in kept if i < self.text_columns]),
        )


@dataclass
class Listing:
    """A titled list of sentences, which would be hard to read in the cells of a table."""

    title: str
    rows: list[str]
    tone: Tone = "neutral"

    def __post_init__(self) -> None:
        self.rows = [clipped(row, _LINE_LIMIT) for row in self.rows]


Section = Table | Listing


@dataclass
class Document:
    headline: str  # The main finding, in one line.
    subject: str  # What was run, and on what.
    tone: Tone = "neutral"
    facts: list[tuple[str, str]] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.facts = [(label, clipped(text, _LINE_LIMIT)) for label, text in self.facts if text]
        self.sections = tidied(self.sections)


def tidied(sections: Sequence[Section]) -> list[Section]:
    """Without the empty ones, and without empty columns."""
    return [s.without_empty_columns() if isinstance(s, Table) else s for s in sections if s.rows]


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_lines(lines: Sequence[str], limit: int) -> list[str]:
    rest = len(lines) - limit
    return [*lines[:limit], f"and {rest:,} more"] if rest > 1 else list(lines)


def part_note(shown: int, total: int) -> str:
    return f"The first {shown:,} of {total:,}." if total > shown else ""
